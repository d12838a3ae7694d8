import csv
import math
from unittest import mock

import pytest
import torch
import toys

import cftokens
from cftokens.backends.protocol import Text
from cftokens.engine.drafts import logit_cache
from cftokens.engine.drafts.lookahead import MODEL_PRIOR, AutoLookahead
from cftokens.engine.row import Guess
from cftokens.text.prompt import Prompt

PROMPTS = ["Tell me a story about the sea.", "Hi", "Once upon a time, once upon a time"]


def ids(traces):
    return [trace.token_ids for trace in traces]


@pytest.mark.parametrize("kind", ["llama", "opt", "mistral", "gemma2", "lfm2", "t5"])
@pytest.mark.parametrize("options", [{}, {"temperature": 0}, {"coupling": "clock", "top_k": 20, "top_p": 0.9}])
def test_coupled_speculation_is_plain_decoding_token_for_token(kind, options):
    target, options = cftokens.load(toys.tiny(kind)), options | {"max_new_tokens": 25}
    drafted = toys.batch(target, PROMPTS, range(3), draft=toys.perturbed(kind, 0.1), lookahead=3, **options)
    assert ids(drafted) == ids(toys.batch(target, PROMPTS, range(3), **options))
    for trace in drafted:
        stats = trace.stats
        assert 0 < stats["accepted"] <= stats["drafted"]
        assert len(trace.token_ids) - stats["accepted"] in (stats["rounds"], stats["rounds"] - 1)
        assert stats["tokens_per_round"] == pytest.approx(len(trace.token_ids) / stats["rounds"], abs=1e-3)


@pytest.mark.parametrize("draft", ["lookup", "ngram:text.txt", "other", "short", "encoder"])
@pytest.mark.parametrize("coupling", ["step", "clock", "stream"])
def test_whatever_drafts_the_text_is_the_same(model, draft, coupling, tmp_path):
    cftokens.build_vocab([model])
    (tmp_path / "text.txt").write_text(" ".join(toys.CORPUS))
    models = {
        "other": lambda: toys.tiny("mistral", toys.piece_tokenizer()),
        "short": lambda: toys.tiny("gpt2", n_positions=24),
        "encoder": lambda: toys.tiny("t5"),
    }
    draft, options = models.get(draft, lambda: draft)(), {"coupling": coupling, "max_new_tokens": 30, "stop": "Z"}
    plain = toys.batch(model, PROMPTS, range(3), **options)
    for lookahead in ("auto", 3):
        assert ids(toys.batch(model, PROMPTS, range(3), draft=draft, lookahead=lookahead, **options)) == ids(plain)


def test_a_draft_with_another_tokenizer_shares_the_noise():
    """The two agree on what follows each letter, and number the letters differently."""
    target = toys.chain(2, ["a", "b", "c", "</s>"])
    target[0].table.weight[:, 3] = -99
    draft = toys.chain(tokens=["</s>", "c", "b", "a"], logits=target[0].table.weight.flip(0, 1))
    trace = cftokens.generate("b", target, draft=draft, lookahead=4, max_new_tokens=30)
    assert trace.stats["accepted"] == trace.stats["drafted"] == 24


def test_each_encoder_runs_once():
    target, draft, runs = toys.tiny("t5"), toys.perturbed("t5"), []
    for network, _ in (target, draft):
        network.get_encoder().register_forward_hook(lambda module, *_: runs.append(module))
    toys.batch(target, PROMPTS, range(3), draft=draft, lookahead=2, max_new_tokens=12)
    assert len(runs) == len(set(runs)) == 2


@pytest.mark.parametrize("length", [1, 2, 5, 6])
def test_the_length_is_exact(model, length):
    assert len(cftokens.generate("Hi", model, draft=model, lookahead=4, max_new_tokens=length).token_ids) == length


@pytest.mark.parametrize("draft", ["b", "lookup"])
def test_rejection_repeats_in_any_batch_and_replays(model, folders, draft):
    options = {"draft": folders.get(draft, draft), "accept": "rejection", "max_new_tokens": 60, "top_k": 5}
    alone = [cftokens.generate(prompt, model, seed=seed, **options) for seed, prompt in enumerate(PROMPTS)]
    assert ids(toys.batch(model, PROMPTS, range(3), **options)) == ids(alone)
    alone[0].save("t.json")
    assert cftokens.replay("t.json").agreement == 1
    assert cftokens.counterfactual("t.json").first_divergence is None
    assert cftokens.replay("t.json", folders["b"]).agreement < 1


def rounds(lookahead, stands, count):
    """How many guesses each of `count` rounds makes."""
    depths = []
    for _ in range(count):
        guesses = {0: []}
        while lookahead.wanted(guesses):
            guesses[0].append(Guess(0, 2.0))
            lookahead.drafted(0.3)
        depths.append(len(guesses[0]))
        lookahead.learn(guesses, {0: depths[-1] * stands}, 1 + 0.05 * depths[-1])
    return depths


def test_auto_lookahead_gives_up_a_useless_draft_and_leans_on_a_good_one():
    assert 0 < sum(rounds(AutoLookahead(MODEL_PRIOR, 0.3), False, 200)[20:]) < 10
    assert min(rounds(AutoLookahead(MODEL_PRIOR, 0.3), True, 30)[20:]) > 8


def test_auto_lookahead_goes_by_the_margin():
    lookahead = AutoLookahead(MODEL_PRIOR, 0.4)
    assert lookahead.wanted({0: [Guess(0, 9.0)]}) and not lookahead.wanted({0: [Guess(0, 0.1)]})


def test_power_sampling_logs_and_replays(model):
    options = {"decoder": "power", "block_size": 8, "mcmc_steps": 3, "max_new_tokens": 20}
    trace = cftokens.generate("Hi", model, log="moves.csv", **options)
    with open("moves.csv", newline="") as file:  # noqa: PTH123
        moves = list(csv.DictReader(file))
    assert [move["block"] for move in moves] == list("000111222") and len(trace.token_ids) == 20
    assert sum(move["accepted"] == "True" for move in moves) == trace.stats["accepted"]
    for move in (move for move in moves if move["stopped_early"] == "False"):
        target, proposal = (
            float(move[f"log_{kind}_proposed"]) - float(move[f"log_{kind}_current"]) for kind in ("target", "proposal")
        )
        assert float(move["log_ratio"]) == pytest.approx(target - proposal, abs=1e-6)
    step = trace.steps[0]
    own = (step.logprob + step.proposal_log_normaliser) / 4 - step.log_normaliser
    assert {rival.token_id: rival.logprob for rival in step.top_logprobs}[step.token_id] == pytest.approx(own)
    assert 0 < step.entropy < math.log(340)
    trace.save("t.json")
    assert cftokens.replay("t.json").agreement == 1
    assert cftokens.counterfactual("t.json").first_divergence is None


def test_guessing_ahead_in_a_chain_changes_no_result():
    model, options = cftokens.load(toys.tiny()), {"decoder": "power", "block_size": 15, "max_new_tokens": 30}
    guessing = toys.batch(model, PROMPTS, range(3), **options)
    model.keeps_tokens = False
    assert ids(toys.batch(model, PROMPTS, range(3), **options)) == ids(guessing)


@pytest.mark.parametrize(("room", "passes"), [(6, 0), (2, 3)])
def test_a_chain_keeps_the_logits_it_has_room_for(model, monkeypatch, room, passes):
    texts, batch = [[5, 6, token] for token in (7, 8, 9)], mock.Mock(wraps=model.batch())
    row = toys.arm(model, max_new_tokens=4).request(Prompt.of("Hi")).row()
    with torch.inference_mode():
        expected = [batch.logits({row: Text(row.prompt_ids, text)}).clone() for text in texts]
        monkeypatch.setattr(logit_cache, "_KEPT", room * expected[0].nbytes)
        cache = logit_cache.LogitCache(batch, row)
        for _ in range(2):
            batch.reset_mock()
            torch.testing.assert_close([cache.after(text) for text in texts], expected)
    assert batch.logits.call_count == passes


def test_power_sampling_generates_less_than_a_block(model):
    assert len(cftokens.generate("Hi", model, decoder="power", max_new_tokens=5).token_ids) == 5


@pytest.mark.parametrize(
    ("options", "named"),
    [
        ({"decoder": "power", "top_k": 5}, "`top_k`.*`decoder='power'`"),
        ({"decoder": "power", "temperature": 0.7}, "`temperature`.*`decoder='power'`"),
        ({"decoder": "power", "draft": "lookup"}, "`draft`.*`decoder='power'`"),
        ({"alpha": 2}, "`alpha`.*`decoder='plain'`"),
        ({"lookahead": 2}, "`lookahead`"),
        ({"decoder": "speculative"}, "`draft`"),
        ({"log": "x.csv"}, "`log`"),
        ({"draft": "lookup", "accept": "rejection", "coupling": "clock"}, "accept='rejection'.*coupling='clock'"),
        ({"draft": "c", "accept": "rejection"}, "another tokenizer"),
        ({"draft": "ngram:missing.txt"}, "Cannot read"),
    ],
)
def test_options_that_cannot_go_together_are_refused_by_name(model, folders, options, named):
    with pytest.raises(cftokens.InputError, match=named):
        cftokens.generate("Hi", model, **options | ({"draft": folders["c"]} if options.get("draft") == "c" else {}))
