"""Errors name the command's flags, and the page has fields."""

import re

_FIELDS = {
    "temperature": "Temperature",
    "max-new-tokens": "Max tokens",
    "seed": "Seed",
    "coupling": "Coupling",
    "prefill": "Prefill",
    "system": "System",
    "observed": "Observed text",
    "answer": "Right answer",
    "answer-column": "Right answer",
    "scorer": "Scorer",
    "replace": "Your own text",
    "quantize": "Quantization",
}
_ADVICE = {
    ", or loosen --top-k, --top-p or --min-p": "",
    ", --decoder power or --accept rejection": "",
    ", or use --raw": "",
    "with `counterfactual`": "with “Branch with these settings”",
}


def in_the_pages_words(error: Exception) -> str:
    message = str(error)
    for ours, theirs in _ADVICE.items():
        message = message.replace(ours, theirs)
    message = re.sub(r"drop the constraint with --to-[a-z-]+ ''", "branch with “Drop the constraint” first", message)
    message = re.sub(r"fit --(schema|pattern|one-of)", "fit the constraint", message)
    return re.sub(r"--([a-z-]+)", lambda flag: f"“{_FIELDS[flag[1]]}”" if flag[1] in _FIELDS else flag[0], message)
