"""A model that is ready to sample from."""

import copy
from collections.abc import Iterator, Sequence

import torch

from cftokens.backends.transformers.batch import BatchReader, EncoderDecoderReader, Reader, SeparateReaders, Tokens
from cftokens.backends.transformers.network import Network
from cftokens.core.errors import InputError
from cftokens.core.prompt import Prompt
from cftokens.core.trace import ModelInfo, Trace
from cftokens.sampling.logit_columns import Columns
from cftokens.vocabulary.chat_template import encode_prompt, uses_template
from cftokens.vocabulary.table import TokenTable

_SCAN = 128  # positions whose logits are held at once


class Model:
    """What `cftokens.load` returns. Pass it wherever a model is asked for; only `info` is public."""

    def __init__(self, network: Network, table: TokenTable, info: ModelInfo) -> None:
        self.network, self.table, self.info = network, table, info
        if info.quantization == "8bit":  # rounding activations turns a last-bit difference into a visible one
            self.network = network.invariant()
        fine = info.dtype in ("float32", "float64") and info.quantization in (None, "4bit")
        #: Whether tokens, near-ties apart, do not depend on how the work is cut into passes.
        self.steady = fine or self.network.is_invariant
        # The race needs float64, which MPS lacks.
        device = network.device if network.device.type == "cuda" else torch.device("cpu")
        self.columns = Columns(table, network.width, device)

    def __repr__(self) -> str:
        return f"Model({self.info.label!r})"

    def under(self, coupling: str) -> "Model":
        """The model as a coupling needs it. Running clocks magnify a last-bit difference, step by step."""
        if coupling != "clock":
            return self
        model = copy.copy(self)
        model.network = self.network.invariant()
        model.steady = model.network.is_invariant
        return model

    def encode(self, prompt: Prompt) -> Tokens:
        ids = encode_prompt(self.table, prompt)
        if not ids:
            tokenizer = self.table.tokenizer
            ids = [i for i in (tokenizer.bos_token_id, tokenizer.eos_token_id) if i is not None][:1]
        if not ids:
            raise InputError(f"The prompt is empty, and {self.info.label} has no token to start from. Give a prompt.")
        self.check_prompt(ids)
        return ids

    def check_prompt(self, ids: Tokens) -> None:
        if self.room(ids) < 1 or len(ids) > self.network.context:
            raise InputError(
                f"The prompt has {len(ids):,} tokens, and {self.info.label} holds {self.network.context:,},"
                " reply included. Shorten the prompt."
            )
        self.check_tokens(ids)

    def check_tokens(self, ids: Tokens) -> None:
        for token in ids:
            if token >= self.network.width or token not in self.table.entries:
                raise InputError(f"{self.info.label} has no token {token}. Use the tokenizer that belongs to it.")

    def room(self, prompt_ids: Tokens) -> int:
        """How many tokens can follow a prompt."""
        return self.network.context - (1 if self.network.has_encoder else len(prompt_ids))

    def strips_space(self, prompt: Prompt) -> bool:
        """Whether the space before a first word is the tokenizer's. In a completion it is the text's."""
        return self.table.strips_space and (self.network.has_encoder or uses_template(self.table, prompt))

    def spell(self, reply: str, prompt: Prompt) -> Tokens:
        """The tokens of a reply that this model did not write."""
        return self.table.spell((" " * self.strips_space(prompt) + reply).encode()) if reply else []

    def reads(self, trace: Trace) -> bool:
        """Whether a trace's token ids mean to this model what they meant to its own."""
        known = all(token < self.network.width and token in self.table.entries for token in trace.token_ids)
        return known and trace.model.vocabulary == self.info.vocabulary

    def reader(self, prompts: Sequence[Tokens]) -> Reader:
        kind = EncoderDecoderReader if self.network.has_encoder else BatchReader
        if self.network.pads or len(prompts) == 1:
            return kind(self.network, self.columns, prompts)
        return SeparateReaders([kind(self.network, self.columns, [prompt]) for prompt in prompts])

    def scan(
        self, prompt_ids: Tokens, tokens: Tokens, stepwise: bool = False, reader: Reader | None = None
    ) -> Iterator[torch.Tensor]:
        """The logits that each of `tokens` was drawn from, by teacher forcing.

        `stepwise` makes the very passes that plain decoding makes, and so rounds as it does.
        """
        self.check_prompt(prompt_ids)
        self.check_tokens(tokens)
        if len(tokens) > self.room(prompt_ids):
            raise InputError(
                f"The text has {len(tokens):,} tokens, and {self.info.label} has room for"
                f" {self.room(prompt_ids):,} after the prompt. Shorten one of them."
            )
        reader, size = reader or self.reader([prompt_ids]), 1 if stepwise else _SCAN
        for start in range(0, len(tokens), size):
            end = min(start + size, len(tokens))
            yield from reader.logits({0: tokens[: end - 1]}, end - start)[0]
