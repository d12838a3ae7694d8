"""A joint vocabulary, and noise exported over one, at a terminal."""

from pathlib import Path
from typing import Any

from rich.console import Group, RenderableType
from rich.text import Text

from cftokens.report import phrases
from cftokens.report.terminal import line, table


def vocabulary_view(info: dict[str, Any]) -> RenderableType:
    lengths, common = info["vocab_length"], info["common_tokens"]
    rows = [[a, *(f"{common[a].get(b, lengths[a]):,}" for b in lengths)] for a in lengths]
    matched_by = "bytes" if info["match"] == "bytes" else "spelling"
    return Group(
        line(
            f"The joint vocabulary has {info['joint_length']:,} tokens, from {phrases.count(len(lengths), 'model')}.",
            "bold",
        ),
        line(f"It holds each token of any of them once. Two tokens count as one if they have the same {matched_by}."),
        Text(),
        table(("Tokens in common", *lengths), rows),
    )


def noise_view(path: Path, steps: int, tokens: int) -> RenderableType:
    rows, columns = phrases.count(steps, "step"), phrases.count(tokens, "token")
    return Group(
        line(f"Wrote the trace's noise, the random numbers that picked its tokens, to {path}.", "bold"),
        line(f"The tensor “noise” has a row for each of {rows}, and a column for each of {columns}."),
    )
