"""Whether a model could have written given texts."""

import itertools
import json
import math
from pathlib import Path

import numpy as np
import pytest
import toys
from page_checks import HEBREW, check_page, open_report

import cftokens
from cftokens.auditing.evidence import ALPHA, Bets, log_ratios, weights_for

pytestmark = pytest.mark.filterwarnings("ignore")

PROMPTS = [f"Tell me story {number}." for number in range(24)]
SHORT = {"max_new_tokens": 24}


def letters_only(pair):
    """A tiny model that writes no broken characters, and whose texts split in many ways."""
    network, tokenizer = pair
    odd = [token for token in range(len(tokenizer)) if not tokenizer.decode([token]).strip().isalpha()]
    odd += [token for token in range(len(tokenizer)) if not tokenizer.decode([token]).isascii()]

    def hook(module, inputs, logits):
        logits[..., odd] = -30

    network.lm_head.register_forward_hook(hook)
    return pair


def records(model, with_ids, **options):
    traces = toys.batch(model, PROMPTS, range(len(PROMPTS)), **SHORT, **options)
    if with_ids:
        return [{"prompt_token_ids": one.prompt_token_ids, "token_ids": one.token_ids} for one in traces]
    return [{"prompt": one.prompt.question, "response": one.text} for one in traces]


def test_the_chance_of_a_false_alarm_is_within_5_percent_by_enumeration_and_the_best_bet_alone_is_not():
    p = np.array([0.7, 0.25, 0.05])
    others = np.array([[0.3, 0.4, 0.3], [0.9, 0.09, 0.01], [0.2, 0.79, 0.01], [0.5, 0.01, 0.49]]).T
    alarms = wrong_alarms = 0
    for text in map(list, itertools.product(range(3), repeat=7)):
        gains = log_ratios(p[text], others[text], is_split_by_us=False)
        alarms += p[text].prod() * (Bets(gains, weights_for(3, 1)).p_value <= ALPHA)
        wrong_alarms += p[text].prod() * (Bets(gains, np.ones(4)).p_value <= ALPHA)
    assert 0.005 < alarms <= ALPHA < wrong_alarms


@pytest.mark.parametrize("with_ids", [True, False])
@pytest.mark.parametrize("options", [{"temperature": 0}, {}, {"temperature": 1, "top_p": 0.8}])
def test_a_models_own_texts_pass_and_another_models_fail(with_ids, options):
    own, other = letters_only(toys.tiny()), letters_only(toys.perturbed(amount=0.5))
    passed = cftokens.audit(records(own, with_ids, **options), own, **options)
    assert passed.consistent and passed.tokens > 400 and not passed.strays
    failed = cftokens.audit(records(other, with_ids, **options), own, **options)
    assert not failed.consistent and failed.p_value < 0.001


def test_the_best_fit_is_the_temperature_or_the_rival_that_wrote_the_texts(folders):
    hot = cftokens.audit(records(folders["a"], True, temperature=1), folders["a"])
    assert (hot.consistent, hot.best_fit, hot.ruled_out) == (False, "temperature 1", ())
    near = records(folders["b"], True)
    assert cftokens.audit(near, folders["a"], rival=folders["b"]).best_fit == folders["b"]
    assert folders["a"] in cftokens.audit(near, folders["b"], rival=[folders["a"]]).ruled_out
    with pytest.raises(cftokens.InputError, match="another tokenizer"):
        cftokens.audit(near, folders["a"], rival=folders["c"])


def test_copies_count_once_but_a_runs_samples_all_count_with_their_own_settings(cli, folders):
    (one, *_) = records(folders["a"], True)
    copied = cftokens.audit([one] * 50, folders["a"])
    assert (copied.texts, copied.repeats, copied.consistent) == (1, 49, True)
    cftokens.run(PROMPTS[:6], folders["a"], samples=4, temperature=1.3, output="r.jsonl", **SHORT)
    assert cli("audit r.jsonl --model a --json").json[0]["texts"] == 24
    assert "can detect a --rival" in cli("audit r.jsonl --model a").out
    assert "cannot have written" in cli("audit r.jsonl --model a --temperature 0.6", status=3).out


@pytest.mark.parametrize("kind", ["raw", "after_temperature"])
def test_logprobs_are_compared_as_what_they_are(folders, kind):
    rollouts = []
    for trace in toys.batch(folders["a"], PROMPTS, range(24), top_k=50, top_logprobs=100, **SHORT):
        raw = [next(one.logprob for one in step.top_logprobs if one.token_id == step.token_id) for step in trace.steps]
        given = np.array(raw if kind == "raw" else [step.logprob for step in trace.steps]) - 0.01
        ids = {"prompt_token_ids": trace.prompt_token_ids, "token_ids": trace.token_ids}
        rollouts.append(ids | {"logprobs": given.tolist()})
    result = cftokens.audit(rollouts, folders["a"], top_k=50)
    assert result.logprobs_taken_as == kind
    assert (result.logprob_error, result.kl) == pytest.approx((0.01, math.expm1(0.01) - 0.01), rel=0.02)


def test_logprobs_of_another_model_fail_texts_that_would_pass_and_a_few_odd_ones_do_not(folders):
    traces = toys.batch(folders["a"], PROMPTS, range(24), **SHORT)

    def audited(changed):
        rollouts = []
        for trace in traces:
            logprobs = [changed(at, step.logprob) for at, step in enumerate(trace.steps)]
            rollouts.append({"prompt": trace.prompt.question, "token_ids": trace.token_ids, "logprobs": logprobs})
        return cftokens.audit(rollouts, folders["a"])

    far = audited(lambda at, logprob: logprob - (at % 4 == 0))
    assert not far.consistent and far.logprob_strays > far.tokens / 5
    assert audited(lambda at, logprob: logprob - (5 if at == 0 else 0.2)).consistent
    zeros = audited(lambda at, logprob: 0)
    assert zeros.consistent and zeros.logprob_error is None


def test_logprobs_that_were_taken_before_a_penalty_fail_no_text(folders):
    rollouts = records(folders["a"], True, repetition_penalty=1.5)
    for one in rollouts:
        one["logprobs"] = [-0.01] * len(one["token_ids"])
    result = cftokens.audit(rollouts, folders["a"], repetition_penalty=1.5)
    assert result.consistent and result.logprob_strays > result.tokens / 5


def test_the_entries_of_an_apis_logprobs_tell_the_tokens(model):
    trace = cftokens.generate("Hi", model, **SHORT)
    pieces = [model.table.pieces[token] or model.table.spellings[token].encode() for token in trace.token_ids]
    entries = [
        {"token": "", "bytes": list(piece), "logprob": step.logprob}
        for piece, step in zip(pieces, trace.steps, strict=True)
    ]
    conversation = [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": trace.text}]
    result = cftokens.audit([{"messages": conversation, "logprobs": {"content": entries}}], model)
    assert result.split_by_us == 0 and result.logprob_error < 1e-3


def test_the_token_that_fits_least_is_named_on_a_page(page):
    texts = [{"id": HEBREW, "prompt": "Hi", "response": "One two <b>"}]
    result = cftokens.audit(texts, toys.scripted("One", " two", " three"))
    assert (result.worst[0].record, result.worst[0].probability < 1e-9) == (HEBREW, True)
    assert (2, " three") in [(one.step, one.expected) for one in result.worst]
    open_report(page, result)
    check_page(page)


@pytest.mark.parametrize(
    ("record", "message"),
    [
        ({"question": "Hi", "answer": 3}, "no `response` or `token_ids`"),
        ({"prompt": "Hi", "token_ids": [5, 99999]}, "has no token 99999"),
        ({"prompt_token_ids": [5], "token_ids": [-100]}, "no list of token ids"),
        ({"prompt": "Hi", "token_ids": [5, 6], "logprobs": [-1]}, "1 logprobs, and 2 tokens"),
        ({"prompt": "Hi", "response": "the", "logprobs": [0.5]}, "no list of log-probabilities"),
        ({"prompt": "Hi", "response": "the", "reasoning": "Hm."}, "its thinking stands apart"),
        ({"response": "the"}, "no prompt column"),
        ("A line of prose", "no record"),
    ],
)
def test_a_bad_record_is_named(cli, record, message):
    Path("r.jsonl").write_text(json.dumps({"prompt": "One", "response": "the"}) + "\n" + json.dumps(record))
    refusal = cli("audit r.jsonl --model a", status=2).err
    assert message in refusal and "r.jsonl, line 2" in refusal


@pytest.mark.parametrize("options", [{}, {"draft": "lookup"}, {"draft": "lookup", "accept": "rejection"}])
def test_top_logprobs_are_the_models_own_and_change_no_token(model, options):
    plain = cftokens.generate("Hi", model, **SHORT, **options)
    cftokens.generate("Hi", model, top_logprobs=3, **SHORT, **options).save("t.json")
    trace, greedy = cftokens.Trace.load("t.json"), cftokens.generate("Hi", model, temperature=0, max_new_tokens=1)
    assert trace.token_ids == plain.token_ids and {len(step.top_logprobs) for step in trace.steps} == {3}
    best = trace.steps[0].top_logprobs[0]
    assert (best.token_id, best.logprob) == (greedy.token_ids[0], pytest.approx(greedy.steps[0].logprob, abs=1e-4))
    assert "top_logprobs" not in json.dumps(plain.to_dict())


def test_an_early_peak_is_no_evidence_in_texts_that_we_split():
    gains = np.array([[2.0]] * 3 + [[-0.01]] * 900)
    assert Bets(gains, np.ones(1)).p_value < 0.01 and Bets(gains, np.ones(1), counts_peak=False).p_value == 1
