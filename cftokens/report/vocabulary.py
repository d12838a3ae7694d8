"""The outlines of a joint vocabulary, and of noise that was exported over one."""

from pathlib import Path
from typing import Any

from cftokens.report import phrases
from cftokens.report.outline import (
    Lead,
    Outline,
    Part,
    Table,
)


def outline(info: dict[str, Any]) -> Outline:
    lengths, common = info["vocab_length"], info["common_tokens"]
    rows = [[a, *(f"{common[a].get(b, lengths[a]):,}" for b in lengths)] for a in lengths]
    matched_by = "bytes" if info["match"] == "bytes" else "spelling"
    parts: list[Part] = [
        Lead(f"The joint vocabulary has {info['joint_length']:,} tokens, from {phrases.count(len(lengths), 'model')}."),
        f"It holds each token of any of them once. Two tokens count as one if they have the same {matched_by}.",
        Table(("Tokens in common", *lengths), rows),
    ]
    return Outline("Joint vocabulary", parts)


def noise_outline(path: Path, steps: int, tokens: int) -> Outline:
    rows, columns = phrases.count(steps, "step"), phrases.count(tokens, "token")
    lead = Lead(f"Wrote the trace's noise, the random numbers that picked its tokens, to {path}.")
    return Outline(
        "Noise", [lead, f"The tensor “noise” has a row for each of {rows}, and a column for each of {columns}."]
    )
