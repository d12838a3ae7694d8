"""Plain decoding: one pass, one race, one token."""

from collections.abc import Iterator, Sequence

from cftokens.backends.transformers.batch import Reader
from cftokens.engine.row import Row, unfinished
from cftokens.sampling.race import Sampler


def decode(reader: Reader, sampler: Sampler, rows: Sequence[Row]) -> Iterator[None]:
    while live := unfinished(rows):
        logits = reader.logits({number: row.tokens for number, row in live.items()})[:, 0]
        couplings, indices = [row.coupling for row in live.values()], [row.index for row in live.values()]
        for row, step in zip(live.values(), sampler.sample(logits, couplings, indices), strict=True):
            row.push(step)
        yield
