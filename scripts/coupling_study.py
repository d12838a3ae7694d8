"""How much of its noise does each coupling keep shared once two texts have parted?

    python scripts/coupling_study.py [--samples 8] [--out DIR]

It prints the table of docs/causal-model.md. Runs are kept in DIR, so it can be stopped and started again.
The prompts and their keywords are model-written.
"""

import argparse
import json
import re
from collections.abc import Callable
from pathlib import Path

import numpy as np
from rapidfuzz.distance import Levenshtein, Prefix

import cftokens
from cftokens.evaluation.statistics import variance_ratio

PROMPTS = [json.loads(line) for line in (Path(__file__).parent / "data/coupling-prompts.jsonl").open(encoding="utf-8")]
BASE = ("smol-135m", "prompt")
#: Each change as two sides: a model, and the column that holds its prompt.
CHANGES = {
    "one word of the prompt": (BASE, ("smol-135m", "edited")),
    "NF4 weights": (BASE, ("smol-135m:4bit", "prompt")),
    "SmolLM2-360M": (BASE, ("smol", "prompt")),
    "GPT-2 (another tokenizer)": (("smol-135m", "raw"), ("gpt2", "raw")),
}
COUPLINGS = ("step", "clock")
TOKENS = 64
Texts = list[list[str]]  # [prompt][sample]


def traces(out: Path, model: str, column: str, coupling: str, samples: int) -> list[cftokens.Trace]:
    path = out / f"{model.replace(':', '-')}-{column}-{coupling}.jsonl"
    options = {"raw": column == "raw", "prompt_column": column, "samples": samples, "batch_size": 64}
    cftokens.run(PROMPTS, model, output=path, coupling=coupling, max_new_tokens=TOKENS, progress=True, **options)
    return [trace for trace in cftokens.read_run(path) if trace.sample < samples]


def texts(run: list[cftokens.Trace]) -> Texts:
    return [[trace.text for trace in run if trace.id == prompt["id"]] for prompt in PROMPTS]


def words(text: str) -> set[str]:
    return set(re.findall(r"\w+", text.lower()))


def unshared_words(a: str, b: str) -> int:
    return len(words(a) ^ words(b))


def ratio(distance: Callable[[str, str], float], a: Texts, b: Texts) -> str:
    """Mean distance under shared noise over that between different samples, with a bootstrap over prompts."""
    tables = np.array([[[distance(x, y) for y in bs] for x in xs] for xs, bs in zip(a, b, strict=True)])
    same = np.eye(tables.shape[1], dtype=bool)
    shared, independent = tables[:, same].mean(1), tables[:, ~same].mean(1)
    draws = np.random.default_rng(0).integers(len(shared), size=(4000, len(shared)))
    spread = (shared[draws].mean(1) / independent[draws].mean(1)).std()
    return f"{shared.mean() / independent.mean():.3f} ± {1.96 * spread:.3f}"


def keyword_scores(run: Texts) -> np.ndarray:
    """The task score: the share of a prompt's keywords that the answer mentions."""
    pairs = zip(PROMPTS, run, strict=True)
    return np.array([[np.mean([k in text.lower() for k in p["keywords"]]) for text in row] for p, row in pairs])


def change_row(a: Texts, b: Texts) -> list[str]:
    score, (low, high) = variance_ratio(keyword_scores(a), keyword_scores(b))
    prefix = np.mean(
        [Prefix.similarity(x, y) for xs, ys in zip(a, b, strict=True) for x, y in zip(xs, ys, strict=True)]
    )
    distances = [ratio(distance, a, b) for distance in (unshared_words, Levenshtein.normalized_distance)]
    return [*distances, f"{prefix:.0f}", f"{score:.2f} ({low:.2f} to {high:.2f})"]


def show(*cells: str) -> None:
    print("| " + " | ".join(cells) + " |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--samples", type=int, default=8)
    parser.add_argument("--out", type=Path, default=Path("build/coupling-study"))
    options = parser.parse_args()
    sides = dict.fromkeys(side for pair in CHANGES.values() for side in pair)
    runs = {(w, c): traces(options.out, *w, c, options.samples) for w in sides for c in COUPLINGS}

    show("Change", "Coupling", "Word variance ratio", "Edit distance ratio", "Common prefix", "Score variance ratio")
    show(*["---"] * 6)
    for change, (a, b) in CHANGES.items():
        for coupling in COUPLINGS:
            show(change, coupling, *change_row(texts(runs[a, coupling]), texts(runs[b, coupling])))


if __name__ == "__main__":
    main()
