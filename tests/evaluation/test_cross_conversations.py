"""Cross-scoring of conversations, against toy models whose every conversation is enumerated."""

import functools
import itertools
import math

import numpy as np
import pytest
import torch
import toys

import cftokens
from cftokens.evaluation import estimators
from cftokens.evaluation import study as study_module

#: The model sees the last thing that it said, so each turn's distribution depends on the turn before.
TEMPLATE = "{% for m in messages %}{{ m.content }}{% endfor %}{{ 'c' + messages[-2].content if messages[1:] else '' }}"
TOKENS = ["</s>", "a", "b", "c"]
TURNS = 3
JOB = {"temperature": 1, "max_new_tokens": 2, "batch_size": 256, "scorer": "length", "output": "e"}

pytestmark = pytest.mark.filterwarnings("ignore")


def talker(logits):
    network, tokenizer = toys.chain(tokens=TOKENS, logits=logits)
    tokenizer.chat_template = TEMPLATE
    return network, tokenizer


def conversations(pair, **options):
    """Each conversation, as the token ids and the text of its turns, with its probability."""
    after = functools.cache(lambda prompt: toys.exact_distribution(pair, prompt, 2, temperature=1, **options))
    chances = {(): 1.0}
    for _ in range(TURNS):
        chances = {
            (*said, turn): chance * more
            for said, chance in chances.items()
            for turn, more in after("c" + said[-1][1] if said else "a").items()
        }
    return chances


@pytest.mark.parametrize(("coupling", "second"), [("step", {"top_k": 3}), ("clock", {})])
def test_the_weights_are_exact_and_the_estimate_is_unbiased(coupling, second, monkeypatch):
    seen = []
    summarise = study_module.summarise
    monkeypatch.setattr(study_module, "summarise", lambda found, *rest: seen.append(found) or summarise(found, *rest))
    random = torch.Generator().manual_seed(3)
    logits = torch.randn(4, 4, generator=random)
    stops_later = logits + 0.4 * torch.randn(4, 4, generator=random) - torch.tensor([1.0, 0, 0, 0])
    a, b = talker(logits), talker(stops_later)
    arms = {"a": {"model": a}, "b": {"model": b, **second}}
    job = JOB | {"samples": 250, "coupling": coupling}
    (pair,) = cftokens.evaluate([{"turns": ["a"] * TURNS}], arms=arms, **job).pairs

    p, q = conversations(a), conversations(b, **second)
    weights = seen[0].likelihoods[1].weights
    for side, name in enumerate(arms):
        for row in itertools.islice(cftokens.read_run(f"e/runs/{name}.jsonl"), 60):
            said = tuple((tuple(turn.token_ids), turn.text) for turn in (*row.earlier, row))
            x, y = p.get(said, 0), q.get(said, 0)
            assert weights[side, 0, row.sample] == pytest.approx((y - x) / (y + x), abs=1e-5)

    def mean_score(chances):
        return sum(chance * len(said[-1][1]) for said, chance in chances.items())

    def standard_errors_off(weights):
        estimates = estimators.cross_differences(*seen[0].scores, weights)
        return abs(estimates.mean() - (mean_score(q) - mean_score(p))) / math.sqrt(estimates.var() / estimates.size)

    assert standard_errors_off(weights) < 3.5 < standard_errors_off(-weights)
    if not second:
        kl = sum(chance * math.log(chance / q[said]) for said, chance in p.items())
        tokens = sum(chance * len(ids) for said, chance in p.items() for ids, _ in said)
        assert pair.kl_ci[0] < kl / tokens < pair.kl_ci[1] < 2 * pair.kl_ci[0]
    assert np.isfinite(pair.kl)


def test_arms_that_would_make_other_conversations_of_the_same_tokens_are_not_cross_scored():
    pair = talker(torch.zeros(4, 4))
    result = cftokens.evaluate([{"turns": ["a", "a"]}], [pair], to_prefill="b", samples=2, **JOB)
    assert result.pairs[0].cross is None and "prefill" in result.pairs[0].cross_reason
