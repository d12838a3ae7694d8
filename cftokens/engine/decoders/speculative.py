"""Speculative decoding: a draft guesses several tokens, and one pass of the target checks them all.

Unless a row asks for rejection, the target chooses as it would have without a draft, so the text is plain
decoding's (Daliri et al.).
"""

import time
from collections.abc import Iterator
from itertools import accumulate

import torch

from cftokens.backends.protocol import Batch, Text
from cftokens.engine.drafts import rejection
from cftokens.engine.row import Guess, Row, places_by, sample
from cftokens.records.trace import Step


def decode(batch: Batch, rows: list[Row]) -> Iterator[list[Row]]:
    while True:
        drafts = places_by(rows, lambda row: row.draft)
        proposals = {draft: draft.propose([rows[at] for at in places]) for draft, places in drafts.items()}
        guesses = {row: proposals[row.draft][row] for row in rows}
        started = time.perf_counter()
        accepted = _check(batch, guesses)
        for row in rows:
            row.count(drafted=len(guesses[row]), accepted=accepted[row], rounds=1)
        for draft, own in proposals.items():
            draft.learn(own, accepted, time.perf_counter() - started)
        yield [row for row in rows if row.finish_reason]


def _check(batch: Batch, guesses: dict[Row, list[Guess]]) -> dict[Row, int]:
    """Give each row its tokens up to the first that was not guessed, and count the guesses that stood."""
    texts = {
        row: Text(row.prompt_ids, row.tokens + [guess.token for guess in own], len(own) + 1)
        for row, own in guesses.items()
    }
    logits = batch.logits(texts)
    starts = dict(zip(texts, accumulate((text.last for text in texts.values()), initial=0), strict=False))
    accepted, going, depth = dict.fromkeys(guesses, 0), list(guesses), 0
    while going:
        here = logits.index_select(0, going[0].model.columns.tensor([starts[row] + depth for row in going]))
        offered = [guesses[row][depth] if depth < len(guesses[row]) else None for row in going]
        for row, step, guess in zip(going, _choose(here, going, offered), offered, strict=True):
            row.push(step)
            accepted[row] += guess is not None and guess.token == step.token_id
        depth += 1
        going = [row for row in going if accepted[row] == depth and not row.finish_reason]
    return accepted


def _choose(logits: torch.Tensor, rows: list[Row], guesses: list[Guess | None]) -> list[Step]:
    coupled = [at for at, row in enumerate(rows) if not rejection.applies(row.sampler.settings)]
    own = logits if len(coupled) == len(rows) else logits[coupled]
    steps = dict(zip(coupled, sample(own, [rows[at] for at in coupled]), strict=True))
    return [steps.get(at) or rejection.choose(logits[at], row, guesses[at]) for at, row in enumerate(rows)]
