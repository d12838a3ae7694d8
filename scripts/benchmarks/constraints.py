"""What a JSON schema costs in speed."""

from functools import partial

import cftokens
from benchmarks.timing import length, ours, report

PROMPT = "List ten sailors in JSON, each with a name, an age and a sentence about their life."
SAILOR = {
    "type": "object",
    "properties": {"name": {"type": "string"}, "age": {"type": "integer"}, "life": {"type": "string"}},
    "required": ["name", "age", "life"],
    "additionalProperties": False,
}
#: It is long enough that every row runs to the token limit, as the free rows do.
SCHEMA = {"type": "array", "items": SAILOR, "minItems": 10}
TOKENS = 64


def schema(repeats: int) -> None:
    model = cftokens.load("smol-135m")

    def generate(rows: int, **options: object) -> int:
        return length(ours(model, [PROMPT] * rows, TOKENS, **options))

    generate(1, schema=SCHEMA)  # the first constraint on a model indexes its vocabulary
    generate(1)
    for rows in (1, 32):
        rivals = {
            f"batch {rows}, free": partial(generate, rows),
            f"batch {rows}, under a JSON schema": partial(generate, rows, schema=SCHEMA),
        }
        report(dict(rivals), repeats)
