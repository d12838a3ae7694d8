"""A line of a run, read quickly. It is a list of calls to the model.

A text has one call, a conversation has one for each turn, and an episode has a program between them.
"""

import math
from dataclasses import dataclass
from typing import Any

import msgspec
import orjson

from cftokens.base.errors import InputError
from cftokens.options.settings import Settings
from cftokens.records.episode import CallRequest, Episode, Overrides, ProgramInfo, failure_of, holds_episode
from cftokens.records.packing import unpacked
from cftokens.records.stored import line_data, parse_stored
from cftokens.records.trace import CUT_OFF, FORMAT, NOISE_VERSION, ModelInfo, Trace
from cftokens.records.upgrade import upgrade
from cftokens.text import replies
from cftokens.text.prompt import Prompt


class StoredStep(msgspec.Struct):
    logprob: float | None


class StoredStats(msgspec.Struct):
    #: Whether the prompt ended inside a thought.
    opens_in_thought: bool = False
    #: Whether the text ended before it fitted its constraint.
    incomplete: bool = False
    #: In an evaluation's first arm: the tokens that `step` noise would have picked.
    step_picks: list[int] | None = None
    #: In a run's counterfactual: a key for the change and the factual's text, and one for the factual's noise.
    counterfactual_of: str | None = None
    factual_noise: str | None = None
    #: Of a server's whole reply: how many it counted.
    tokens: int = 0


class StoredCall(msgspec.Struct):
    """A `Trace` without the rivals of its steps, which are most of it."""

    format: int
    noise_version: int
    text: str
    reasoning: str | None
    reply: str
    tool_calls: list[Any]
    finish_reason: str
    seed: int
    model: ModelInfo
    prompt: Prompt
    settings: Settings
    stats: StoredStats
    prompt_token_ids: list[int]
    token_ids: list[int]
    steps: list[StoredStep]
    joint_vocabulary: str | None = None
    id: str | int | None = None
    sample: int = -1
    earlier: list["StoredCall"] = []

    @property
    def seen(self) -> str:
        """What a user would have seen: the reply, with any prefill that began it."""
        return replies.prefilled_reply(self.prompt.prefill, self.reasoning) + self.reply

    @property
    def is_cut_off(self) -> bool:
        if self.finish_reason == "stop_string" and replies.Parsed(self.reasoning, self.reply).is_thinking:
            return True
        return self.finish_reason in CUT_OFF or self.stats.incomplete

    @property
    def tokens(self) -> float:
        if not self.model.hides_tokens:
            return len(self.token_ids)
        return self.stats.tokens or (math.nan if self.text else 0)

    @property
    def has_unread_call(self) -> bool:
        """Whether its reply holds what looks like a call of a tool, which the parser could not read."""
        tools = self.prompt.tools
        return bool(tools) and replies.looks_like_call(replies.split_calls(self.seen, tools).content)


class StoredEpisode(msgspec.Struct):
    """An `Episode` whose calls are read likewise."""

    format: int
    prompt: str
    text: str
    exit_status: int
    finish_reason: str
    program: ProgramInfo
    model: ModelInfo
    overrides: Overrides
    requests: tuple[CallRequest, ...]
    calls: list[StoredCall]
    stderr: str = ""
    refusals: tuple[str, ...] = ()
    abandoned: tuple[int, ...] = ()
    id: str | int | None = None
    sample: int = -1

    def __post_init__(self) -> None:
        if len(self.calls) != len(self.requests):
            raise ValueError("it does not have one request for each call")


@dataclass(frozen=True)
class Record:
    id: str | int | None
    #: It is negative in a trace that is no row of a run.
    sample: int
    model: ModelInfo
    #: The outcome: the last turn, or a program's output. The reply is that without any thinking.
    text: str
    reply: str
    calls: list[StoredCall]
    #: All that is known of the program, if one made the calls.
    episode: StoredEpisode | None
    #: The line that it was read from, and that line's place, for messages.
    line: bytes
    where: str

    @property
    def question(self) -> str:
        return self.episode.prompt if self.episode else self.calls[-1].prompt.question

    @property
    def seen(self) -> tuple[str, ...]:
        """What a user would have seen: each turn, or a program's output."""
        return (self.text,) if self.episode else tuple(call.seen for call in self.calls)

    @property
    def failure(self) -> str | None:
        """Only a program can fail."""
        episode = self.episode
        return failure_of(episode.finish_reason, episode.exit_status, episode.program) if episode else None

    @property
    def is_cut_off(self) -> bool:
        return any(call.is_cut_off for call in self.calls)

    @property
    def tokens(self) -> float:
        """How many the model wrote. NaN if a server did not count them."""
        return sum(call.tokens for call in self.calls)

    def as_written(self) -> dict[str, Any]:
        """Its JSON, before any upgrade. Keys of stored results are made of this."""
        return line_data(self.line, self.where)

    def whole(self) -> Trace | Episode:
        return parse_stored(self.as_written(), self.where)


_CALL_DECODER = msgspec.json.Decoder(StoredCall)
_EPISODE_DECODER = msgspec.json.Decoder(StoredEpisode)


def read_record(line: bytes, where: str) -> Record:
    try:
        record = _record_of(_decoded(line, where), line, where)
    except (ValueError, msgspec.DecodeError, RecursionError) as error:
        parse_stored(line_data(line, where), where)  # it knows best what is wrong with a row
        raise InputError(f"{where} is no row of a run ({error}). Remove the line, and run again.") from None
    is_newer = record.episode and record.episode.format > FORMAT
    if is_newer or any(call.format > FORMAT or call.noise_version > NOISE_VERSION for call in record.calls):
        record.whole()  # it asks for a newer cftokens
    return record


def _decoded(line: bytes, where: str) -> StoredCall | StoredEpisode:
    for decoder in (_CALL_DECODER, _EPISODE_DECODER):
        try:
            return decoder.decode(line)
        except msgspec.ValidationError:
            continue
    data = line_data(line, where)
    if holds_episode(data):
        return msgspec.convert(unpacked(data), StoredEpisode)
    return _CALL_DECODER.decode(orjson.dumps(upgrade(data)))


def _record_of(row: StoredCall | StoredEpisode, line: bytes, where: str) -> Record:
    if isinstance(row, StoredEpisode):  # a program's output is all reply, whatever markers it holds
        return Record(row.id, row.sample, row.model, row.text, row.text, row.calls, row, line, where)
    return Record(row.id, row.sample, row.model, row.text, row.reply, [*row.earlier, row], None, line, where)
