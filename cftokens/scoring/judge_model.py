"""A model as a judge. It reads two answers, and its chances of saying A or B give the verdict."""

import math
import re
from collections.abc import Sequence
from dataclasses import replace

import torch

from cftokens.backends.protocol import Model, Tokens
from cftokens.base.errors import InputError
from cftokens.datasets.items import Item
from cftokens.engine.arm import Arm, Request
from cftokens.engine.generation import generate
from cftokens.engine.teacher_forcing import teacher_force
from cftokens.options.settings import BATCH_SIZE, Settings
from cftokens.text.chat_template import prefill_to_reply
from cftokens.text.prompt import Prompt

_TIE = 0.01  # how near to a half a preference is for a tie
_LEAST_CHANCE = 1e-3  # of the two letters together
_QUESTION = (
    "Two assistants answered a request. {task}\n\n"
    "[Request]\n{request}\n\n{reference}[Answer A]\n{a}\n\n[Answer B]\n{b}\n\nReply with one letter, A or B."
)
_LETTER = re.compile(r"\W*(?:(?:[Tt]he )?[Aa]nswer(?: is)?\W*)?([AB])(?:\W*$|[.:,)*\]\n]| is\b)")
_TASK = "Which answer is better: more correct, and more helpful?"
_TASK_WITH_RUBRIC = "Which answer is better by this rubric?\n\n[Rubric]\n{rubric}"


class JudgeModel:
    def __init__(self, model: Model, rubric: str | None) -> None:
        self._model = model
        self._arm = Arm(model, Settings(temperature=0))
        self._task = _TASK_WITH_RUBRIC.format(rubric=rubric) if rubric else _TASK
        if model.info.hides_tokens:
            self._prompt = Prompt.of("?")
            return
        self._a_tokens = self._spellings("A")
        self._b_tokens = self._spellings("B")
        # Its first token must be its verdict, so it may not think.
        can_be_told = "enable_thinking" in str(model.table.tokenizer.chat_template)
        prompt = Prompt.of("?", chat_options={"enable_thinking": False} if can_be_told else None)
        self._prompt = prompt.changed(prefill=prefill_to_reply(model.table, prompt))

    def verdicts(self, items: Sequence[Item]) -> list[int]:
        """For each item's two outputs: 1 if the first wins, -1 if the second does, and 0 for a tie.

        Models favour a position, so each pair is asked in both orders.
        """
        questions = []
        for item in items:
            first, second = item.seen
            questions += [self._question(item, first, second), self._question(item, second, first)]
        found = self._letters(questions) if self._model.info.hides_tokens else self._chances_of_a(questions)
        if 2 * found.count(None) > len(questions):
            raise InputError(
                f"{self._model.info.label} hardly ever begins its reply with A or B, so it cannot judge."
                " Choose another --judge-model. The texts are kept."
            )
        says_a = [0.5 if chance is None else chance for chance in found]

        verdicts = []
        for as_given, swapped in zip(says_a[::2], says_a[1::2], strict=True):
            prefers_first = (as_given + 1 - swapped) / 2
            if abs(prefers_first - 0.5) <= _TIE:
                verdicts.append(0)
            else:
                verdicts.append(1 if prefers_first > 0.5 else -1)
        return verdicts

    @torch.inference_mode()
    def _chances_of_a(self, questions: list[Request]) -> list[float | None]:
        """Given that it says A or B. None where it would say neither."""
        chances: list[float | None] = [None] * len(questions)
        for number, logits in teacher_force(self._model, [(one.prompt_ids, self._a_tokens[:1]) for one in questions]):
            logprobs = logits[0].double().log_softmax(0)
            a = logprobs[self._a_tokens].logsumexp(0)
            b = logprobs[self._b_tokens].logsumexp(0)
            if a.logaddexp(b) >= math.log(_LEAST_CHANCE):
                chances[number] = float((a - b).sigmoid())
        return chances

    def _letters(self, questions: list[Request]) -> list[float | None]:
        """For a server that gives whole replies: 1 where it says A, 0 where it says B, and else None."""
        said: list[float | None] = [None] * len(questions)
        for number, trace in generate(questions, BATCH_SIZE):
            if found := _LETTER.match(trace.reply):
                said[number] = float(found[1] == "A")
        return said

    def _question(self, item: Item, a: Sequence[str], b: Sequence[str]) -> Request:
        question = _QUESTION.format(
            task=self._task,
            request=_request_of(item),
            reference=f"[Right answer]\n{item.answer_text}\n\n" if item.answer_text else "",
            a=_transcript(a, item.later),
            b=_transcript(b, item.later),
        )
        try:
            return self._arm.request(self._prompt.changed(question))
        except InputError as error:
            message = f"The judge cannot read the answers to {item.id!r}. {error.message} Or use another judge."
            raise InputError(message) from None

    def _spellings(self, letter: str) -> Tokens:
        model = self._model
        pieces = (letter.encode(), b" " + letter.encode())
        tokens = [token for token, piece in model.table.pieces.items() if piece in pieces]
        tokens = [token for token in tokens if token < model.columns.width]
        if not tokens:
            raise InputError(f"{model.info.label} has no token for the verdict {letter}. Choose another --judge-model.")
        return tokens


def _request_of(item: Item) -> str:
    """Its first turn, with the system prompt that its record gives."""
    request = replace(item, later=()).prompt_text
    if "system" not in item.chat:
        return request
    return f"system: {item.chat['system']}\n{'user: ' if isinstance(item.prompt, str) else ''}{request}"


def _transcript(replies: Sequence[str], later_messages: Sequence[str]) -> str:
    """The first reply, and then any further turns of the conversation."""
    parts = [replies[0]]
    for message, reply in zip(later_messages, replies[1:], strict=False):
        parts += [f"User: {message}", f"Assistant: {reply}"]
    return "\n\n".join(parts)
