"""Plain decoding: one pass, one race, one token."""

from collections.abc import Iterator

from cftokens.backends.protocol import Batch
from cftokens.engine.row import Row, sample


def decode(batch: Batch, rows: list[Row]) -> Iterator[list[Row]]:
    while True:
        logits = batch.logits({row: row.text for row in rows})
        for row, step in zip(rows, sample(logits, rows), strict=True):
            row.push(step)
        yield [row for row in rows if row.finish_reason]
