"""Our noise inside transformers' own `generate`."""

from collections.abc import Sequence
from typing import Any, Unpack

import torch

from cftokens.api.keywords import NoiseKeywords
from cftokens.backends.pool import paired
from cftokens.backends.transformers import LogitsProcessor
from cftokens.base.errors import InputError
from cftokens.engine.session import session
from cftokens.options.option_set import OptionSet
from cftokens.options.settings import Settings
from cftokens.sampling.coupling import Coupling

_TAKEN = ("seed", "temperature", "top_k", "top_p", "min_p", "coupling")


class NoiseProcessor(LogitsProcessor):
    """Picks the token that `cftokens.generate` would, and leaves `generate` no other.

    Every row uses `seed`, unless `seeds` gives one for each. It starts afresh with each new prompt.
    """

    def __init__(
        self, model: Any, tokenizer: Any = None, *, seeds: Sequence[int] | None = None, **options: Unpack[NoiseKeywords]
    ) -> None:
        given = OptionSet.parse(options, Settings)
        setup = session.setup(given)
        if foreign := [name for name in given.sampling if name not in _TAKEN]:
            raise InputError(f"A NoiseProcessor only picks tokens. Leave {foreign[0]} to `generate`.")
        if setup.load.steer:
            raise InputError("A NoiseProcessor only picks tokens, so it cannot steer. Use `cftokens.generate`.")
        self._arm = session.arm(session.pool.get(paired(model, tokenizer), setup.load), setup, rivals=0)
        self._seeds = None if seeds is None else [Settings(seed=seed).seed for seed in seeds]
        self._seen: torch.Tensor | None = None
        self._couplings: list[Coupling] = []
        self._index = 0

    def __call__(self, input_ids: torch.Tensor, scores: torch.Tensor) -> torch.Tensor:
        if self._seen is None or not torch.equal(input_ids[:, :-1], self._seen):
            self._begin(len(input_ids))
        columns = self._arm.model.columns
        logits = scores.to(columns.device).index_fill(1, columns.unused_ids, -torch.inf)
        steps = self._arm.sampler.sample(logits, self._couplings, [self._index] * len(logits))
        self._seen, self._index = input_ids.clone(), self._index + 1
        chosen = torch.tensor([[step.token_id] for step in steps], device=scores.device)
        return torch.full_like(scores, -torch.inf).scatter_(1, chosen, 0)

    def _begin(self, rows: int) -> None:
        seeds = self._seeds or [self._arm.settings.seed] * rows
        if len(seeds) != rows:
            raise InputError(f"The batch has {rows} rows, and `seeds` has {len(seeds)}. Give one seed a row.")
        self._couplings, self._index = [self._arm.fresh_noise(seed) for seed in seeds], 0
