"""Scores and verdicts that cost something are made once, and kept."""

import math
from collections.abc import Callable, Iterable, Iterator
from itertools import islice
from typing import Any

import torch

from cftokens.backends.protocol import Model
from cftokens.core import replies
from cftokens.core.errors import Error, InputError, warn
from cftokens.core.keys import key_of
from cftokens.core.prompt import Prompt
from cftokens.datasets.items import Item
from cftokens.engine.teacher_forcing import teacher_force
from cftokens.scoring.ledger import Ledger
from cftokens.scoring.reuse import Reuse

#: A prompt, and the text or the two texts to give a number for.
Case = tuple[Item, tuple[str, ...]]

_TRIES = 3
_FAILURES_IN_A_ROW = 5
_CASES_AT_ONCE = 16
_TIE = 0.01  # how near to a half a preference is for a tie
_LEAST_CHANCE = 1e-4  # of the two letters together
_QUESTION = (
    "Two assistants answered a request. Which answer is better: more correct, and more helpful?\n\n"
    "[Request]\n{request}\n\n{reference}[Answer A]\n{a}\n\n[Answer B]\n{b}\n\nReply with one letter, A or B."
)


class KeptAnswers:
    """The scores or the verdicts of one function or model."""

    def __init__(self, ledger: Ledger, reuse: Reuse) -> None:
        self._ledger = ledger
        self._reuse = reuse

    def __call__(self, item: Item, *texts: str) -> float:
        return self._ledger[self._key((item, texts))]

    def missing(self, cases: Iterable[Case]) -> Iterator[Case]:
        return (case for case in cases if not self._reuse.finds(self._key(case), self._ledger))

    def ask_function(self, function: Callable[..., float], cases: Iterable[Case]) -> None:
        """`function` takes the texts and then the item. A failure is retried, and does not stop the other cases."""
        failures: list[Error] = []
        in_a_row = 0
        for item, texts in self.missing(cases):
            outcome = _tried(function, *texts, item)
            if isinstance(outcome, Error):
                failures.append(outcome)
                in_a_row += 1
            else:
                self._keep((item, texts), outcome)
                in_a_row = 0
            if in_a_row == _FAILURES_IN_A_ROW:
                break
        if failures:
            others = f", as did {len(failures) - 1} more" if failures[1:] else ""
            kept = "What was found is kept" if self._reuse.is_allowed else "The texts are kept"
            raise Error(f"{failures[0]} It failed {_TRIES} times{others}. {kept}: run again to go on.")

    @torch.inference_mode()
    def ask_model(self, judge: Model, cases: Iterable[Case]) -> Iterator[int]:
        """Its chance of preferring the first text, averaged over both orders. Yields how many are done."""
        letters = [_spellings(judge, letter) for letter in "AB"]
        waiting, done = self.missing(cases), 0
        while some := list(islice(waiting, _CASES_AT_ONCE)):
            asked = [_question(judge, item, *order) for item, texts in some for order in (texts, texts[::-1])]
            says_a = [0.0] * len(asked)
            for number, logits in teacher_force(judge, [(ids, letters[0][:1]) for ids in asked]):
                a, b = (logits[0, tokens].double().logsumexp(0) for tokens in letters)
                says_a[number] = float((a - b).sigmoid())
                if a.logaddexp(b) - logits[0].logsumexp(0) < math.log(_LEAST_CHANCE):
                    warn(f"{judge.info.label} hardly ever begins with A or B, so its verdicts say little. Try another.")
            for case, first, swapped in zip(some, says_a[::2], says_a[1::2], strict=True):
                lead = (first - swapped) / 2
                self._keep(case, 0 if abs(lead) <= _TIE else math.copysign(1, lead))
            done += len(some)
            yield done

    def _keep(self, case: Case, value: float) -> None:
        key = self._key(case)
        self._reuse.made.add(key)
        if self._ledger.get(key) != value:
            self._ledger[key] = value

    def _key(self, case: Case) -> str:
        item, texts = case
        return key_of(self._reuse.identity, item.id, item.prompt, item.answer, repr(item.fields), texts, item.reply)


def _tried(function: Callable[..., float], *arguments: Any) -> float | Error:
    for _ in range(_TRIES):
        try:
            return function(*arguments)
        except Error as error:
            failure = error
    return failure


def _spellings(judge: Model, letter: str) -> list[int]:
    pieces = (letter.encode(), b" " + letter.encode())
    tokens = [token for token, piece in judge.table.pieces.items() if piece in pieces and token < judge.columns.width]
    if not tokens:
        raise InputError(f"{judge.info.label} has no token for the verdict {letter}. Choose another --judge-model.")
    return tokens


def _question(judge: Model, item: Item, a: str, b: str) -> list[int]:
    reference = f"[Right answer]\n{item.answer_text}\n\n" if item.answer_text else ""
    a, b = (replies.parse(text).reply for text in (a, b))
    question = _QUESTION.format(request=item.prompt_text, reference=reference, a=a, b=b)
    thinks = "enable_thinking" in str(judge.table.tokenizer.chat_template)
    try:
        return judge.encode(Prompt.of(question, chat_options={"enable_thinking": False} if thinks else None))
    except InputError as error:
        raise InputError(f"The judge cannot read the answers to {item.id!r}. {error} Or use another judge.") from None
