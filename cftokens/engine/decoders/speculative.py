"""Speculative decoding: a draft guesses several tokens, and one pass of the target checks them all."""

import time
from collections.abc import Callable, Iterator, Sequence

import torch

from cftokens.backends.transformers.batch import Reader
from cftokens.core.trace import Step
from cftokens.engine.drafts.sources import Draft, Guess
from cftokens.engine.row import Row, unfinished
from cftokens.sampling.race import Sampler

#: The target's step in each row, given its logits and the guess there. None asks for the bonus token.
Rule = Callable[[Sampler, torch.Tensor, Sequence[Row], Sequence[Guess | None]], list[Step]]


def coupled(sampler: Sampler, logits: torch.Tensor, rows: Sequence[Row], _: Sequence[Guess | None]) -> list[Step]:
    """The target chooses as it would have without a draft, so the text is plain decoding's (Daliri et al.)."""
    return sampler.sample(logits, [row.coupling for row in rows], [row.index for row in rows])


def decode(reader: Reader, sampler: Sampler, rows: Sequence[Row], draft: Draft, rule: Rule) -> Iterator[None]:
    while live := unfinished(rows):
        guesses = draft.propose(live)
        started = time.perf_counter()
        texts = {n: row.tokens + [guess.token for guess in guesses[n]] for n, row in live.items()}
        depth = max(map(len, guesses.values()))
        logits = dict(zip(live, reader.logits(texts, depth + 1), strict=True))  # each row's are its last ones

        accepted, going = dict.fromkeys(live, 0), list(live)
        for at in range(depth + 1):
            here = torch.stack([logits[n][at - len(guesses[n]) - 1] for n in going])
            offered = [guesses[n][at] if at < len(guesses[n]) else None for n in going]
            steps = rule(sampler, here, [live[n] for n in going], offered)
            for n, step, guess in zip(going, steps, offered, strict=True):
                live[n].push(step)
                accepted[n] += guess is not None and guess.token == step.token_id
            going = [n for n in going if accepted[n] > at and not live[n].finish_reason]
            if not going:
                break

        for n, row in live.items():
            row.count(drafted=len(guesses[n]), accepted=accepted[n], rounds=1)
        draft.lookahead.learn(guesses, accepted, time.perf_counter() - started)
        yield
