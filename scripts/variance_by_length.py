"""How does cross-scoring's saving fade as texts grow? It prints the table of docs/scoring.md.

    python scripts/variance_by_length.py FOLDER

SmolLM2-135M and its 8-bit variant write long texts, which are cut at 64, 256 and 512 tokens.
"""

import argparse
import statistics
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
PROMPTS = [f"Write a very long and detailed essay, in ten sections, about {subject}." for subject in SUBJECTS]


def ends_with_and(text: str, record: dict[str, Any]) -> bool:
    """Like a final answer, this score is 0 or 1, and is read from the end of the text."""
    return " and " in text[-80:]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("folder", type=Path)
    folder = parser.parse_args().folder
    print("| Most tokens | Mean tokens | KL a text | Paired | Cross-scored |\n|---|---|---|---|---|")
    for length in (64, 256, 512):
        output = folder / str(length)
        models = ["smol-135m", "smol-135m:8bit"]
        result = cftokens.evaluate(
            PROMPTS, models, scorer=ends_with_and, samples=6, max_new_tokens=length, output=output, progress=True
        )
        (pair,) = result.pairs
        tokens = statistics.fmean(len(row.token_ids) for row in cftokens.read_run(output / "runs/smol-135m.jsonl"))
        ratios = f"{pair.variance_ratio:.2f} | {pair.cross.variance_ratio:.2f}"
        print(f"| {length} | {tokens:.0f} | {pair.kl * tokens:.2g} | {ratios} |", flush=True)


if __name__ == "__main__":
    main()
