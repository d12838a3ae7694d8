"""A transformers network and its tokens, behind the protocol."""

import copy
import hashlib
from dataclasses import replace
from typing import Self, cast

import torch

from cftokens.backends.protocol import Batch, Directions, Model
from cftokens.backends.transformers.batch import LaneBatch
from cftokens.backends.transformers.blocks import layers_and_width
from cftokens.backends.transformers.cpu.batch import StepBatch
from cftokens.backends.transformers.cpu.step import Step
from cftokens.backends.transformers.lane import Rules
from cftokens.backends.transformers.network import Network
from cftokens.backends.transformers.steering import SteeredNetwork
from cftokens.backends.transformers.switch import SwitchingBatch
from cftokens.records.trace import ModelInfo
from cftokens.sampling.logit_columns import LogitColumns
from cftokens.text.table import TokenTable

_CPU_PROMPT_CHUNK, _GPU_PROMPT_CHUNK = 128, 512


class TransformersModel(Model):
    def __init__(self, network: Network, table: TokenTable, info: ModelInfo, step: Step | None = None) -> None:
        """`step` is our own pass, which takes the place of the model's code."""
        self.network, self.table, self.info = network, table, info
        self.context, self.size, self.has_encoder = network.context, network.size, network.has_encoder
        self.decoder_start = network.decoder_start
        if network.has_encoder:
            self.first_token = getattr(network.core.generation_config, "forced_bos_token_id", None)
        self.takes_rows, self.rolls_back = network.merges or not network.pads, network.rewinds
        if network.merges and not network.switch:
            self.prompt_chunk = _CPU_PROMPT_CHUNK if network.device.type == "cpu" else _GPU_PROMPT_CHUNK
        self._use(step)
        # The race needs float64, which MPS lacks.
        device = network.device if network.device.type == "cuda" else torch.device("cpu")
        self.columns = LogitColumns(table, network.width, device)
        self._invariant: Self | None = None
        self.directions: Directions = {}

    def _use(self, step: Step | None) -> None:
        info, self._step = self.info, step
        # 8-bit rounds every layer's input anew, which turns a last-bit difference into a visible one.
        self.batch_invariant = bool(step) or (info.quantization == "8bit" and self.network.can_be_batch_invariant)
        is_fine = info.dtype in ("float32", "float64") and info.quantization in (None, "4bit")
        self.keeps_tokens = is_fine or self.batch_invariant

    def by_modules(self) -> Self:
        """This model on transformers' own code, so that its modules can be watched and swapped."""
        model = copy.copy(self)
        model._use(None)
        model._invariant = None
        model.unsteered = self.unsteered and cast(Self, self.unsteered).by_modules()
        return model

    def batch(self) -> Batch:
        if self._step:
            return StepBatch(self._step, self.columns, self.directions)
        network = self.network
        widest = min(network.context, network.switch or network.context)
        rules = Rules(self.batch_invariant, self.keeps_tokens, network.pads, network.merges, widest=widest)
        short = LaneBatch(network, self.columns, rules)
        if not network.switch:
            return short
        rules = replace(rules, shortest=network.switch + 1, widest=network.context)
        if network.counts_padding:
            rules = replace(rules, pads=False, merges=False)
        return SwitchingBatch(network.switch, short, LaneBatch(network, self.columns, rules))

    def layers_and_width(self) -> tuple[int, int]:
        return layers_and_width(self.network.config, self.info.label)

    def steered(self, directions: Directions) -> Self:
        model = copy.copy(self)
        model.network = cast(Network, SteeredNetwork(self.network, directions, self.info.label))
        model.directions = directions
        model._invariant = None
        return model

    def weights_hash(self) -> str:
        digest = hashlib.sha256(repr(self.table.tokenizer.chat_template).encode())
        for tensor in self.network.core.state_dict().values():
            if isinstance(tensor, torch.Tensor) and not tensor.is_meta:
                digest.update(tensor.detach().float().cpu().contiguous().numpy().data)
        return digest.hexdigest()[:24]

    def invariant(self) -> Self:
        if self._step or self.batch_invariant == self.keeps_tokens == self.network.can_be_batch_invariant:
            return self
        if self._invariant is None:
            self._invariant = model = copy.copy(self)
            model.batch_invariant = model.keeps_tokens = self.network.can_be_batch_invariant
        return self._invariant
