"""What does cross-scoring save? It prints the table of docs/scoring.md for an `eval` folder, with intervals.

    python scripts/variance_table.py worked FOLDER [MODEL ...]   # smol against these, on the worked study
    python scripts/variance_table.py rounded FOLDER              # SmolLM2-135M against its weights in 8-bit blocks

In a new folder it also times generating and cross-scoring.
"""

import argparse
import json
import random
import time
from pathlib import Path
from typing import Any
from unittest import mock

import arithmetic_task
import numpy as np
import torch
import transformers

import cftokens
from cftokens.evaluation import estimators, statistics
from cftokens.evaluation import study as study_module
from cftokens.options.names import ALIASES


def rounded_copy(folder: Path) -> str:
    """Every linear layer's weights, rounded to 8 bits in blocks of 32."""
    if not folder.exists():
        model = transformers.AutoModelForCausalLM.from_pretrained(ALIASES["smol-135m"], dtype=torch.float32)
        for layer in (layer for layer in model.model.layers.modules() if isinstance(layer, torch.nn.Linear)):
            blocks = layer.weight.data.view(-1, 32)
            scales = blocks.abs().amax(1, keepdim=True).clamp(min=1e-12) / 127
            blocks.copy_((blocks / scales).round() * scales)
        model.save_pretrained(folder)
        transformers.AutoTokenizer.from_pretrained(ALIASES["smol-135m"]).save_pretrained(folder)
    return str(folder)


def keywords(text: str, record: dict[str, Any]) -> float:
    return sum(word in text.lower() for word in record["keywords"]) / len(record["keywords"])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("study", choices=("worked", "rounded"))
    parser.add_argument("folder", type=Path)
    parser.add_argument("models", nargs="*", default=["smol:8bit"])
    given = parser.parse_args()
    job: dict[str, Any] = {"output": given.folder, "samples": 8, "progress": True}
    if given.study == "worked":
        chance = random.Random(0)
        prompts = [arithmetic_task.problem(chance) for _ in range(64)]
        job |= {"models": ["smol", *given.models], "scorer": "number", "max_new_tokens": 48}
    else:
        prompts = list(
            map(json.loads, (Path(__file__).parent / "data/coupling-prompts.jsonl").read_bytes().splitlines())
        )
        models = {"smol-135m": "smol-135m", "rounded": rounded_copy(given.folder / "rounded")}
        job |= {"models": models, "scorer": keywords, "max_new_tokens": 64}

    times = [time.perf_counter()]
    with mock.patch.object(study_module, "summarise", wraps=study_module.summarise) as summarise:
        for no_cross in (True, False):
            result = cftokens.evaluate(prompts, no_cross=no_cross, **job)
            times.append(time.perf_counter())
    outcomes = summarise.call_args.args[0]
    scores, found = np.nan_to_num(outcomes.scores), outcomes.likelihoods
    print("| Arm | KL a token | Flip rate | Paired | Cross-scored |\n|---|---|---|---|---|")
    for number, pair in enumerate(result.pairs[: len(scores) - 1], 1):
        blended = estimators.blend(scores[0], scores[number], found[number].weights)
        ratios = (statistics.variance_ratio(scores[0], scores[number], estimates) for estimates in (None, blended))
        cells = [f"{ratio:.2f} ({low:.2f} to {high:.2f})" for ratio, (low, high) in ratios]
        print(f"| {pair.b} | {pair.kl:.2g} | {pair.flip_rate:.1%} | {' | '.join(cells)} |")
    print(f"Generating took {times[1] - times[0]:.0f} s, and cross-scoring {times[2] - times[1]:.0f} s.")


if __name__ == "__main__":
    main()
