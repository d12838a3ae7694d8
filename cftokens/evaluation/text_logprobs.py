"""The probability that an arm gives to each token of a text, whoever wrote it."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from cftokens.backends.protocol import Model, Tokens
from cftokens.engine.arm import Arm, Request
from cftokens.engine.scoring import GivenText, score
from cftokens.records.record import StoredCall
from cftokens.records.trace import Trace
from cftokens.text.prompt import Prompt

_END = -1  # any stop token


@dataclass
class TextToScore:
    """One text for one prompt, as one arm sees it."""

    #: What the result is kept under.
    key: str
    #: The prompt as this arm is given it, and its tokens. They are left empty until the arm's model has read it.
    prompt: Prompt
    prompt_ids: Tokens
    #: The text: a row, or one of a row's calls.
    row: StoredCall | Trace
    #: Whether this arm wrote the row.
    is_own: bool
    #: The seeds under whose `step` noise the arm's picks are wanted, and then those picks.
    picks: dict[int, list[int]] = field(default_factory=dict)
    #: The picks that the arm noted while it wrote this very text.
    noted_picks: dict[int, Tokens] = field(default_factory=dict)
    logprobs: list[float] = field(default_factory=list)


def score_texts(arm: Arm, texts: Sequence[TextToScore]) -> None:
    """Fill in their `logprobs` and `picks`. A text of the arm's own often needs no pass."""
    unknown = []
    for text in texts:
        text.prompt_ids = text.prompt_ids or arm.request(text.prompt).prompt_ids
        if _recorded_logprobs(arm, text) and text.picks.keys() <= text.noted_picks.keys():
            text.picks = _entries(arm.model, {seed: text.noted_picks[seed] for seed in text.picks})
        else:
            unknown.append(text)
    given = [GivenText(one.prompt, one.prompt_ids, _tokens_that_fit(arm.model, one), [*one.picks]) for one in unknown]
    for number, scored in score(arm.model, arm.settings, given):
        unknown[number].logprobs = scored.logprobs
        unknown[number].picks = _entries(arm.model, scored.picks)
    for text in texts:
        text.logprobs = _recorded_logprobs(arm, text) or text.logprobs


def ends_there(arm: Arm, text: TextToScore) -> bool:
    """Whether the arm would end the text at its last token, and no sooner."""
    tokens = _tokens(arm.model, text.row)
    ending = Request(arm, text.prompt, text.prompt_ids, seed=0).ending()
    if len(tokens) > min(ending.max_new_tokens, ending.room) or arm.model.table.stop_ids.intersection(tokens[:-1]):
        return False
    reason = ending(tokens)
    return reason is not None and (reason == "stop") == (text.row.finish_reason == "stop")


def _tokens(model: Model, row: StoredCall | Trace) -> Tokens:
    """A text that stopped did so with any of the model's stop tokens."""
    stops = sorted(token for token in model.table.stop_ids if token < model.columns.width)
    if row.finish_reason == "stop" and stops:
        return [*row.token_ids[:-1], stops[0]]
    return row.token_ids


def _tokens_that_fit(model: Model, text: TextToScore) -> Tokens:
    return _tokens(model, text.row)[: model.room(text.prompt_ids)]


def _entries(model: Model, picks: Mapping[int, Tokens]) -> dict[int, list[int]]:
    return {seed: [_entry(model, token) for token in tokens] for seed, tokens in picks.items()}


def _entry(model: Model, token: int) -> int:
    return _END if token in model.table.stop_ids else model.columns.leader(token)


def _recorded_logprobs(arm: Arm, text: TextToScore) -> list[float] | None:
    """Those that wrote the text. A step records its entry's, which is its id's unless the id has twins."""
    if not text.is_own:
        return None
    if not arm.settings.temperature:
        return [0.0] * len(text.row.steps)
    columns = arm.model.columns
    for token in text.row.token_ids:
        if token not in arm.model.table.stop_ids and columns.leader(token) in columns.twins:
            return None
    return [-math.inf if step.logprob is None else step.logprob for step in text.row.steps]
