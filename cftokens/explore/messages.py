"""An error as the page shows it, which has fields for some options and none for others."""

from cftokens.base.errors import Error
from cftokens.base.spelling import spelled
from cftokens.text import constraints

_FIELDS = {
    "temperature": "Temperature",
    "max_new_tokens": "Max tokens",
    "seed": "Seed",
    "coupling": "Coupling",
    "prefill": "Prefill",
    "system": "System",
    "observed": "Observed text",
    "answer": "Right answer",
    "answer_column": "Right answer",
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


def in_the_pages_words(error: Error) -> str:
    message = error.message
    for ours, theirs in _ADVICE.items():
        message = message.replace(ours, theirs)
    return spelled(message, _as_field)


def _as_field(name: str, value: str) -> str | None:
    if name in constraints.OPTIONS:
        return "the constraint"
    if name.removeprefix("to_") in constraints.OPTIONS:
        return "“Drop the constraint”"
    return f"“{_FIELDS[name]}” {value}".rstrip() if name in _FIELDS else None
