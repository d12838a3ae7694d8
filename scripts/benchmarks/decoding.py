"""Plain decoding of SmolLM2-135M against transformers' `generate`."""

import functools
import time
from unittest import mock

import torch
import transformers

import cftokens
from benchmarks.shapes import random_llama
from benchmarks.timing import STORY, length, ours, rates, report, stock, theirs
from cftokens.backends.transformers import attention, quantization
from cftokens.backends.transformers.network import Network
from cftokens.engine.teacher_forcing import scan
from cftokens.options.settings import Settings
from cftokens.sampling.couplings.step import StepCoupling
from cftokens.sampling.race import Sampler
from cftokens.text.prompt import Prompt

MODEL = "smol-135m"
TOKENS = 64


def single(repeats: int) -> None:
    model, fp32, bf16 = cftokens.load(MODEL), stock(MODEL), stock(MODEL, torch.bfloat16)
    ids = model.encode(Prompt.of(STORY))
    rivals = {
        "generate, fp32": lambda: theirs(fp32, ids, TOKENS),
        "generate, bf16": lambda: theirs(bf16, ids, TOKENS),
        "cftokens": lambda: length(ours(model, [STORY], TOKENS)),
        "cftokens, clock": lambda: length(ours(model, [STORY], TOKENS, coupling="clock")),
    }
    report(rivals, repeats)

    (trace,) = ours(model, [STORY], 256)
    replaying = rates({"replay": lambda: cftokens.replay(trace, model).tokens}, repeats)["replay"]
    print(f"replay of {length([trace])} tokens: {replaying * trace.stats['seconds'] / length([trace]):.1f}x generating")


def batch(repeats: int) -> None:
    model, fp32 = cftokens.load(MODEL), stock(MODEL)
    prompts = [f"{number}. {STORY}" for number in range(10, 42)]
    ids = model.encode(Prompt.of(prompts[0]))
    rivals = {
        "generate, batch 32": lambda: theirs(fp32, ids, TOKENS, rows=32),
        "generate, one at a time": lambda: theirs(fp32, ids, TOKENS),
        "cftokens, batch 32": lambda: length(ours(model, prompts, TOKENS)),
        "cftokens, batch 32, clock": lambda: length(ours(model, prompts, TOKENS, coupling="clock")),
    }
    report(rivals, repeats)

    passage = f"{STORY} " * 25
    long_ids = model.encode(Prompt.of(passage))
    print(f"10 samples of 5 tokens on a prompt of {len(long_ids)} tokens")
    rivals = {
        "ten calls of generate": lambda: sum(theirs(fp32, long_ids, 5) for _ in range(10)),
        "ten calls of cftokens": lambda: sum(length(ours(model, [passage], 5, seed=seed)) for seed in range(10)),
        "cftokens, one batch": lambda: length(ours(model, [passage] * 10, 5)),
    }
    report(rivals, repeats)


def quantized(repeats: int) -> None:
    for variant in ("4bit", "8bit"):
        _against_bitsandbytes(f"{MODEL}:{variant}", repeats)


def _against_bitsandbytes(name: str, repeats: int) -> None:
    model, network = cftokens.load(name), stock(name)
    ids = model.encode(Prompt.of(STORY))
    rivals = {
        f"generate, {name}": lambda: theirs(network, ids, TOKENS),
        "cftokens": lambda: length(ours(model, [STORY], TOKENS)),
    }
    report(rivals, repeats)
    network = stock(name)  # the first may have repacked its weights for a bf16 kernel
    quantization.widen_4bit(network)
    attention.install(network.config)  # 8-bit magnifies attention's rounding, so there both sides do it in float64
    wrapped, cache, expected = Network(network), transformers.DynamicCache(), []
    with torch.inference_mode():
        logits = torch.stack(list(scan(model, ids[:1], ids[1:])))
        for count, token in enumerate(ids[:-1], 1):  # in passes of one token, both find the same outliers
            with attention.describing(model.batch_invariant, [count]):
                step, _ = wrapped.forward(cache, input_ids=wrapped.tensor([[token]]))
            expected.append(step[0, 0])
    print(f"largest difference in a logit: {(logits - torch.stack(expected)).abs().max():.1e}")


def overhead(repeats: int) -> None:
    """Everything but the model's passes, as a share of the whole."""
    model = cftokens.load(MODEL)
    kind, inside = type(model.batch()), []
    logits = kind.logits

    def timed(*arguments: object) -> torch.Tensor:
        started = time.perf_counter()
        result = logits(*arguments)
        inside.append(time.perf_counter() - started)
        return result

    for rows in (1, 32):
        shares = []
        for _ in range(repeats):
            inside.clear()
            with mock.patch.object(kind, "logits", timed):
                seconds = max(trace.stats["seconds"] for trace in ours(model, [STORY] * rows, TOKENS))
            shares.append(((seconds - sum(inside)) / seconds, (seconds - sum(inside)) / len(inside)))
        share, each = sorted(shares)[len(shares) // 2]
        print(f"| batch {rows} | {share:.1%} of the time | {1000 * each:.2f} ms a step |")
    _large_vocabulary(repeats)


@torch.inference_mode()
def _large_vocabulary(repeats: int) -> None:
    model = cftokens.load(random_llama("tiny"))
    for rows in (1, 32):
        logits = 3 * torch.randn(rows, model.columns.width, device=model.columns.device)
        couplings = [StepCoupling(seed, model.columns.keys) for seed in range(rows)]
        for name, settings in (("no filter", Settings()), ("top-k 50", Settings(top_k=50))):
            sampler = Sampler(model.columns, settings)
            work = functools.partial(_races, sampler, logits, couplings)
            print(
                f"| 128,256 tokens, batch {rows}, {name} | {1000 / rates({name: work}, repeats)[name]:.2f} ms a step |"
            )


def _races(sampler: Sampler, logits: torch.Tensor, couplings: list[StepCoupling]) -> int:
    return len([sampler.sample(logits, couplings, [index] * len(logits)) for index in range(20)])
