"""Small gates on models that always say the same."""

import cftokens

RIGHT, WRONG = "It is 42.", "It is 13."
CRATES = [{"prompt": f"Crate {number} holds 6 rows of 7 jars. How many jars?", "answer": 42} for number in range(8)]
#: Eight prompts can decide this limit.
JOB = {"scorer": "number", "samples": 1, "max_drop": 0.5, "output": "study"}


def gate(first, second, prompts=CRATES, **options):
    return cftokens.evaluate(prompts, {"a": first, "b": second}, **JOB | options)


def outcome(result):
    (only,) = result.gates
    return only.outcome
