"""Cross-scoring against toy models whose every text is enumerated."""

import dataclasses
import math

import numpy as np
import pytest
import torch
import toys

import cftokens
from cftokens.backends.transformers import weights
from cftokens.engine import scoring
from cftokens.evaluation import estimators
from cftokens.evaluation import study as study_module
from cftokens.evaluation.intervals import Estimate

PROMPTS = ["a", "b"]
JOB = {"temperature": 1, "max_new_tokens": 4, "batch_size": 256}

pytestmark = pytest.mark.filterwarnings("ignore:Outputs were cut off")


def near(amount=0.3):
    logits = toys.chain()[0].table.weight
    return toys.chain(logits=logits + amount * torch.randn(5, 5, generator=torch.Generator().manual_seed(1)))


def laws(pair, options):
    return [
        toys.exact_distribution(pair, prompt, **{"temperature": 1, "max_new_tokens": 4} | options) for prompt in PROMPTS
    ]


def mean_length(pair, options):
    return np.mean([sum(len(text) * mass for (_, text), mass in law.items()) for law in laws(pair, options)])


@pytest.fixture
def found(monkeypatch):
    """The scores and the likelihoods of the last study."""
    seen, summarise = {}, study_module.summarise

    def spy(outcomes, *rest):
        seen.update(scores=outcomes.scores, likelihoods=outcomes.likelihoods)
        return summarise(outcomes, *rest)

    monkeypatch.setattr(study_module, "summarise", spy)
    return seen


CHANGES = {
    "another model": ({}, {}, "step"),
    "under clock": ({}, {}, "clock"),
    "a stop string": ({"stop": ["ab"]}, {"stop": ["ab"]}, "step"),
    "a filter that rules texts out": ({}, {"top_k": 3}, "step"),
    "filters on both sides": ({"top_k": 4}, {"top_k": 3, "temperature": 0.5}, "clock"),
    "penalties": ({"presence_penalty": 0.3}, {"repetition_penalty": 1.5}, "step"),
    "an earlier cut-off": ({}, {"max_new_tokens": 3}, "step"),
}


@pytest.mark.parametrize("change", CHANGES)
def test_the_weights_are_exact_and_the_estimate_is_unbiased(change, found):
    first, second, coupling = CHANGES[change]
    a, b = toys.chain(), near()
    arms = {"a": {"model": a, **first}, "b": {"model": b, **second}}
    job = JOB | {"samples": 400, "coupling": coupling}
    (pair,) = cftokens.evaluate(PROMPTS, arms=arms, scorer="length", output="e", **job).pairs

    def chance(law, tokens):  # the two stop tokens are one entry
        same = [(*tokens[:-1], end) for end in (0, 1)] if tokens[-1] < 2 else [tuple(tokens)]
        return sum(mass for (ids, _), mass in law.items() if ids in same)

    p, q, w = laws(a, first), laws(b, second), found["likelihoods"][1].weights
    for side, name in enumerate(arms):
        for row in list(cftokens.read_run(f"e/runs/{name}.jsonl"))[::7]:
            x, y = chance(p[row.id], row.token_ids), chance(q[row.id], row.token_ids)
            assert w[side, row.id, row.sample] == pytest.approx((y - x) / (y + x), abs=1e-5)

    def misses_by(estimates):
        truth = mean_length(b, second) - mean_length(a, first)
        return abs(estimates.mean() - truth) / math.sqrt(estimates.var(1).mean() / estimates.size)

    blended = estimators.blend(*found["scores"], w)
    assert pair.cross.difference == pytest.approx(blended.mean())
    assert misses_by(blended) < 3.5 and misses_by(estimators.cross_differences(*found["scores"], w)) < 3.5
    assert misses_by(estimators.cross_differences(*found["scores"], -w)) > 4  # the ratio upside down
    assert pair.cross.variance_ratio < 1.1 * pair.variance_ratio


@pytest.mark.parametrize("coupling", ["step", "clock"])
def test_kl_and_the_flip_rate_are_those_of_the_enumerated_laws(coupling):
    a, b, merge = toys.chain(), near(0.6), lambda p: torch.stack([p[0] + p[1], p[2] + p[3], p[4]])
    job = JOB | {"samples": 1200, "coupling": coupling}
    (pair,) = cftokens.evaluate(["b"], [a, b], scorer="length", output="e", **job).pairs
    kl = flips = tokens = 0
    for (ids, _), mass in toys.exact_distribution(a, "b", 4, temperature=1).items():
        for at in range(len(ids)):
            p, q = (toys.next_distribution(one[0], [4], list(ids[:at]), 1) for one in (a, b))
            own = [0, 1] if ids[at] < 2 else [ids[at]]
            kl += mass * math.log(p[own].sum() / q[own].sum())
            p, q = merge(p), merge(q)
            agree = sum(1 / torch.maximum(p / p[v], q / q[v]).sum() for v in range(3))  # of two Gumbel races
            flips, tokens = flips + mass * (1 - float(agree)), tokens + mass
    assert pair.kl_ci[0] < kl / tokens < pair.kl_ci[1] < 1.5 * pair.kl_ci[0]
    assert pair.flip_rate == pytest.approx(flips / tokens, abs=0.02)


@pytest.mark.parametrize("coupling", ["step", "clock"])
def test_the_weight_of_a_conversation_is_that_of_all_its_turns(coupling, found):
    pairs, systems = {"a": toys.tiny(), "b": toys.perturbed()}, {"a": "Be kind.", "b": "Be brief."}
    arms = {name: {"model": pairs[name], "system": systems[name]} for name in pairs}
    job = {"samples": 2, "max_new_tokens": 2, "temperature": 1, "coupling": coupling, "scorer": "length"}
    (pair,) = cftokens.evaluate([{"turns": ["Hi", "More", "Bye"]}], arms=arms, output="e", **job).pairs

    def logprob(name, row):
        """By plain transformers, under this arm's own system message."""
        (network, tokenizer), total = pairs[name], 0
        for turn in (*row.earlier, row):
            said = [{"role": message.role, "content": message.content} for message in turn.prompt.messages[1:]]
            chat = [{"role": "system", "content": systems[name]}, *said]
            ids = tokenizer.apply_chat_template(chat, add_generation_prompt=True)["input_ids"]
            logprobs = network(torch.tensor([ids + turn.token_ids])).logits[0, len(ids) - 1 :].log_softmax(-1)
            total += sum(logprobs[at, token].item() for at, token in enumerate(turn.token_ids))
        return total

    for side, name in enumerate(arms):
        for row in cftokens.read_run(f"e/runs/{name}.jsonl"):
            expected = math.tanh((logprob("b", row) - logprob("a", row)) / 2)
            assert found["likelihoods"][1].weights[side, 0, row.sample] == pytest.approx(expected, abs=1e-3)
    assert len(row.earlier) == 2 and pair.cross and found["likelihoods"][1].tokens.min() > 3


def test_kl_is_finite_under_filters_and_null_when_greedy():
    job = JOB | {"samples": 30, "scorer": "length"}
    (filtered,) = cftokens.evaluate(PROMPTS, [toys.chain()], to_top_k=2, output="f", **job).pairs
    (greedy,) = cftokens.evaluate(PROMPTS, [toys.chain(), toys.chain(3)], output="g", **job | {"temperature": 0}).pairs
    assert 1 < filtered.kl < -math.log(1e-6) and filtered.b.endswith("top-k 2")
    assert greedy.kl is greedy.kl_ci is None and greedy.cross.difference == pytest.approx(greedy.difference)


def test_probabilities_that_did_not_write_the_texts_are_noticed(monkeypatch):
    distribution = scoring.distribution

    def hotter(logits, settings):
        return distribution(logits, dataclasses.replace(settings, temperature=3) if settings.top_k else settings)

    monkeypatch.setattr(scoring, "distribution", hotter)
    with pytest.warns(UserWarning, match="is withdrawn"):
        job = JOB | {"samples": 300, "temperature": 0.4}
        (pair,) = cftokens.evaluate(PROMPTS, [toys.chain()], to_top_k=5, scorer="length", output="e", **job).pairs
    assert pair.cross is None and "not those that wrote" in pair.cross_reason


def test_where_it_does_not_apply_the_reason_is_given(folders, monkeypatch):
    job = {"scorer": "length", "samples": 2, "max_new_tokens": 4}
    pairs = cftokens.evaluate(PROMPTS, [folders[name] for name in "abc"], output="e", **job).pairs
    assert pairs[0].cross and "tokenizers" in pairs[1].cross_reason and "first alone" in pairs[2].cross_reason
    power = cftokens.evaluate(PROMPTS, [folders["a"]], to_decoder="power", output="p", **job).pairs[0]
    assert power.cross is None and "power" in power.cross_reason

    skipped = cftokens.evaluate(PROMPTS, [folders["a"], folders["b"]], no_cross=True, output="s", **job).pairs[0]
    assert (skipped.cross, skipped.kl, skipped.flip_rate) == (None, None, None)
    monkeypatch.setattr(weights, "load_weights", None)
    again = cftokens.evaluate(PROMPTS, [folders["a"], folders["b"]], output="e", **job | {"scorer": "regex:a"})
    assert again.pairs[0].kl == pairs[0].kl


def test_a_study_whose_model_is_gone_is_scored_without_it(tmp_path):
    models = [toys.saved(pair, tmp_path / name) for name, pair in (("x", toys.tiny()), ("y", toys.perturbed()))]
    job = {"scorer": "length", "samples": 2, "max_new_tokens": 4, "output": "e"}
    (before,) = cftokens.evaluate(PROMPTS, models, no_cross=True, **job).pairs
    (tmp_path / "y").rename(tmp_path / "z")
    with pytest.warns(UserWarning, match="Cross-scoring is left out"):
        (after,) = cftokens.evaluate(PROMPTS, models, **job).pairs
    assert after.difference == before.difference and after.cross is None and "no model folder" in after.cross_reason


def simulated(chance, prompts, samples, distance, shift):
    """Each prompt has 12 texts, and laws of its own. Returns the scores, the weights and the laws' true difference."""
    logits = 1.5 * chance.normal(size=(prompts, 1, 12))
    right = chance.random((prompts, 1, 12)) < chance.random((prompts, 1, 1))
    other = logits + distance * (chance.normal(size=logits.shape) - shift * right)
    p, q = (np.exp(one) / np.exp(one).sum(-1, keepdims=True) for one in (logits, other))
    noise = chance.gumbel(size=(prompts, samples, 12))
    texts = [(one + noise).argmax(-1) for one in (logits, other)]
    a, b = (np.take_along_axis(right[:, 0], one, 1).astype(float) for one in texts)
    w = np.stack([np.take_along_axis(((q - p) / (q + p))[:, 0], one, 1) for one in texts])
    return a, b, w, ((q - p) * right).sum(-1).mean()


@pytest.mark.parametrize(("prompts", "samples", "distance"), [(10, 1, 0.1), (10, 4, 1), (60, 8, 1), (200, 2, 3)])
def test_the_intervals_cover_the_truth(prompts, samples, distance):
    chance = np.random.default_rng(0)
    truth = simulated(chance, 200_000, 1, distance, 0.5)[3]
    studies = [simulated(chance, prompts, samples, distance, 0.5) for _ in range(1000)]
    a, b, w, own_truth = map(np.array, zip(*studies, strict=True))
    estimate = Estimate.of(estimators.blend(a, b, w.swapaxes(0, 1)), span=1)
    assert np.mean(np.abs(estimate.mean - truth) <= estimate.margin()) >= 0.94
    assert np.mean(np.abs(estimate.mean - own_truth) <= estimate.margin(fixed=True)) >= 0.94
    likelihoods = (estimators.Likelihoods(w, None, None, a, a, 1e-3) for a, _, w, _ in studies)
    assert sum(estimators.imbalance(one) is not None for one in likelihoods) <= 10


def test_the_blend_is_unbiased_and_never_measurably_worse_than_paired():
    chance = np.random.default_rng(1)
    for distance in (0.05, 0.5, 5):
        studies = [simulated(chance, 20, 6, distance, 0.5) for _ in range(400)]
        paired = np.array([(b - a).mean() - truth for a, b, _, truth in studies])
        blended = np.array([estimators.blend(a, b, w).mean() - truth for a, b, w, truth in studies])
        assert abs(blended.mean()) < 3.5 * blended.std() / 20
        assert blended.var() < (0.1 if distance == 0.05 else 1.03) * paired.var()
