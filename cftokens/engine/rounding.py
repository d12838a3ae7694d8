"""How far rounding moves a model, and whether it has moved further: a hook changes it without changing a weight."""

import math

import torch

from cftokens.backends.protocol import Model
from cftokens.base.versions import versions
from cftokens.engine.teacher_forcing import teacher_force
from cftokens.options.names import LLAMA_CPP, SERVER
from cftokens.records.trace import Step, Trace
from cftokens.sampling.race import Sampler

#: How far rounding can move a logit between a cached and a full pass.
_ROUNDING = {"float64": 1e-3, "float32": 1e-3, "float16": 0.1}
_COARSE = 0.5
_SPLIT = 5e-3  # it keeps 16 bits of each input
_REQUANTIZED = 1.0  # 8-bit and llama.cpp round every layer's input anew, so a last bit can become a step


def rounding(model: Model, trace: Trace) -> float:
    """The coarser of the model's rounding and the trace's."""
    if model.info.backend == LLAMA_CPP and model.info.revision == trace.model.revision:
        builds = ((info.arithmetic, info.device) for info in (model.info, trace.model))
        if len(set(builds)) > 1:
            is_quantized = model.info.quantization not in (None, "F16") or model.info.kv_cache
            return _REQUANTIZED if is_quantized else _ROUNDING["float16"]
    if SERVER in (model.info.backend, trace.model.backend) and not (model.keeps_tokens and model.info == trace.model):
        quantizations = {model.info.quantization, trace.model.quantization} - {None, "F16", "BF16"}
        if quantizations and None not in (model.info.quantization, trace.model.quantization):
            return _REQUANTIZED
    if model.info.kv_cache and not model.keeps_tokens:
        return _COARSE
    # Each release may sum in another order.
    is_same_release = trace.versions.get("cftokens") == versions().get("cftokens")
    is_as_then = is_same_release and model.info.device == trace.model.device
    if model.info.quantization == "8bit" and not (model.keeps_tokens and is_as_then):
        return _REQUANTIZED
    infos = (model.info, trace.model)
    return max(_SPLIT if info.arithmetic == "split" else _ROUNDING.get(info.dtype, _COARSE) for info in infos)


@torch.inference_mode()
def still_writes(model: Model, trace: Trace, whatever_its_kind: bool = False) -> bool:
    """Whether a caller's own model gives the trace's tokens the probabilities that the trace records."""
    if not (model.info.in_memory or whatever_its_kind):
        return True
    sampler, now = Sampler(model.columns, trace.settings), list[Step]()
    texts = [(trace.prompt_token_ids, trace.token_ids)]
    for _, block in teacher_force(model, texts, settings=trace.settings, prompts=[trace.prompt]):
        now += sampler.force(block, trace.token_ids[len(now) :][: len(block)], [0] * len(block))
    steps = list(zip(trace.steps, now, strict=True))
    if not trace.settings.temperature:
        # A greedy step records the probability of its own id, and a forced one that of all its twins together.
        steps = [
            (then, again) for then, again in steps if model.columns.leader(then.token_id) not in model.columns.twins
        ]
    pairs = [(then.logprob, again.logprob) for then, again in steps]
    gaps = [math.inf if again is None else abs(again - then) for then, again in pairs if then is not None]
    # A few steps may differ for rounding's sake alone, at the edge of a filter.
    allowed = rounding(model, trace) / (trace.settings.temperature or 1)
    return sum(gap > allowed for gap in gaps) <= len(gaps) / 4
