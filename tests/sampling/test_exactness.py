"""Every sampler against the enumerated distribution of a toy model with twin tokens and two stop ids."""

from collections import Counter

import pytest
import torch
import toys
from scipy import stats
from transformers import MinPLogitsWarper, TopKLogitsWarper, TopPLogitsWarper

import cftokens
from cftokens.engine.decoders import power
from cftokens.engine.drafts import rejection
from cftokens.options.settings import Settings
from cftokens.sampling.couplings.clock import ClockCoupling
from cftokens.sampling.couplings.step import StepCoupling
from cftokens.sampling.filters import distribution
from cftokens.sampling.logit_columns import LogitColumns
from cftokens.text.prompt import Prompt

TARGET, DRAFT = toys.chain(0), toys.chain(1)
SHORT = {"temperature": 1.0, "max_new_tokens": 3}
LAW = toys.enumerated(TARGET, 3, lambda logits: logits.softmax(0))
FITS, FAILS = 1e-3, 1e-6


def stock_filters(logits, temperature=1.0, top_k=0, top_p=1.0, min_p=0.0):
    scores = logits[None] / temperature
    for warper in (TopKLogitsWarper(top_k or len(logits)), TopPLogitsWarper(top_p), MinPLogitsWarper(min_p)):
        scores = warper(None, scores)
    return scores[0].softmax(0)


@pytest.mark.parametrize("coupling", ["step", "clock", "stream"])
def test_plain_decoding_is_exact(coupling):
    cftokens.build_vocab([TARGET], match="string")
    assert toys.fit(toys.sampled(TARGET, 3000, coupling=coupling, **SHORT), LAW) > FITS


@pytest.mark.parametrize("filters", [{"temperature": 0.5}, {"top_k": 3}, {"top_p": 0.8, "min_p": 0.3}])
def test_filtered_decoding_is_exact(filters):
    law = toys.enumerated(TARGET, 3, lambda logits: stock_filters(logits, **filters))
    assert toys.fit(toys.sampled(TARGET, 2000, **SHORT | filters), law) > FITS


def test_filters_are_those_of_transformers():
    generator = torch.Generator().manual_seed(0)
    for _ in range(100):
        a, b, c, d = torch.rand(4, generator=generator).tolist()
        filters = {"temperature": 0.2 + 2 * a, "top_k": int(2000 * b), "top_p": 0.05 + 0.94 * c, "min_p": d**6}
        logits = 2 * torch.randn(1500, generator=generator, dtype=torch.float64)
        assert torch.allclose(distribution(logits[None], Settings(**filters))[0], stock_filters(logits, **filters))


def test_giving_twins_the_same_noise_fails(monkeypatch):
    monkeypatch.setattr(LogitColumns, "merged", lambda self, p: p)
    assert toys.fit(toys.sampled(TARGET, 3000, **SHORT), LAW) < FAILS


def test_clocks_that_do_not_run_down_fail(monkeypatch):
    advance = ClockCoupling.advance
    monkeypatch.setattr(ClockCoupling, "advance", lambda self, p, winner, time: advance(self, p, winner, 0))
    assert toys.fit(toys.sampled(TARGET, 3000, coupling="clock", **SHORT), LAW) < FAILS


@pytest.mark.parametrize(
    "options",
    [
        {"draft": DRAFT, "lookahead": 2},
        {"draft": DRAFT, "lookahead": 1, "accept": "rejection"},
        {"draft": DRAFT, "lookahead": 2, "accept": "rejection", "top_k": 3},
        {"draft": "lookup", "accept": "rejection"},
        {"draft": "ngram:text.txt", "accept": "rejection"},
    ],
    ids=["coupled", "rejection", "filtered", "lookup", "ngram"],
)
def test_speculation_is_exact(options, tmp_path):
    (tmp_path / "text.txt").write_text("abbabaaab")
    law = toys.enumerated(TARGET, 3, lambda logits: stock_filters(logits, top_k=options.get("top_k", 0)))
    assert toys.fit(toys.sampled(TARGET, 2500, **SHORT | options), law) > FITS


def test_rejection_without_a_fair_acceptance_draw_fails(monkeypatch):
    monkeypatch.setattr(rejection, "uniform", lambda seed, stream, index: 0.5)
    assert toys.fit(toys.sampled(TARGET, 2500, draft=DRAFT, lookahead=2, accept="rejection", **SHORT), LAW) < FAILS


def test_acceptance_rates_equal_their_exact_values():
    p, q = torch.tensor([0.0, 0.1, 0.5, 0.4]), torch.tensor([0.0, 0.5, 0.3, 0.2])
    target, draft = (toys.chain(tokens=["</s>", "a", "b", "c"], logits=x.log().repeat(4, 1)) for x in (p, q))
    distance = float((p - q).abs().sum() / 2)
    coupled = float(sum(1 / torch.maximum(p / p[i], q / q[i]).sum() for i in (1, 2, 3)))
    assert (1 - distance) / (1 + distance) < coupled < 1 - distance
    for accept, exact in (("coupled", coupled), ("rejection", 1 - distance)):
        options = {"draft": draft, "lookahead": 1, "accept": accept, "temperature": 1, "max_new_tokens": 40}
        traces = toys.batch(target, ["b"] * 300, range(300), **options)
        accepted, drafted = (sum(trace.stats[name] for trace in traces) for name in ("accepted", "drafted"))
        assert stats.binomtest(accepted, drafted, exact).pvalue > FITS


SMALL = toys.chain(3, ["</s>", "a", "b"], spread=1.0)
POWER = {"decoder": "power", "alpha": 2.0, "max_new_tokens": 3}


def entropy(logits):
    return -(logits.softmax(0) * logits.log_softmax(0)).sum()


TARGETS = {
    "power_distribution": lambda logits: logits.softmax(0) ** 2,
    "logprobs": lambda logits: (2 * logits).softmax(0),
    "entropy": lambda logits: (2 * logits).softmax(0) / entropy(logits).exp(),
    "likelihood_confidence": lambda logits: (2 * (logits.log_softmax(0) - entropy(logits))).exp(),
}


@pytest.mark.parametrize("metric", TARGETS)
def test_power_sampling_converges_to_its_target(metric):
    # The last target is far from the proposal, so its chain needs shorter texts and more moves.
    length, moves = (2, 30) if metric == "likelihood_confidence" else (3, 12)
    options = POWER | {"max_new_tokens": length, "mcmc_steps": moves, "block_size": 2, "token_metric": metric}
    assert toys.fit(toys.sampled(SMALL, 350, **options), toys.enumerated(SMALL, length, TARGETS[metric])) > FITS


def test_low_temperature_alone_is_not_the_power_distribution():
    texts = toys.sampled(SMALL, 350, mcmc_steps=0, **POWER)
    assert toys.fit(texts, toys.enumerated(SMALL, 3, TARGETS["power_distribution"])) < FAILS
    assert texts == toys.sampled(SMALL, 350, temperature=0.5, max_new_tokens=3)


@pytest.mark.parametrize("metric", TARGETS)
def test_stopping_early_changes_no_result(metric):
    arm = toys.arm(TARGET, **POWER | {"max_new_tokens": 12}, block_size=5, mcmc_steps=4, token_metric=metric)
    saved = 0
    for seed in range(12):
        request, results = arm.request(Prompt.of("b"), seed), []
        for stop_early in (True, False):
            row = request.row()
            chain = power.Chain(lambda tokens: TARGET[0].table.weight[tokens[-1:] or [4]], row, stop_early)
            moves = [move for move in chain.run() if move]
            results.append((row.tokens, [(move.cut, move.accepted) for move in moves]))
            saved += sum(move.stopped_early for move in moves)
        assert results[0] == results[1]
        assert metric != "logprobs" or all(accepted for _, accepted in results[0][1])
    assert bool(saved) == (metric != "logprobs")


@pytest.mark.parametrize("coupling", ["step", "clock"])
def test_an_edit_leaves_the_rest_an_exact_sample(coupling):
    endless = toys.chain(5, ["</s>", "a", "b"], logits=torch.tensor([[-99.0, 0, 0], [-99, 1, 0], [-99, 0, 0.5]]))
    model, rests = cftokens.load(endless), []
    for factual in toys.batch(model, ["b"] * 700, range(700), coupling=coupling, temperature=1, max_new_tokens=2):
        edited = cftokens.counterfactual(factual, model, replace=(factual.text[0], "ba"), max_new_tokens=4)
        rests.append(tuple(edited.counterfactual.token_ids[2:]))
    assert toys.fit(rests, toys.enumerated(endless, 2, lambda logits: logits.softmax(0), prompt="a")) > FITS


@pytest.mark.parametrize("coupling", ["step", "clock"])
def test_hindsight_has_the_joint_law_of_forward_coupling(coupling):
    """The second model has another vocabulary, with an entry that the first lacks."""
    first = cftokens.load(toys.chain(4, ["</s>", "a", "b"], spread=0.5))
    second = cftokens.load(toys.chain(6, ["b", "c", "a", "</s>"], spread=0.5))
    options, count = {"coupling": coupling, "temperature": 1, "max_new_tokens": 2}, 1200
    factuals, others = (toys.batch(model, ["b"] * count, range(count), **options) for model in (first, second))
    forward = Counter((a.text, b.text) for a, b in zip(factuals, others, strict=True))
    independent = Counter((a.text, b.text) for a, b in zip(factuals, reversed(others), strict=True))
    hindsight = Counter()
    for seed, factual in enumerate(factuals, count):
        complete = factual.finish_reason == "stop"
        observed = cftokens.observe("b", factual.text, first, complete=complete, seed=seed, **options)
        hindsight[factual.text, cftokens.counterfactual(observed, second).counterfactual.text] += 1

    def alike(a, b):
        cells = [cell for cell in a + b if a[cell] + b[cell] >= 10]
        return stats.chi2_contingency([[counts[cell] for cell in cells] for counts in (a, b)]).pvalue

    assert alike(forward, hindsight) > FITS
    assert alike(independent, hindsight) < FAILS


def test_step_coupling_is_counterfactually_stable():
    """A token that gained on every rival stays the winner."""
    arm = toys.arm(toys.chain(tokens=["</s>", "a", "b", "c"]), temperature=1)
    generator = torch.Generator().manual_seed(0)
    for seed in range(200):
        noise, logits = [StepCoupling(seed, arm.model.columns.keys)], torch.randn(1, 4, generator=generator)
        (before,) = arm.sampler.sample(logits, noise, [0])
        losses = torch.rand(1, 4, generator=generator).index_fill(1, torch.tensor([before.token_id]), 0)
        assert arm.sampler.sample(logits - losses, noise, [0])[0].token_id == before.token_id


def test_a_masked_token_never_wins_and_nan_is_an_error():
    logits = torch.tensor([-torch.inf, -torch.inf, 0]).repeat(3, 1)
    assert set(toys.sampled(toys.chain(tokens=["</s>", "a", "b"], logits=logits), 50, **SHORT)) == {(2, 2, 2)}
    logits[2, 1] = torch.nan
    for options in ({}, {"temperature": 0}, {"top_p": 0.5, "top_k": 2}):
        with pytest.raises(cftokens.Error, match="NaN"):
            cftokens.generate("b", toys.chain(tokens=["</s>", "a", "b"], logits=logits), **options)


def test_steps_record_the_race():
    trace = cftokens.generate("b", TARGET, seed=5, **SHORT)
    p = TARGET[0].table.weight[4].softmax(0)
    step, entry_of = trace.steps[0], [p[0] + p[1], p[0] + p[1], p[2] + p[3], p[2] + p[3], p[4]]
    assert step.logprob == pytest.approx(float(entry_of[step.token_id].log()), abs=1e-6)
    assert step.margin == pytest.approx(step.logprob + step.noise - step.runner_up.logprob - step.runner_up.noise)
    assert step.margin > 0 and len(step.rivals) == 2
