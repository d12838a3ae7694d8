"""A line of a run, typed. It leaves out the rivals of each step, which are most of a trace."""

from typing import Any

import msgspec

from cftokens.base.errors import InputError
from cftokens.episodes.overrides import settings_of
from cftokens.options.settings import Settings
from cftokens.records.episode import CallRequest, Episode, Overrides, ProgramInfo, failure_of, parse_episode
from cftokens.records.stored import line_data, parse_stored
from cftokens.records.trace import FORMAT, NOISE_VERSION, ModelInfo, Trace, parse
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


class StoredRow(msgspec.Struct, kw_only=True):
    """The fields mean what they mean in a `Trace`."""

    format: int
    noise_version: int
    text: str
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
    #: It is negative in a trace that is no row of a run.
    sample: int = -1
    reasoning: str | None = None
    #: None in a row that release 1 wrote.
    reply: str | None = None
    earlier: list["StoredRow"] = []
    #: The line that it was read from, and that line's place, for messages.
    line: bytes = b""
    where: str = ""

    def __post_init__(self) -> None:
        if self.reply is not None:
            parts = self._parts()
            self.reasoning = parts.reasoning
            self.reply = parts.reply

    @property
    def seen(self) -> tuple[str, ...]:
        """What a user would have seen of each turn: its reply, with any prefill that began it."""
        shown = []
        for turn in self.turns:
            parts = turn._parts()
            shown.append(replies.prefilled_reply(turn.prompt.prefill, parts.reasoning) + parts.reply)
        return tuple(shown)

    @property
    def turns(self) -> list["StoredRow"]:
        """All the turns of its conversation, of which it is the last."""
        return [*self.earlier, self]

    @property
    def texts(self) -> list["StoredRow"]:
        """What shows which model wrote it."""
        return [self]

    @property
    def failure(self) -> str | None:
        """Only a program can fail."""
        return None

    @property
    def is_cut_off(self) -> bool:
        if any(turn.is_cut_off for turn in self.earlier):
            return True
        if self.finish_reason == "stop_string" and self._parts().is_thinking:
            return True
        return self.finish_reason in ("length", "context") or self.stats.incomplete

    @property
    def has_unread_call(self) -> bool:
        """Whether its reply holds what looks like a call of a tool, which the parser could not read."""
        tools = self.prompt.tools
        return bool(tools) and replies.looks_like_call(replies.split_calls(self.seen[-1], tools).content)

    def as_written(self) -> dict[str, Any]:
        """Its JSON, without the defaults of fields that were added later. Keys of stored results are made of this."""
        return line_data(self.line, self.where)

    def trace(self) -> Trace:
        return parse(self.as_written(), self.where)

    def _parts(self) -> replies.Parsed:
        return replies.stored_parts(self.text, self.reasoning, self.reply)


class EpisodeRow(StoredRow, kw_only=True):
    """An episode, seen as one text: the program's output, for the prompt on its input. Only its calls have tokens."""

    calls: list[StoredRow]
    requests: tuple[CallRequest, ...]
    program: ProgramInfo
    overrides: Overrides
    exit_status: int
    stderr: str
    refusals: tuple[str, ...]
    abandoned: tuple[int, ...]

    def __post_init__(self) -> None:
        """A program's output is all reply, whatever markers it holds."""

    @property
    def texts(self) -> list[StoredRow]:
        return self.calls

    @property
    def failure(self) -> str | None:
        return failure_of(self.finish_reason, self.exit_status, self.program)

    @property
    def is_cut_off(self) -> bool:
        return any(call.is_cut_off for call in self.calls)

    @property
    def seen(self) -> tuple[str, ...]:
        return (self.text,)

    def episode(self) -> Episode:
        return parse_episode(self.as_written(), self.where)


class _StoredEpisode(msgspec.Struct):
    """The fields mean what they mean in an `Episode`."""

    format: int
    prompt: str
    text: str
    exit_status: int
    finish_reason: str
    program: ProgramInfo
    model: ModelInfo
    overrides: Overrides
    requests: tuple[CallRequest, ...]
    calls: list[msgspec.Raw]
    stderr: str = ""
    refusals: tuple[str, ...] = ()
    abandoned: tuple[int, ...] = ()
    id: str | int | None = None
    sample: int = -1


_DECODER = msgspec.json.Decoder(StoredRow)
_EPISODE_DECODER = msgspec.json.Decoder(_StoredEpisode)


def decode_row(line: bytes, where: str) -> StoredRow:
    try:
        row = _decode(line, where)
    except (ValueError, msgspec.DecodeError, RecursionError) as error:
        parse_stored(line_data(line, where), where)  # it knows best what is wrong with a row
        raise InputError(f"{where} is no row of a run ({error}). Remove the line, and run again.") from None
    row.line = line
    row.where = where
    if row.format > FORMAT or row.noise_version > NOISE_VERSION:
        parse_stored(row.as_written(), where)  # it asks for an upgrade
    return row


def _decode(line: bytes, where: str) -> StoredRow:
    try:
        return _DECODER.decode(line)
    except msgspec.ValidationError:
        if b'"calls"' not in line:
            raise
    return _decode_episode(line, where)


def _decode_episode(line: bytes, where: str) -> EpisodeRow:
    stored = _EPISODE_DECODER.decode(line)
    fields = msgspec.structs.asdict(stored)
    fields["prompt"] = Prompt.of(stored.prompt)
    fields["calls"] = [decode_row(bytes(call), f"{where}, call {n}") for n, call in enumerate(stored.calls)]
    if len(stored.calls) != len(stored.requests):
        raise ValueError("it does not have one request for each call")
    return EpisodeRow(
        **fields,
        noise_version=NOISE_VERSION,
        seed=stored.overrides.seed,
        settings=settings_of(stored.overrides),
        stats=StoredStats(),
        prompt_token_ids=[],
        token_ids=[],
        steps=[],
        reply=stored.text,
    )
