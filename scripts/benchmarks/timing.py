"""Timing rivals in turn, and the two ways to generate that are timed."""

import statistics
import time
from collections.abc import Callable, Sequence
from typing import Any

import torch
import transformers

import cftokens
from cftokens.backends.protocol import Model
from cftokens.backends.transformers.quantization import quantization_options
from cftokens.engine.arm import RIVALS
from cftokens.engine.generation import generate
from cftokens.engine.session import session
from cftokens.options.names import parse_name
from cftokens.options.option_set import OptionSet
from cftokens.options.settings import Settings
from cftokens.text.prompt import Prompt

STORY = "Write a long story about a captain and a storm."
#: Does some work, and returns how many tokens that was.
Work = Callable[[], int]

transformers.utils.logging.set_verbosity_error()
transformers.utils.logging.disable_progress_bar()


def rates(rivals: dict[str, Work], repeats: int) -> dict[str, float]:
    """Median tokens a second. Rivals take turns, so that a slow spell of the machine hits them all."""
    measured: dict[str, list[float]] = {name: [] for name in rivals}
    for _ in range(repeats):
        for name, work in rivals.items():
            started = time.perf_counter()
            tokens = work()
            measured[name].append(tokens / (time.perf_counter() - started))
    return {name: statistics.median(values) for name, values in measured.items()}


def report(rivals: dict[str, Work], repeats: int, notes: dict[str, str] | None = None) -> None:
    """A table of rates, and of their ratios to the first."""
    found = rates(rivals, repeats)
    base = next(iter(found.values()))
    for name, rate in found.items():
        print(f"| {name} | {rate:.1f} tokens/s | {rate / base:.2f}x | {(notes or {}).get(name, '')}", flush=True)


def stock(name: str, dtype: torch.dtype = torch.float32) -> Any:
    """The network as transformers loads it, quantized as we would quantize it."""
    parsed = parse_name(name)
    path = parsed.name
    options = quantization_options(parsed, transformers.AutoConfig.from_pretrained(path), dtype)
    kind = transformers.AutoModelForSeq2SeqLM if "t5" in path else transformers.AutoModelForCausalLM
    device = "cuda" if torch.cuda.is_available() else "cpu"
    return kind.from_pretrained(path, dtype=dtype, device_map=device, **options)


def theirs(network: Any, prompt_ids: list[int], tokens: int, rows: int = 1, **options: Any) -> int:
    """transformers' `generate`, sampling as we do by default."""
    ids = torch.tensor([prompt_ids] * rows, device=network.device)
    sampling = {"do_sample": True, "temperature": 0.7, "top_k": 0, "top_p": 1.0} | options
    output = network.generate(ids, attention_mask=torch.ones_like(ids), max_new_tokens=tokens, **sampling)
    return rows * (output.shape[1] - (1 if network.config.is_encoder_decoder else len(prompt_ids)))


def ours(model: Model, prompts: Sequence[str], tokens: int, **options: Any) -> list[cftokens.Trace]:
    """One batch, with the seeds 0, 1, 2 and so on, as `generate` or `run` would make it."""
    setup = session.setup(OptionSet.parse({"max_new_tokens": tokens, **options}, Settings))
    arm = session.arm(model, setup, RIVALS if len(prompts) == 1 else 1)
    requests = [arm.request(Prompt.of(prompt), arm.settings.seed + row) for row, prompt in enumerate(prompts)]
    return [trace for _, trace in generate(requests, len(requests))]


def length(traces: Sequence[cftokens.Trace]) -> int:
    return sum(len(trace.token_ids) for trace in traces)
