"""How far does a text move when one token is replaced? The experiment of Chatzi et al., arXiv 2409.17027.

    python examples/one_token.py [FOLDER]

It prints the edit distance of what follows the token, with the same noise and with fresh noise. Runs are kept in the
folder, so it can be stopped and started again.
"""

import sys
from pathlib import Path

import numpy as np
from rapidfuzz.distance import Levenshtein

import cftokens

THINGS = ["a captain", "a lighthouse", "a robot", "a fox", "a baker", "a storm", "a library", "a king"]
PROMPTS = [f"Tell me a {kind} about {thing}." for thing in THINGS for kind in ("story", "fairy tale", "legend")]
FOLDER = Path(sys.argv[1] if sys.argv[1:] else "one-token")


def distances(factuals: Path, name: str, **change: int) -> np.ndarray:
    """For each prompt, the mean over its samples. Tokens are compared from the edit on."""
    output = factuals.with_name(f"{factuals.stem}-{name}.jsonl")
    cftokens.counterfactual(factuals, output=output, replace_token="random", progress=True, **change)
    pairs = zip(cftokens.read_run(factuals), cftokens.read_run(output), strict=True)
    found = [Levenshtein.normalized_distance(a.token_ids[b.forced :], b.token_ids[b.forced :]) for a, b in pairs]
    return np.reshape(found, (len(PROMPTS), -1)).mean(1)


def mean(values: np.ndarray) -> str:
    return f"{values.mean():.3f} ± {2.07 * values.std(ddof=1) / len(values) ** 0.5:.3f}"  # 95%, with 24 prompts


print("| Coupling | Temperature | Same noise | Fresh noise | Difference |\n|---|---|---|---|---|")
for coupling in ("step", "clock"):
    for temperature in (0.3, 0.6, 1.0):
        run, settings = FOLDER / f"{coupling}-{temperature}.jsonl", {"coupling": coupling, "temperature": temperature}
        cftokens.run(PROMPTS, "smol-135m", output=run, samples=6, max_new_tokens=64, progress=True, **settings)
        same, fresh = distances(run, "same"), distances(run, "fresh", seed=1)
        print(f"| `{coupling}` | {temperature} | {mean(same)} | {mean(fresh)} | {mean(fresh - same)} |", flush=True)
