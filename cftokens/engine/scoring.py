"""How likely a model finds given texts, whatever its backend."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from itertools import count

import torch

from cftokens.backends.protocol import Model, Tokens
from cftokens.engine.teacher_forcing import audit, audit_request, pick_of, teacher_force
from cftokens.options.settings import Settings
from cftokens.sampling.couplings.step import StepCoupling
from cftokens.sampling.filters import distribution
from cftokens.sampling.race import Sampler, parts_of
from cftokens.text.prompt import Prompt


@dataclass(frozen=True)
class GivenText:
    prompt: Prompt
    prompt_ids: Tokens
    tokens: Tokens
    #: The seeds under whose `step` noise the model's own picks are wanted.
    seeds: Sequence[int] = ()


@dataclass
class Scored:
    #: Of each token, in the distribution that the model samples from. Stop tokens count as one.
    logprobs: list[float] = field(default_factory=list)
    #: By seed: the token that the model would have picked at each step.
    picks: dict[int, list[int]] = field(default_factory=dict)


@torch.inference_mode()
def score(model: Model, settings: Settings, texts: Sequence[GivenText]) -> Iterator[tuple[int, Scored]]:
    """Each text's number and scores, as it is finished. A text of no tokens is left out."""
    if model.own_loop_rows:
        yield from _through_the_race(model, settings, texts)
    else:
        yield from _from_logits(model, settings, texts)


def _from_logits(model: Model, settings: Settings, texts: Sequence[GivenText]) -> Iterator[tuple[int, Scored]]:
    found = [Scored(picks={seed: [] for seed in text.seeds}) for text in texts]
    forced = [(text.prompt_ids, text.tokens) for text in texts]
    prompts = [text.prompt for text in texts]
    for number, block in teacher_force(model, forced, settings=settings, prompts=prompts):
        tokens, scored = texts[number].tokens, found[number]
        for part in parts_of(block):
            _take_logits(model, settings, block[part], tokens, scored)
        if len(scored.logprobs) == len(tokens):
            yield number, scored


def _take_logits(model: Model, settings: Settings, logits: torch.Tensor, tokens: Tokens, scored: Scored) -> None:
    """`logits` are those of the text's next steps."""
    p = distribution(logits, settings)
    indices = range(len(scored.logprobs), len(scored.logprobs) + len(p))
    for seed, picks in scored.picks.items():
        steps = Sampler(model.columns, settings, rivals=1).race(
            p, [StepCoupling(seed, model.columns.keys)] * len(p), indices
        )
        picks += [step.token_id for step in steps]
    if not settings.temperature:
        p = torch.zeros_like(p).scatter_(1, p.argmax(1, keepdim=True), 1)
    scored.logprobs += _chances(model, p, [tokens[index] for index in indices]).log().tolist()


def _chances(model: Model, p: torch.Tensor, written: list[int]) -> torch.Tensor:
    columns = model.columns
    chances = p.gather(1, columns.tensor(written)[:, None])[:, 0]
    if written[-1] in model.table.stop_ids:
        chances[-1] = columns.merged(p[-1:])[0, columns.leader(written[-1])]
    return chances


def _through_the_race(model: Model, settings: Settings, texts: Sequence[GivenText]) -> Iterator[tuple[int, Scored]]:
    """A backend that owns its loop shows no logits. So the tokens are forced through its race, once for each seed."""
    requests = [
        audit_request(model, text.prompt, text.prompt_ids, settings, seed, list(zip(text.tokens, count())))
        for text in texts
        for seed in text.seeds or [0]
    ]
    audited = iter(audit(model, requests))
    for number, text in enumerate(texts):
        by_seed = [next(audited) for _ in text.seeds or [0]]
        picks = {seed: list(map(pick_of, steps)) for seed, steps in zip(text.seeds, by_seed, strict=False)}
        if settings.temperature:
            logprobs = [-math.inf if step.logprob is None else step.logprob for step in by_seed[0]]
        else:
            logprobs = [0 if pick_of(step) == step.token_id else -math.inf for step in by_seed[0]]
        if text.tokens:
            yield number, Scored(logprobs, picks)
