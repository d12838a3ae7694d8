"""The record of one generation: all that a replay needs, and how each token won."""

from dataclasses import dataclass, field
from itertools import accumulate
from typing import Any

import msgspec
import orjson

from cftokens.base import files, home
from cftokens.base.errors import InputError
from cftokens.base.results import Viewable
from cftokens.base.serialization import SPARSE, TRANSIENT
from cftokens.options.settings import SERVER_NOISE, Settings
from cftokens.options.steering import Steering
from cftokens.records.upgrade import upgrade
from cftokens.text import replies
from cftokens.text.prompt import Prompt

FORMAT = 1
NOISE_VERSION = 1
#: The finish reasons of a reply that a server ended, for causes of its own.
ENDED_BY_SERVER = ("filtered", "cut_short")
#: Those of any text that did not reach its end.
CUT_OFF = ("length", "context", *ENDED_BY_SERVER)
#: The id of a step whose server gave none.
NO_ID = -1


@dataclass(frozen=True, slots=True)
class Rival:
    """A token that lost its step."""

    token_id: int
    text: str
    logprob: float | None
    noise: float | None


@dataclass(frozen=True, slots=True)
class Step:
    """One token. Unless it was forced, it had the highest `logprob + noise`, by `margin`."""

    token_id: int
    #: The characters that this token completes.
    text: str
    #: Which row of noise the step used.
    index: int
    #: After temperature and filters. None for a forced token that they rule out.
    logprob: float | None
    noise: float | None
    margin: float | None
    runner_up: Rival | None
    others: tuple[Rival, ...] = field(default=(), metadata=SPARSE)
    forced: bool = field(default=False, metadata=SPARSE)
    #: The token ends inside a character.
    partial: bool = field(default=False, metadata=SPARSE)
    #: Under a constraint: the probability that the tokens which it allows would have had without it.
    allowed: float | None = field(default=None, metadata=SPARSE)
    #: The token that would have won without the constraint, if that is another.
    overruled: Rival | None = field(default=None, metadata=SPARSE)
    #: Under --top-logprobs or power sampling: the likeliest tokens, at temperature 1 and before any filter.
    top_logprobs: tuple[Rival, ...] = field(default=(), metadata=SPARSE)
    # Power sampling alone keeps the rest.
    entropy: float | None = field(default=None, metadata=SPARSE)
    log_normaliser: float | None = field(default=None, metadata=SPARSE)
    proposal_log_normaliser: float | None = field(default=None, metadata=SPARSE)

    @property
    def rivals(self) -> tuple[Rival, ...]:
        """The runner-up and those behind it, best first."""
        return (self.runner_up, *self.others) if self.runner_up else ()


class Handle(int):
    """Stands for a caller's model object in this process. No file can hold one."""


@dataclass(frozen=True)
class ModelInfo:
    """Which model wrote a text, exactly."""

    #: What the user called it.
    label: str
    #: A Hub id, an absolute folder or a URL.
    name: str
    #: The Hub commit, a fingerprint of local weights, or what a server calls its model.
    revision: str
    dtype: str
    quantization: str | None
    int8_threshold: float | None
    device: str
    #: A hash of the tokenizer's entries. Where two are equal, token ids mean the same.
    #: It is empty for a server that gives whole replies.
    vocabulary: str
    #: Passed in as an object, so perhaps edited: `name` is not enough to load it again.
    in_memory: bool = False
    #: widened, split or fused, which are float32 over stored weights, or stock. None stands for stock too.
    #: For llama.cpp, the build.
    arithmetic: str | None = field(default=None, metadata=SPARSE)
    #: token, if 8-bit outliers are found for each token alone. None is bitsandbytes' rule: over the whole pass.
    int8_outliers: str | None = field(default=None, metadata=SPARSE)
    #: Of an adapter: the base model, as NAME@REVISION.
    base: str | None = field(default=None, metadata=SPARSE)
    #: llama.cpp, vllm or server, and those of its options that change the model. None is transformers.
    backend: str | None = field(default=None, metadata=SPARSE)
    backend_options: dict[str, Any] | None = field(default=None, hash=False, metadata=SPARSE)
    #: The model's edits: the layers left unquantized, a quantized cache (kv8 or kv4), and steering vectors.
    keep: tuple[int, ...] = field(default=(), metadata=SPARSE)
    kv_cache: str | None = field(default=None, metadata=SPARSE)
    steering: Steering | None = field(default=None, metadata=SPARSE)
    #: Of a server: `tokens` if we race its tokens, `seed` if it makes our noise from a seed, and else `own`.
    noise: str | None = field(default=None, metadata=SPARSE)
    #: Of a local model: a hash of all that its files hold. `revision` takes only samples of them.
    content_hash: str | None = field(default=None, compare=False, metadata=SPARSE)
    handle: Handle | None = field(default=None, compare=False, repr=False, metadata=TRANSIENT)

    @property
    def unsteered_label(self) -> str:
        """The label as a name, which can load the model again."""
        return self.label.removesuffix(self.steering.label_ending) if self.steering else self.label

    @property
    def hides_tokens(self) -> bool:
        """Whether it is a server that gives whole replies, so that its traces hold no token ids and no noise."""
        return self.noise in ("seed", "own")

    def coupling_for(self, asked: str) -> str:
        """The coupling that its texts really have."""
        if self.noise == "own":
            return SERVER_NOISE
        return "step" if asked == SERVER_NOISE else asked

    def has_other_content(self, other: "ModelInfo") -> bool:
        """Whether both have a `content_hash`, and the two differ."""
        return bool(self.content_hash and other.content_hash and self.content_hash != other.content_hash)

    @property
    def is_exact(self) -> bool:
        return self.arithmetic in ("widened", "split", "fused")

    @property
    def dtype_was_asked_for(self) -> bool:
        """Stock arithmetic comes with a dtype that was named. Where that does not tell, the label and the device do."""
        if self.arithmetic and self.quantization in (None, "4bit", "8bit"):
            return not self.is_exact
        is_named = bool({"fp32", "bf16", "fp16"}.intersection(self.unsteered_label.split(":")[1:]))
        return is_named or (self.device == "cpu" and self.dtype != "float32")


@dataclass(frozen=True, repr=False)
class Trace(Viewable):
    format: int
    text: str
    #: stop (a stop token), stop_string, length, context (the model's limit), interrupted, or a server's filtered
    #: or cut_short.
    finish_reason: str
    seed: int
    model: ModelInfo
    prompt: Prompt
    settings: Settings
    noise_version: int
    versions: dict[str, str]
    stats: dict[str, Any]
    prompt_token_ids: list[int]
    token_ids: list[int]
    steps: list[Step]
    #: The output in two parts, with any markers that `text` lacks. Without thinking, `reasoning` is None.
    reasoning: str | None
    reply: str
    #: The calls of tools in the reply, in OpenAI's form.
    tool_calls: list[dict[str, Any]]
    #: The index of the noise that the first sampled token used. An edit moves it.
    start: int = field(default=0, metadata=SPARSE)
    #: The text was given, and its noise drawn in hindsight.
    observed: bool = field(default=False, metadata=SPARSE)
    #: The trace whose noise this one inherits, where the seed alone does not give it.
    origin: "Trace | None" = field(default=None, metadata=SPARSE)
    #: Under the stream coupling: a hash of the joint vocabulary, on which the noise depends.
    joint_vocabulary: str | None = field(default=None, metadata=SPARSE)
    #: The draft, where it was a model.
    draft: ModelInfo | None = field(default=None, metadata=SPARSE)
    # In a run: which prompt, and which of its samples.
    id: str | int | None = field(default=None, metadata=SPARSE)
    sample: int | None = field(default=None, metadata=SPARSE)
    #: Of a conversation in a run: the turns before this one.
    earlier: "tuple[Trace, ...]" = field(default=(), metadata=SPARSE)
    #: Of a counterfactual: what was changed, in words.
    changes: tuple[str, ...] = field(default=(), metadata=SPARSE)

    def __repr__(self) -> str:
        return f"Trace(model={self.model.label!r}, seed={self.seed}, text={self.text!r})"

    @property
    def content(self) -> str:
        """The reply without its tool calls."""
        return self.prompt.split_reply(replies.Parsed(self.reasoning, self.reply)).content

    @property
    def calls(self) -> "tuple[Trace, ...]":
        """Its calls to the model, as an episode has them: the earlier turns of its conversation, and then itself."""
        return (*self.earlier, self)

    @property
    def token_counts(self) -> tuple[int, int]:
        """Of the prompt and of the text. Those of a whole reply are the server's, and 0 if it gave none."""
        if self.model.hides_tokens:
            return self.stats.get("prompt_tokens", 0), self.stats.get("tokens", 0)
        return len(self.prompt_token_ids), len(self.token_ids)

    @property
    def forced(self) -> int:
        """How many tokens, from the first, were forced."""
        return sum(step.forced for step in self.steps)

    @property
    def limit(self) -> int:
        """The most tokens that it could have had."""
        return self.settings.max_new_tokens or len(self.steps)

    @property
    def is_hindsight(self) -> bool:
        """Whether its noise was drawn for an observed text: its own, or an origin's."""
        return self.observed or bool(self.origin and self.origin.is_hindsight)

    @property
    def reply_start(self) -> int:
        """Where in `text` the thinking is over."""
        return replies.reply_start(self.text, self.reasoning, self.reply)

    @property
    def offsets(self) -> list[int]:
        """Where each step's text starts, and then where the last one ends."""
        return list(accumulate((len(step.text) for step in self.steps), initial=0))

    def save(self, path: files.PathLike) -> None:
        files.write_atomically(path, orjson.dumps(self.to_dict(), option=orjson.OPT_APPEND_NEWLINE))

    @classmethod
    def load(cls, path: files.PathLike) -> "Trace":
        """Read a stored trace. `last` is the newest one in the runs folder, and the start of an id will do."""
        path = home.locate(path)
        return parse(files.read_json(path), str(path))


def parse(data: Any, where: str) -> Trace:
    if not isinstance(data, dict) or type(data.get("format")) is not int or "steps" not in data:
        raise InputError(f"{where} is not a trace. `cftokens generate -o FILE` writes one.")
    noise_version = data.get("noise_version")
    if data["format"] > FORMAT or (type(noise_version) is int and noise_version > NOISE_VERSION):
        raise InputError(f"{where} was written by a newer cftokens. Upgrade cftokens to open it.")
    try:
        trace = msgspec.convert(upgrade(data), Trace)  # it ignores unknown keys, so a file may carry its user's notes
        _check(trace)
    except (msgspec.ValidationError, InputError, RecursionError) as error:
        cause = str(error).rstrip(".")
        raise InputError(f"{where} is damaged: {cause}. Restore the file, or generate it again.") from None
    return trace


def _check(trace: Trace) -> None:
    has_tokens = not trace.model.hides_tokens
    ids = trace.token_ids + trace.prompt_token_ids if has_tokens else []
    sampled = [step for step in trace.steps if not step.forced]
    scores = [x for step in sampled for x in (step.logprob, step.noise)]
    faults = {
        "its version is unknown": trace.format < 1 or trace.noise_version < 1,
        "'seed' differs from the seed in 'settings'": trace.seed != trace.settings.seed,
        "'token_ids' differs from 'steps'": trace.token_ids != [step.token_id for step in trace.steps],
        "'text' differs from 'steps'": trace.text != "".join(step.text for step in trace.steps),
        "it has no prompt": not trace.prompt.messages or (has_tokens and not trace.prompt_token_ids),
        "an id is negative": min(ids, default=0) < 0,
        "an index is out of range": not all(0 <= i < 2**31 for i in (trace.start, *(s.index for s in trace.steps))),
        "a forced step follows a sampled one": trace.steps[trace.forced :] != sampled,
        "a step has no score": has_tokens and trace.settings.follows_noise and None in scores,
    }
    for fault, found in faults.items():
        if found:
            raise InputError(fault)
    for inner in filter(None, (trace.origin, *trace.earlier)):
        _check(inner)
