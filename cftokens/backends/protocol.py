"""What the engine knows of a model: its tokens, what it can do, and logits for rows that come and go.

A backend subclasses `Model`. tests/backends/conformance.py holds it to this contract.
"""

import abc
import copy
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import Future
from typing import Any, NamedTuple, Protocol, Self

import torch

from cftokens.base.errors import InputError
from cftokens.options.names import LoadOptions
from cftokens.options.settings import Settings
from cftokens.records.trace import ModelInfo, Step, Trace
from cftokens.sampling.coupling import coupling_named
from cftokens.sampling.logit_columns import LogitColumns
from cftokens.text.chat_template import encode_prompt, strips_space
from cftokens.text.prompt import Prompt
from cftokens.text.replies import Parsed, ToolCall
from cftokens.text.table import TokenTable

Tokens = list[int]
#: For some layers, the vector that is added to the layer's output.
Directions = Mapping[int, torch.Tensor]


class Text(NamedTuple):
    """A row as it now stands, and how many logits are wanted: those after each of its `last` final tokens."""

    prompt: Tokens
    tokens: Tokens
    last: int = 1


#: Any key stands for a row, so long as the row keeps it.
Texts = Mapping[Any, Text]


class Batch(Protocol):
    """Rows and their cache. A caller says what the texts are, and the batch works out what is left to compute.

    Logits lie on the device of the model's `columns`, with minus infinity where a column has no token.
    """

    def logits(self, texts: Texts) -> torch.Tensor:
        """[sum of `last`, width], row after row. A new key joins the batch, and one that is left out leaves it."""

    def read(self, texts: Texts, stepwise: bool = False) -> Iterator[tuple[Any, torch.Tensor]]:
        """Let new rows join, and give their logits a block at a time, so that any number of them fits in memory.

        A row's blocks come in order. `stepwise` makes the very passes that decoding the row alone makes.
        """


class ReadsAhead(Protocol):
    """A `Batch` of a model that has a `prompt_chunk`."""

    def read_ahead(self, prompt: Tokens, most: int) -> bool:
        """Read up to `most` more tokens for a row that is yet to join, or say that no more than that are left."""


class LoopRequest(NamedTuple):
    """A whole text, for a backend that owns its loop. The noise is that of `step`."""

    prompt: Tokens
    settings: Settings
    seed: int
    #: The most tokens, and those that it must begin with, each with its noise index.
    limit: int
    forced: Sequence[tuple[int, int]]
    #: The noise index of the first sampled token.
    start: int
    rivals: int
    #: Whether forced tokens race too. Then one that would have lost has a negative margin.
    audits: bool = False
    #: What the text's processors do to the logits that follow some tokens, if it has any.
    adjust: Callable[[Tokens, torch.Tensor], torch.Tensor] | None = None


class ReplyRequest(NamedTuple):
    """A whole reply, for a server that hides its tokens."""

    prompt: Prompt
    settings: Settings
    seed: int
    limit: int
    #: Further parameters of OpenAI's API that a program gave, such as `tool_choice`.
    parameters: Mapping[str, Any]


class Reply(NamedTuple):
    """What such a server wrote."""

    #: The whole output, with any thinking and calls between markers. The steps are its pieces.
    text: str
    steps: list[Step]
    parsed: Parsed
    calls: list[ToolCall]
    finish_reason: str
    stats: dict[str, Any]


class OwnLoop(Protocol):
    def steps(self, requests: Mapping[Any, LoopRequest]) -> Iterator[tuple[Any, Step]]:
        """The steps of one round, each with its row. A new key joins, and one that is left out is cancelled."""


class Files(Protocol):
    """A named model, before its weights are read."""

    #: The Hub commit, or a fingerprint of local weights.
    @property
    def revision(self) -> str: ...

    @property
    def signature(self) -> tuple:
        """What changes when one of the files does."""

    def content_hash(self) -> str | None:
        """None for a model on the Hub, whose commit says as much."""

    def table(self) -> TokenTable: ...

    def context(self) -> int: ...

    def layers_and_width(self) -> tuple[int, int]: ...

    def load(self, load: LoadOptions) -> "Model": ...


class Model(abc.ABC):
    """What `cftokens.load` returns. Pass it wherever a model is asked for; only `info` is public."""

    info: ModelInfo
    table: TokenTable
    columns: LogitColumns
    #: The most tokens in a row, and the number of parameters.
    context: int
    size: int
    #: Whether the prompt goes to an encoder, and takes no room from the reply.
    has_encoder: bool
    #: Then, what the decoder's text begins with.
    decoder_start: Tokens | None = None
    #: The token with which every text must begin, if the checkpoint names one.
    first_token: int | None = None
    #: Whether a row can join a batch that is under way at no cost to the others.
    takes_rows: bool
    #: Whether tokens can be taken back without computing the row again.
    rolls_back: bool
    #: Whether a row's logits have the same bits in any batch and any pass.
    batch_invariant: bool
    #: Whether its tokens at least are the same, near-ties apart.
    keeps_tokens: bool
    #: If its batches can read ahead: how many tokens of a prompt they should read between two steps.
    prompt_chunk: int = 0
    #: If the backend owns its loop: how many rows keep it busy.
    own_loop_rows: int = 0
    #: If the backend reserves memory ahead: its share of the device's.
    reserved_share: float | None = None
    #: If it is steered: the model whose weights it shares.
    unsteered: "Model | None" = None

    def __repr__(self) -> str:
        return f"Model({self.info.label!r})"

    @property
    def may_guess(self) -> bool:
        """Whether we may guess ahead unasked: it is cheap to undo, and cannot change a token."""
        return self.rolls_back and self.keeps_tokens

    @abc.abstractmethod
    def batch(self) -> Batch:
        """An empty one."""

    @abc.abstractmethod
    def invariant(self) -> Self:
        """This model for work that magnifies rounding: it keeps its bits if it can, and else not even its tokens."""

    def own_loop(self) -> OwnLoop:
        """Only if it has `own_loop_rows`."""
        raise NotImplementedError

    def reply(self, request: ReplyRequest) -> Future[Reply]:
        """Only if it hides its tokens."""
        raise NotImplementedError

    def layers_and_width(self) -> tuple[int, int]:
        """How many layers it has, and the width of their outputs. Only if it can be steered."""
        raise NotImplementedError

    def steered(self, directions: Directions) -> Self:
        """A model with the same weights, which adds these vectors to its layers' outputs at every position."""
        raise NotImplementedError

    def weights_hash(self) -> str:
        """Of its weights and its chat template, as they are now. Only for a caller's own object, which has no files."""
        raise NotImplementedError

    def with_batch(self, batch: Callable[[], Batch]) -> Self:
        """This model, with its batches made in another way."""
        model = copy.copy(self)
        vars(model)["batch"] = batch
        return model

    def for_coupling(self, coupling: str) -> Self:
        return self.invariant() if coupling_named(coupling).has_memory else self

    def encode(self, prompt: Prompt) -> Tokens:
        if not (ids := encode_prompt(self.table, prompt)):
            raise InputError(f"The prompt is empty, and {self.info.label} has no token to start from. Give a prompt.")
        self.check(ids, [])
        return ids

    def check(self, prompt_ids: Tokens, tokens: Tokens) -> None:
        label, room = self.info.label, self.room(prompt_ids)
        if room < 1 or len(prompt_ids) > self.context:
            raise InputError(
                f"The prompt has {len(prompt_ids):,} tokens, and {label} holds {self.context:,}, reply included."
                " Shorten the prompt."
            )
        if len(tokens) > room:
            raise InputError(
                f"The text has {len(tokens):,} tokens, and {label} has room for {room:,} after the prompt."
                " Shorten one of them."
            )
        if unknown := self._unknown(prompt_ids + tokens):
            raise InputError(f"{label} has no token {unknown[0]}. Use the tokenizer that belongs to it.")

    def room(self, prompt_ids: Tokens) -> int:
        """How many tokens can follow a prompt."""
        return self.context - (1 if self.has_encoder else len(prompt_ids))

    def strips_space(self, prompt: Prompt) -> bool:
        return strips_space(self.table, prompt)

    def spell(self, reply: str, prompt: Prompt) -> Tokens:
        """The tokens of a reply that this model did not write."""
        return self.table.spell((" " * self.strips_space(prompt) + reply).encode()) if reply else []

    def reads(self, trace: Trace) -> bool:
        """Whether a trace's token ids mean to this model what they meant to its own."""
        return trace.model.vocabulary == self.info.vocabulary and not self._unknown(trace.token_ids)

    def _unknown(self, tokens: Tokens) -> Tokens:
        return [token for token in tokens if token >= self.columns.width or token not in self.table.entries]


def common_length(a: Sequence, b: Sequence) -> int:
    shorter = min(len(a), len(b))
    if a[:shorter] == b[:shorter]:
        return shorter
    return next(at for at in range(shorter) if a[at] != b[at])
