"""Our race as a logits processor of vLLM."""

from pathlib import Path
from typing import Any

import orjson
import torch
from vllm.v1.worker.gpu.sample.logits_processor import LogitsProcessor

from cftokens.backends.limits import check_settings
from cftokens.backends.transformers import hub
from cftokens.base.errors import InputError
from cftokens.base.option import check_names
from cftokens.options.names import VLLM, ModelName
from cftokens.options.settings import Settings
from cftokens.sampling.device_race import DeviceRace, Entrant
from cftokens.sampling.logit_columns import LogitColumns

PREFIX = "cf_"
SETTINGS = ("seed", "temperature", "top_k", "top_p", "min_p", "coupling")
#: What our own engine adds to a request. It is no JSON value, so no client of a server can send one.
OWN_REQUEST = "cftokens"


class Processor(LogitsProcessor):
    """Picks the token that `cftokens.generate` would, for requests whose `extra_args` hold `cf_seed` and its like.

    A row's step comes from its position, so preemption, chunked prefill and speculation need no state.
    """

    def __init__(self, vllm_config: Any, req_states: Any) -> None:
        config = vllm_config.model_config
        source = {"cache_dir": vllm_config.load_config.download_dir, "trust_remote_code": config.trust_remote_code}
        tokenizer, model = (
            (ModelName(name, name), source | ({} if Path(name).exists() else {"revision": revision}))
            for name, revision in ((config.tokenizer, config.tokenizer_revision), (config.model, config.revision))
        )
        columns = LogitColumns(hub.load_table(*tokenizer, base=model), req_states.vocab_size, req_states.device)
        self._race, self._states = DeviceRace(columns, req_states.max_num_reqs), req_states

    @classmethod
    def validate_params(cls, sampling_params: Any) -> None:
        if _entrant(sampling_params) and sampling_params.n > 1:
            raise InputError("One cf_seed gives one text, so n must be 1. Send a request for each seed.")

    def add_request(self, req_idx: int, sampling_params: Any) -> bool:
        self._race.enter(req_idx, entrant := _entrant(sampling_params))
        return entrant is not None

    def apply(self, logits: torch.Tensor, ctx: Any) -> torch.Tensor:
        lengths, slots, present = self._states.prompt_len, ctx.expanded_idx_mapping.long(), ctx.idx_mapping_np
        about = ctx.seq_lens_upper_bound_np[: len(present)] - lengths.np[present]
        known = dict(zip(present.tolist(), about.tolist(), strict=True))
        return self._race.apply(logits, slots, ctx.pos + 1 - lengths.gpu[slots], known)


def _entrant(params: Any) -> Entrant | None:
    extra = params.extra_args or {}
    given = {name.removeprefix(PREFIX): value for name, value in extra.items() if name.startswith(PREFIX)}
    if not given:
        return None
    check_names((PREFIX + name for name in given), [PREFIX + name for name in SETTINGS])
    check_settings(VLLM, settings := Settings(**given))
    request = extra.get(OWN_REQUEST)
    return Entrant(settings, reports=True, **orjson.loads(request)) if isinstance(request, bytes) else Entrant(settings)
