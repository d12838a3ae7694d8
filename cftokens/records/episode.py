"""An episode: one execution of a user's program, with every call that it made to the model."""

import hashlib
from dataclasses import dataclass, field, replace
from typing import Any

import msgspec
import orjson

from cftokens.base import files
from cftokens.base.errors import InputError
from cftokens.base.results import Viewable
from cftokens.base.serialization import SPARSE
from cftokens.records.packing import PACKED_FORMAT, packed, unpacked
from cftokens.records.question import Question
from cftokens.records.trace import ModelInfo, Trace, parse
from cftokens.text.prompt import Prompt


@dataclass(frozen=True)
class CallKey:
    """What a call is known by in any episode of its program. It is taken from the request as the program sent it."""

    #: A hash of the first user message.
    opening: str
    #: How many assistant messages the request holds.
    turn: int
    #: How many earlier calls of the episode had those two alike.
    repeat: int = 0

    @classmethod
    def of(cls, question: Question) -> "CallKey":
        messages = question.prompt.messages
        first = next((message.content for message in messages if message.role == "user"), None) or ""
        opening = hashlib.blake2b(first.encode(), digest_size=12).hexdigest()
        return cls(opening, sum(message.role == "assistant" for message in messages))

    def seed(self, episode_seed: int) -> int:
        """53 bits, so that every JSON reader keeps it whole. Stored episodes rely on this never changing."""
        facts = f"{episode_seed}/call/{self.opening}/{self.turn}/{self.repeat}"
        return int.from_bytes(hashlib.blake2b(facts.encode(), digest_size=8).digest(), "little") >> 11


@dataclass(frozen=True)
class Overrides:
    """What the user puts in place of the program's own choices."""

    #: Together with a call's key, it gives the call's noise.
    seed: int
    #: The keywords of `Settings` that were given, apart from the seed.
    settings: dict[str, Any] = field(default_factory=dict, hash=False)
    system: str | None = field(default=None, metadata=SPARSE)
    chat_options: dict[str, Any] | None = field(default=None, hash=False, metadata=SPARSE)
    #: Old and new texts, which are replaced in the messages in this order.
    replacements: tuple[tuple[str, str], ...] = field(default=(), metadata=SPARSE)

    def applied_to(self, prompt: Prompt) -> Prompt:
        messages = prompt.messages
        for old, new in self.replacements:
            messages = tuple(replace(one, content=one.content and one.content.replace(old, new)) for one in messages)
        return replace(prompt, messages=messages).changed(system=self.system, chat_options=self.chat_options)


@dataclass(frozen=True)
class CallRequest:
    """What the program asked in one call. The call's trace has what the model was shown."""

    key: CallKey
    question: Question
    overrides: Overrides


@dataclass(frozen=True)
class ProgramInfo:
    """Which program ran. It is there to be shown and compared, and is never run from a file."""

    command: tuple[str, ...]
    #: A hash of each file that the command names. Outside a run, also of each file of its working folder.
    files: dict[str, str] = field(hash=False)
    max_calls: int
    #: In seconds, without the time spent waiting for the model.
    timeout: float
    #: One hash for all the files of its working folder, and for what it may import.
    folder: str | None = field(default=None, metadata=SPARSE)

    def changed_files(self, now: "ProgramInfo") -> list[str]:
        """A file that was not there at first does not count: it is probably one that the program writes."""
        compared = [name for name in self.files if name in now.files or now.folder]
        return [name for name in compared if now.files.get(name) != self.files[name]]


@dataclass(frozen=True, repr=False)
class Episode(Viewable):
    format: int
    #: The program's standard input and standard output.
    prompt: str
    text: str
    #: Negative if a signal ended the program.
    exit_status: int
    #: exit if the program ended by itself. Otherwise timeout, max_calls, max_output or interrupted.
    finish_reason: str
    program: ProgramInfo
    #: For any call that is not among these: who answers it, and how.
    model: ModelInfo
    overrides: Overrides
    #: In the order of their arrival: each call's request, and its trace.
    requests: tuple[CallRequest, ...]
    calls: tuple[Trace, ...]
    #: Of a program that failed: the last lines of its standard error.
    stderr: str = field(default="", metadata=SPARSE)
    #: The error messages of requests that got no reply.
    refusals: tuple[str, ...] = field(default=(), metadata=SPARSE)
    #: The numbers of the calls whose reply the program did not wait for.
    abandoned: tuple[int, ...] = field(default=(), metadata=SPARSE)
    #: Of a counterfactual: each word that varied by itself, such as a time, and the recorded one that the model saw.
    recorded_words: tuple[tuple[str, str], ...] = field(default=(), metadata=SPARSE)
    #: Of a counterfactual: what was changed, in words.
    changes: tuple[str, ...] = field(default=(), metadata=SPARSE)
    # In a run: which prompt, and which of its samples.
    id: str | int | None = field(default=None, metadata=SPARSE)
    sample: int | None = field(default=None, metadata=SPARSE)

    def __repr__(self) -> str:
        return f"Episode(model={self.model.label!r}, calls={len(self.calls)}, text={self.text!r})"

    @property
    def seed(self) -> int:
        return self.overrides.seed

    @property
    def failure(self) -> str | None:
        """How the program failed, as the end of a sentence that begins "The program". None if it did not."""
        return failure_of(self.finish_reason, self.exit_status, self.program)

    def to_stored(self) -> dict[str, Any]:
        return packed(self.to_dict())

    def save(self, path: files.PathLike) -> None:
        files.write_atomically(path, orjson.dumps(self.to_stored(), option=orjson.OPT_APPEND_NEWLINE))

    @classmethod
    def load(cls, path: files.PathLike) -> "Episode":
        """Read an episode's file."""
        return parse_episode(files.read_json(path), str(path))


def failure_of(finish_reason: str, exit_status: int, program: ProgramInfo) -> str | None:
    if finish_reason == "timeout":
        return f"was stopped after {program.timeout:g} seconds of its own time (--program-timeout)"
    if finish_reason == "max_calls":
        return f"was stopped when it asked for more than {program.max_calls:,} calls (--max-calls)"
    if finish_reason == "max_output":
        return "was stopped because it printed too much"
    if finish_reason == "interrupted":
        return "was interrupted"
    if exit_status < 0:
        return f"was ended by signal {-exit_status}"
    if exit_status > 0:
        return f"exited with status {exit_status}"
    return None


def holds_episode(data: Any) -> bool:
    """Whether a file's JSON is an episode, and no trace."""
    return isinstance(data, dict) and "calls" in data and "steps" not in data


def parse_episode(data: Any, where: str) -> Episode:
    if not holds_episode(data):
        raise InputError(f"{where} is not an episode. `cftokens record -o FILE` writes one.")
    if type(data.get("format")) is int and data["format"] > PACKED_FORMAT:
        raise InputError(f"{where} was written by a newer cftokens. Upgrade cftokens to open it.")
    try:
        data = unpacked(data)
        calls = msgspec.convert(data["calls"], list[Any])
        episode = msgspec.convert(data | {"calls": []}, Episode)
        keys = {request.key for request in episode.requests}
        if not len(keys) == len(episode.requests) == len(calls):
            raise InputError("'requests' does not have one entry for each call")
    except (msgspec.ValidationError, ValueError, RecursionError) as error:
        cause = str(error).rstrip(".")
        raise InputError(f"{where} is damaged: {cause}. Restore the file, or record it again.") from None
    return replace(episode, calls=tuple(parse(call, f"{where}, call {number}") for number, call in enumerate(calls)))
