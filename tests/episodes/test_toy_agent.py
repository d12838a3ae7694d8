"""Studies and explanations of an agent whose every episode can be enumerated."""

import math
from collections import defaultdict
from unittest import mock

import numpy as np
import pytest
import torch
import toys
from programs import program

import cftokens
from cftokens.evaluation import study

TOKENS = ["</s>", "a", "b"]

#: It asks again only after a "b", and then with other settings.
AGENT = """
first = ask("a", max_tokens=1, temperature=1)
second = ""
if first == "b":
    second = ask([user("a"), {"role": "assistant", "content": first}, user("b")], max_tokens=2, temperature=0.5)
print(first + second, end="")
"""


def chain(after_a, after_b):
    return toys.chain(tokens=TOKENS, logits=torch.tensor([[0.0, 0, 0], after_a, after_b]))


def episodes_of(pair):
    """The probability of each episode, by the tokens of its calls and its output."""
    found = {}
    for (tokens, first), chance in toys.exact_distribution(pair, "a", 1, temperature=1).items():
        if first != "b":
            found[(tokens,), first] = chance
            continue
        for (more, second), then in toys.exact_distribution(pair, "b", 2, temperature=0.5).items():
            found[(tokens, more), first + second] = chance * then
    return found


def outcome(episode):
    return tuple(tuple(call.token_ids) for call in episode.calls), episode.text


def score(text, record=None):
    return float(text.startswith("ba"))


def test_a_study_of_episodes_estimates_the_true_difference():
    arms = {"a": chain([-1.0, 0, 1], [0.0, 0.7, 0]), "b": chain([-1.0, 0, 0.7], [0.0, 0.1, 0])}
    p, q = map(episodes_of, arms.values())
    truth = sum((q[one] - p[one]) * score(one[1]) for one in p)
    prompts = [{"id": number, "prompt": "x"} for number in range(10)]
    with mock.patch.object(study, "cross_score", wraps=study.cross_score) as cross_score:
        result = cftokens.evaluate(prompts, arms, program=program(AGENT), scorer=score, samples=10, output="e")
    (pair,) = result.pairs
    assert pair.cross.ci_fixed[0] < truth < pair.cross.ci_fixed[1] < 0
    assert pair.cross.difference == pytest.approx(truth, abs=0.05)

    weights = study.cross_score(*cross_score.call_args.args)[1].weights
    for side, (name, own, other) in enumerate([("a", p, q), ("b", q, p)]):
        outcomes = list(map(outcome, cftokens.read_run(f"e/runs/{name}.jsonl")))
        assert toys.fit(outcomes, own) > 0.01
        assert name == "b" or toys.fit(outcomes, other) < 0.01
        exact = [math.tanh(math.log(q[one] / p[one]) / 2) for one in outcomes]
        assert weights[side].ravel() == pytest.approx(exact, abs=1e-4)

    # With those weights the estimate is unbiased. It would not be with the ratio of the first call alone.
    def mean_estimate(ratio):
        return sum((p[one] + q[one]) * math.tanh(math.log(ratio(one)) / 2) * score(one[1]) for one in p)

    first_p, first_q = defaultdict(float), defaultdict(float)
    for one in p:
        first_p[one[0][0]] += p[one]
        first_q[one[0][0]] += q[one]
    assert mean_estimate(lambda one: q[one] / p[one]) == pytest.approx(truth)
    wrong = mean_estimate(lambda one: first_q[one[0][0]] / first_p[one[0][0]])
    assert not pair.cross.ci_fixed[0] < wrong < pair.cross.ci_fixed[1]


def test_explain_draws_one_call_afresh_and_keeps_the_noise_of_the_rest():
    """Three calls each toss a coin, and the score is whether the second and third both show "a"."""
    pair = chain([-math.inf, 0, 0], [-math.inf, 2, 0])
    agent = program("""
        messages = [user("a")]
        for asked in "abb":
            reply = ask(messages, max_tokens=1, temperature=1)
            messages += [{"role": "assistant", "content": reply}, user(asked)]
            print(reply, end="")
    """)
    episodes = (cftokens.record("", pair, program=agent, seed=seed) for seed in range(50))
    episode = next(one for one in episodes if one.text.endswith("aa"))
    result = cftokens.explain(episode, program=agent, scorer="regex:aa$", samples=400)
    assert [call.call for call in result.calls] == [1, 2, 0]
    # Were the later noise drawn afresh too, call 0 would have an effect of 0.56, and so would call 1.
    truths = {0: 0, 1: 0.5, 2: 1 / (1 + np.exp(2))}
    for call in result.calls:
        error = math.sqrt(truths[call.call] * (1 - truths[call.call]) / 400)
        assert call.effect == pytest.approx(truths[call.call], abs=3 * error)
        assert call.ci[1] - call.effect == pytest.approx(1.96 * error, abs=0.01)
    assert (result.calls[2].effect, result.calls[0].rival_reply, result.calls[0].rival_text[1:]) == (0, "b", "ba")
    assert (result.score, result.executions, result.unrepeatable) == (1, 4, None)


def test_explain_refuses_what_it_cannot_do(model, folders):
    agent = program("print(ascii(ask('Hi')))")
    episode = cftokens.record("", model, program=agent)
    greedy = cftokens.record("", model, program=agent, temperature=0)
    for source, options, said in [
        (episode, {"program": None}, "never taken from a file"),
        (episode, {"scorer": "number"}, "`answer`"),
        (episode, {"budget": 10}, "for one text"),
        (episode, {"model": folders["b"]}, "did not write this episode"),
        (greedy, {}, "was greedy"),
        (episode.calls[0], {}, "none here"),
    ]:
        with pytest.raises(cftokens.InputError, match=said):
            cftokens.explain(source, **{"program": agent, "scorer": "length"} | options)
