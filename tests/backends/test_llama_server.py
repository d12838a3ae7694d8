"""Our noise through llama-server's routes, on a stand-in whose every text can be enumerated."""

import pytest
import toys
from stand_ins import LlamaStandIn

import cftokens
from cftokens.backends.remote import llama_server
from cftokens.sampling.partial_race import PartialRace
from cftokens.text.prompt import Prompt

pytestmark = pytest.mark.filterwarnings("ignore")

TOKENS = ["</s>", "<end>", "a", "<0x61>", "b", "c", "d"]
RAW = {"raw": True, "max_new_tokens": 6}


@pytest.fixture
def chain():
    return toys.chain(tokens=TOKENS)


@pytest.fixture
def server(chain, monkeypatch):
    """Each step first sees two tokens of the seven."""
    monkeypatch.setattr(llama_server, "FIRST_COUNT", 2)
    monkeypatch.setattr(llama_server, "GROWTH", 2)
    with LlamaStandIn(chain) as server:
        yield server


def first_tokens(url, count):
    arm = toys.arm(url, temperature=1, max_new_tokens=1)
    traces = toys.in_order([arm.request(Prompt.of("b", raw=True), seed) for seed in range(count)])
    return [tuple(trace.token_ids) for trace in traces]


def test_it_samples_the_enumerated_distribution_and_a_sampler_that_ignores_the_tail_does_not(
    chain, server, monkeypatch
):
    law = toys.enumerated(chain, 1, lambda logits: logits.softmax(0))
    drawn = first_tokens(server.url, 400)
    assert toys.fit(drawn, law) > 0.01
    assert min(law, key=law.get) in drawn  # the least likely token wins too
    monkeypatch.setattr(PartialRace, "_is_certain", lambda *_: True)
    assert toys.fit(first_tokens(server.url, 100), law) < 1e-6


@pytest.mark.parametrize(
    "options",
    [{}, {"temperature": 0}, {"temperature": 1.5, "top_p": 0.8}, {"presence_penalty": -1}, {"pattern": "[ad]{3}c"}],
)
def test_it_writes_the_tokens_of_the_model_in_our_process_and_replays_them(chain, server, options):
    for seed in range(4):
        local = cftokens.generate("b", chain, seed=seed, **RAW, **options)
        served = cftokens.generate("b", server.url, seed=seed, **RAW, **options)
        assert (served.token_ids, served.finish_reason) == (local.token_ids, local.finish_reason)
        assert [step.logprob for step in served.steps] == pytest.approx([s.logprob for s in local.steps], abs=2e-3)
        assert cftokens.replay(served).agreement == 1


def test_an_edit_goes_on_with_the_same_noise_and_another_model_fails_the_replay(chain, server):
    local, served = (cftokens.generate("b", model, seed=3, pattern="[a-d]{6}", **RAW) for model in (chain, server.url))
    edit = {"replace": (local.text[1], "dd")}
    assert cftokens.counterfactual(served, **edit).counterfactual.text == (
        cftokens.counterfactual(local, **edit).counterfactual.text
    )
    with LlamaStandIn(toys.chain(seed=1, tokens=TOKENS, spread=3)) as other:
        assert cftokens.replay(served, other.url).agreement < 1


def test_a_study_has_the_kl_and_the_flips_that_it_has_on_local_models(monkeypatch):
    chains = [toys.chain(seed, ["</s>", "a", "b", "c"]) for seed in (0, 1)]
    job = {"scorer": "length", "samples": 2, "coupling": "step", "raw": True, "max_new_tokens": 3}
    (local,) = cftokens.evaluate(toys.different_prompts(10), chains, output="local", **job).pairs
    with LlamaStandIn(chains[0]) as a, LlamaStandIn(chains[1]) as b:
        (served,) = cftokens.evaluate(toys.different_prompts(10), [a.url, b.url], output="served", **job).pairs
    assert served.shared_noise and served.flip_rate == local.flip_rate > 0
    assert (served.kl, served.cross.difference) == pytest.approx((local.kl, local.cross.difference), abs=1e-4)


def test_a_text_keeps_its_slot(server):
    toys.in_order([toys.arm(server.url, max_new_tokens=4).request(Prompt.of(text, raw=True)) for text in "abcd"])
    steps = [body for body in server.bodies if "id_slot" in body]
    assert len({(body["prompt"][0], body["id_slot"]) for body in steps}) == 4


def test_a_server_that_clears_its_idle_slots_gets_one_text_at_a_time(chain):
    with LlamaStandIn(chain, keeps_caches=False) as server, pytest.warns(UserWarning, match="one text at a time"):
        cftokens.run(["abab"] * 8, server.url, output="served.jsonl", pattern="[a-d]{6}", **RAW)
    cftokens.run(["abab"] * 8, chain, output="local.jsonl", pattern="[a-d]{6}", **RAW)
    assert {body["id_slot"] for body in server.bodies[-12:]} == {0}
    assert cftokens.compare("served.jsonl", "local.jsonl").identical == 1


def test_coupling_server_leaves_the_sampling_to_it_and_turns_its_other_samplers_off(server):
    trace = cftokens.generate("b", server.url, coupling="server", repetition_penalty=1.2)
    assert (trace.text, trace.settings.coupling) == ("Hi.", "server")
    (body,) = server.bodies
    assert body["repeat_penalty"] == 1.2 and body["samplers"][1] == "temperature"
    assert "max_tokens" not in body  # its context is shorter than our limit


def test_what_probabilities_cannot_give_is_refused_before_a_step(server):
    for options in ({"repetition_penalty": 1.2}, {"coupling": "clock"}, {"decoder": "power"}, {"draft": "lookup"}):
        with pytest.raises(cftokens.InputError, match=next(iter(options))):
            cftokens.generate("b", server.url, **options)
    assert not server.bodies
