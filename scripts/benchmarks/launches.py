"""Kernel launches in a decoding step, counted on the tests' pretend GPU. On a real one they bound a step's speed."""

import sys
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

import cftokens
from benchmarks.shapes import random_llama
from benchmarks.timing import ours, theirs
from cftokens.backends.transformers.attention import without_cudnn

sys.path.append(str(Path(__file__).parents[2] / "tests"))

_PROMPT = "1 2 3 4"
#: The most launches that a step may have, as a share of `generate`'s. It may wait for the device once.
_TARGETS = {"": 0.8, ":8bit": 1.5}
_STEPS = 4


def count(repeats: int) -> None:
    """Counts do not vary, so there are no repeats."""
    import pretend_cuda

    if torch.cuda.is_available():
        print("The pretend device needs a machine without a GPU. Here, run the section `shapes`.")
        return
    network, tokenizer = random_llama("16 narrow layers", vocabulary=1024)
    with tempfile.TemporaryDirectory() as folder:
        network.bfloat16().save_pretrained(folder)
        tokenizer.save_pretrained(folder)
        with pretend_cuda.device() as counts:
            pretend_cuda.move(network)
            print("| Batch | Work | Launches a step | Against `generate` | Target | Waits a step |")
            for rows in (1, 32):
                _compare(counts, network, folder, rows)


def _compare(counts: Any, network: Any, folder: str, rows: int) -> None:
    with without_cudnn(network.device):
        base, waits = _a_step(counts, lambda tokens: theirs(network, [1, 2, 3, 4], tokens, rows))
    print(f"| {rows} | `generate` in bf16 | {base:.0f} | | | {waits:.0f} |")
    # Rows of unequal lengths need a mask, which `generate`'s are spared.
    prompts = [_PROMPT + " 5" * (row % 3) for row in range(rows)]
    for variant, target in _TARGETS.items():
        model = cftokens.load(folder + variant)
        launches, waits = _a_step(counts, lambda tokens, model=model: ours(model, prompts, tokens))
        ratio = launches / base
        verdict = "met" if ratio <= target and waits <= 1 else "missed"
        cells = rows, f"cftokens{variant}", f"{launches:.0f}", f"{ratio:.2f}", f"{target}, {verdict}", f"{waits:.0f}"
        print("|", " | ".join(map(str, cells)), "|", flush=True)


def _a_step(counts: Any, write: Callable[[int], object]) -> tuple[float, float]:
    """Launches and waits. A shorter text is taken from a longer one, so that reading the prompt does not count."""
    totals = []
    for tokens in (2, 2 + _STEPS):
        counts.reset()
        write(tokens)
        totals.append((counts.launches.total(), counts.waits.total()))
    short, long = totals
    return (long[0] - short[0]) / _STEPS, (long[1] - short[1]) / _STEPS
