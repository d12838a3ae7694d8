"""How many tokens differ between batch 32 and the other ways to get them?

    python scripts/replay_table.py [--variants default 4bit 8bit] [--rows 320] [--single-rows 320] [--as-gpu]

It prints the replay table of docs/performance.md. Runs are kept, so it can be stopped and started again.
"""

import argparse
import json
from pathlib import Path

import torch

import cftokens
from cftokens.backends.protocol import common_length
from cftokens.backends.transformers import attention
from cftokens.backends.transformers.cpu import linear, tuning
from cftokens.engine import rounding

PROMPTS = [json.loads(line) for line in (Path(__file__).parent / "data/coupling-prompts.jsonl").open(encoding="utf-8")]
TOKENS = 64


def run(path: Path, model: str, rows: int, **options: object) -> dict[tuple, list[int]]:
    samples = max(rows // len(PROMPTS), 1)
    cftokens.run(PROMPTS[:rows], model, output=path, samples=samples, max_new_tokens=TOKENS, progress=True, **options)
    return {(trace.id, trace.sample): trace.token_ids for trace in cftokens.read_run(path)}


def differences(reference: dict[tuple, list[int]], other: dict[tuple, list[int]]) -> str:
    """A text is compared up to its first differing token: what follows has another context."""
    pairs = [(reference[row], other[row]) for row in reference.keys() & other.keys()]
    differing = sum(a != b for a, b in pairs)
    return f"{differing} of {sum(common_length(a, b) for a, b in pairs) + differing:,}"


def emulate_gpu() -> None:
    """Each product's input is rounded to two bf16 terms, attention is stock, and no kernel keeps its bits.

    A GPU's own order of summation is not modelled. 4-bit layers are rounded too, which on a GPU they are not.
    """
    product = linear.Linear.__call__

    def two_terms(layer: linear.Linear, x: torch.Tensor) -> torch.Tensor:
        high = x.bfloat16().float()
        return product(layer, high + (x - high).bfloat16())

    linear.Linear.__call__ = two_terms
    tuning.FAMILIES = ()
    attention.install = lambda config: False
    rounding._ROUNDING["float32"] = rounding._SPLIT


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--model", default="smol-135m")
    parser.add_argument("--variants", nargs="+", default=["default", "4bit", "8bit"])
    parser.add_argument("--coupling", default="step")
    parser.add_argument("--rows", type=int, default=320)
    parser.add_argument("--single-rows", type=int, default=320, help="rows at batch 1, which is slow")
    parser.add_argument("--out", type=Path, default=Path("build/replay-table"))
    parser.add_argument("--as-gpu", action="store_true", help="round as a GPU's split arithmetic does, on a CPU")
    options = parser.parse_args()
    if options.as_gpu:
        emulate_gpu()
    print("| Variant | Batch 1 | Speculative | Teacher forcing | Of those, near-ties |\n|---|---|---|---|---|")
    for variant in options.variants:
        model = f"{options.model}:{variant}".removesuffix(":default")
        folder = options.out / f"{variant}-{options.coupling}{'-as-gpu' * options.as_gpu}"
        shared = {"coupling": options.coupling}
        reference = run(folder / "32.jsonl", model, options.rows, batch_size=32, **shared)
        drafted = run(
            folder / "lookup.jsonl", model, options.rows, batch_size=32, draft="lookup", lookahead=1, **shared
        )
        forced = cftokens.replay(folder / "32.jsonl")
        single = run(folder / "1.jsonl", model, options.single_rows, batch_size=1, **shared)
        cells = (differences(reference, single), differences(reference, drafted))
        wrong = round((1 - forced.agreement) * forced.tokens)
        print(f"| {variant} | {' | '.join(cells)} | {wrong} of {forced.tokens:,} | {forced.near_ties} |", flush=True)


if __name__ == "__main__":
    main()
