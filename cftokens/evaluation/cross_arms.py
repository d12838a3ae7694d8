"""What cross-scoring needs to know of an arm: its rows, and how it would have met the other arm's.

A row is a list of calls to the model, and its log-probability is the sum of theirs. A text is one call. A conversation
has a call for each turn. Whatever lies between the calls must be the same for both arms, so that it cancels.
"""

import abc
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

from cftokens.backends.protocol import Tokens
from cftokens.base.keys import key_of
from cftokens.base.serialization import to_data
from cftokens.engine.arm import Arm
from cftokens.evaluation.selection import Selection
from cftokens.options.settings import Settings
from cftokens.records.record import Record, StoredCall
from cftokens.records.trace import ModelInfo, Trace
from cftokens.runs.opening import PromptRun
from cftokens.text.prompt import Prompt


@dataclass(frozen=True)
class Call:
    """A text that some arm wrote, as this arm would have met it."""

    written: StoredCall | Trace
    #: What this arm would have been asked, and how it would have sampled.
    prompt: Prompt
    settings: Settings
    #: A key for all that decides this arm's distribution here: its model, the prompt and the settings.
    distribution: str
    #: The prompt's tokens, if they are known without the model.
    prompt_ids: Tokens | None = None

    @cached_property
    def key(self) -> str:
        """What the arm's probabilities for the text are kept under. Which stop token ended it makes no difference."""
        tokens = self.written.token_ids
        stopped = self.written.finish_reason == "stop"
        return key_of(self.distribution, tokens[:-1] if stopped else tokens, stopped)


class CrossArm(abc.ABC):
    """Prompts count from 0, among those that are being scored."""

    #: What messages call it.
    name: str
    prompts: int

    @abc.abstractmethod
    def obstacle(self, first: Self) -> str | None:
        """Why this arm and the first cannot score each other's rows."""

    @abc.abstractmethod
    def calls(self, prompt: int, writer: Self) -> list[list[Call]]:
        """For each sample that `writer` made of the prompt: its calls, as this arm would have met them."""

    @abc.abstractmethod
    def load(self, settings: Settings) -> Arm:
        """This arm's model, with the settings of some of its calls."""


class PromptArm(CrossArm):
    """An arm whose rows answer the prompts of a file."""

    def __init__(self, run: PromptRun, selection: Selection) -> None:
        self.name = run.file.path.stem
        self.prompts = len(selection.prompts)
        self._run = run
        self._selection = selection

    def obstacle(self, first: Self) -> str | None:
        selection = self._selection
        items = zip(selection.items(first._run), selection.items(self._run), strict=True)
        for prompt, (item_a, item_b) in enumerate(items):
            a = selection.row(first._run, prompt).calls[0]
            b = selection.row(self._run, prompt).calls[0]
            reason = obstacle_between(a, b)
            if reason:
                return reason
            if item_a.later != item_b.later:
                return "the arms differ in their later turns"
            if item_a.later and (a.prompt.prefill, a.prompt.tools) != (b.prompt.prefill, b.prompt.tools):
                return "the arms differ in their prefill or their tools, so the same tokens make other conversations"
        return None

    def calls(self, prompt: int, writer: Self) -> list[list[Call]]:
        own = self._selection.row(self._run, prompt)
        distribution = self._distribution_key(own)
        rows = self._selection.rows(writer._run, prompt)
        return [self._turns(row, own.calls[0], distribution) for row in rows]

    def load(self, settings: Settings) -> Arm:
        with self._run.checking():
            return self._run.plan.arm()

    def _turns(self, row: Record, opening: StoredCall, distribution: str) -> list[Call]:
        """The arm's own opening prompt, and after it whatever was said in the row."""
        settings = self._run.plan.settings
        first, *later = row.calls
        calls = [Call(first, opening.prompt, settings, distribution, opening.prompt_token_ids)]
        for turn in later:
            said = turn.prompt.messages[len(first.prompt.messages) :]
            prompt = replace(opening.prompt, messages=(*opening.prompt.messages, *said))
            calls.append(Call(turn, prompt, settings, key_of(distribution, to_data(said))))
        return calls

    def _distribution_key(self, first_sample: Record) -> str:
        """The probabilities that the arm gave to its first sample stand for any hooks on its model."""
        written = first_sample.as_written()
        logprobs = [step["logprob"] for step in written["steps"]]
        name = self._run.file.path.name
        settings = written["settings"] | {"max_new_tokens": self._run.plan.limit}  # the row may have had another
        return key_of(name, written["model"], settings, first_sample.calls[-1].prompt_token_ids, logprobs)


def obstacle_between(a: StoredCall | Trace, b: StoredCall | Trace) -> str | None:
    """Why the writers of two answers to one request cannot score each other's texts."""
    reason = obstacle_in_arms((a.model, b.model), (a.settings, b.settings))
    if reason:
        return reason
    if a.prompt.raw != b.prompt.raw:
        return "the arms differ in --raw, so the same tokens can make different texts"
    if _opens_in_thought(a) != _opens_in_thought(b):
        return "one arm's prompt opens a thought, so the same tokens make different replies"
    return None


def obstacle_in_arms(models: tuple[ModelInfo, ModelInfo], settings: tuple[Settings, Settings]) -> str | None:
    """Likewise, whatever the request."""
    if models[0].hides_tokens or models[1].hides_tokens:
        return "a server gives whole replies, and cannot score given texts"
    if models[0].vocabulary != models[1].vocabulary:
        return "the arms have different tokenizers"
    if "power" in (settings[0].decoder, settings[1].decoder):
        return "the probability of a power-sampled text cannot be computed"
    if settings[0].stop != settings[1].stop:
        return "the arms differ in --stop, so the same tokens can make different texts"
    return None


def _opens_in_thought(text: StoredCall | Trace) -> bool:
    if isinstance(text, Trace):
        return text.stats.get("opens_in_thought", False)
    return text.stats.opens_in_thought
