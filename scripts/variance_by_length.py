"""How does cross-scoring's saving fade as texts grow? It prints the table of docs/scoring.md.

    python scripts/variance_by_length.py FOLDER

SmolLM2-135M and its 8-bit variant write long texts, which are cut at 64, 256 and 512 tokens.
"""

import argparse
import statistics
from functools import partial
from pathlib import Path
from typing import Any

import cftokens

SUBJECTS = (
    "the history of Rome",
    "how a computer works",
    "life in the deep sea",
    "the causes of inflation",
    "training for a marathon",
    "the planets of the solar system",
    "growing vegetables at home",
    "how vaccines are developed",
)
#: For each length, the samples of a prompt.
SAMPLES = {64: 6, 256: 6, 512: 3}
MODELS = ["smol-135m", "smol-135m:8bit"]
PROMPTS = [f"Write a very long and detailed essay, in ten sections, about {subject}." for subject in SUBJECTS]
#: Each word makes one scorer. The mean of their ratios is less noisy than one ratio.
WORDS = ("and", "of", "the", "to", "in", "a")


def ends_with(word: str, text: str, record: dict[str, Any]) -> bool:
    """Like a final answer, this score is 0 or 1, and is read from the end of the text."""
    return word in text.split()[-15:]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("folder", type=Path)
    folder = parser.parse_args().folder
    print("| Most tokens | Mean tokens | KL of a text | Paired | Cross-scored |\n|---|---|---|---|---|")
    for length, samples in SAMPLES.items():
        output = folder / str(length)
        job: dict[str, Any] = {"samples": samples, "max_new_tokens": length, "output": output, "progress": True}
        pairs = [cftokens.evaluate(PROMPTS, MODELS, scorer=partial(ends_with, word), **job).pairs[0] for word in WORDS]
        paired = statistics.fmean(pair.variance_ratio for pair in pairs)
        crossed = statistics.fmean(pair.cross.variance_ratio for pair in pairs)
        tokens = statistics.fmean(len(row.token_ids) for row in cftokens.read_run(output / "runs/smol-135m.jsonl"))
        print(f"| {length} | {tokens:.0f} | {pairs[0].kl * tokens:.2g} | {paired:.2f} | {crossed:.2f} |", flush=True)


if __name__ == "__main__":
    main()
