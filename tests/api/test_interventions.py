"""Counterfactuals of whole runs, the edits that they take, and `explain`."""

import collections
import json
from pathlib import Path

import pytest
import torch
import toys

import cftokens
from cftokens.attribution import rivals

PROMPTS = ["Tell me a story.", "Hi", "Once upon a time"]
JOB = {"samples": 2, "max_new_tokens": 14}
CHANGES = {
    "a model": {"model": "c", "system": "S"},
    "words": {"replace": ("[a-m](.)", r"\1!"), "regex": True},
    "a random token": {"replace_token": "random", "model": "b"},
    "a token, held": {"replace_token": "1:40", "hold_until": "e"},
}


@pytest.mark.parametrize("coupling", ["step", "clock", "stream"])
@pytest.mark.parametrize("name", CHANGES)
def test_each_row_is_its_traces_own_counterfactual(folders, coupling, name):
    change = {key: folders[value] if key == "model" else value for key, value in CHANGES[name].items()}
    if coupling == "stream":
        cftokens.build_vocab(list(folders.values()))
    cftokens.run(PROMPTS, folders["a"], output="r.jsonl", coupling=coupling, **JOB)
    summary = cftokens.counterfactual("r.jsonl", output="o.jsonl", batch_size=4, **change)
    made, unmatched = {(row.id, row.sample): row for row in cftokens.read_run("o.jsonl")}, 0
    for factual in cftokens.read_run("r.jsonl"):
        if row := made.get((factual.id, factual.sample)):
            alone = cftokens.counterfactual(factual, **change).counterfactual
            assert (row.token_ids, row.changes) == (alone.token_ids, alone.changes)
        else:
            unmatched += 1
            with pytest.raises(cftokens.InputError, match="is not in the generated text"):
                cftokens.counterfactual(factual, **change)
    assert (summary.rows, summary.left_out) == (6 - unmatched, unmatched) and summary.rows
    assert cftokens.replay("o.jsonl").agreement == 1 and cftokens.compare("r.jsonl", "o.jsonl").rows == summary.rows


def test_it_is_sharded_and_resumed_and_never_mixed(cli):
    Path("p.json").write_text(json.dumps(PROMPTS))
    cli("run p.json --model a --samples 2 --max-new-tokens 14 -o r.jsonl")
    line = "counterfactual --trace r.jsonl --to b --replace-token random"
    made = [cli(f"{line} --json -o o.jsonl {shard}").json[0]["generated"] for shard in ("--shard 1/3", "", "")]
    cli(f"{line} -o whole.jsonl --html page.html")
    assert made == [2, 4, 0] and cftokens.compare("o.jsonl", "whole.jsonl").identical == 1
    for other in (f"{line} --to-temperature 1", "counterfactual --trace r.jsonl --to a --replace-token random"):
        assert "with other changes" in cli(f"{other} -o o.jsonl", status=2).err
    assert "destroy an input" in cli(f"{line} -o r.jsonl", status=2).err
    assert "with -o" in cli(line, status=2).err
    assert "matches no row" in cli("counterfactual --trace r.jsonl --replace zebra x -o z.jsonl", status=2).err
    cli("counterfactual --trace r.jsonl --to-seed 7 -o fresh.jsonl")
    cli("run p.json --model a --samples 2 --max-new-tokens 14 --seed 7 -o seven.jsonl")
    assert cftokens.compare("fresh.jsonl", "seven.jsonl").identical == 1


@pytest.mark.parametrize(
    ("edit", "forced"),
    [
        ({"replace": ("the", "a")}, "Lyra a"),
        ({"replace": ("the", "a"), "whole_word": True}, "Lyra then met a"),
        ({"replace": (r"(?i)M(\w+)", r"s\1"), "regex": True, "whole_word": True}, "Lyra then set"),
        ({"replace": ("the", "a"), "whole_word": True, "hold_until": "captain"}, "Lyra then met a captain"),
    ],
)
def test_whole_words_and_patterns(model, edit, forced):
    factual = cftokens.observe("Hi", "Lyra then met the captain", model, max_new_tokens=40)
    assert cftokens.counterfactual(factual, **edit).counterfactual.text.startswith(forced)


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        ({"replace": ("(", "a"), "regex": True}, "no regular expression"),
        ({"replace": ("a", r"\2"), "regex": True}, "no regular expression"),
        ({"regex": True}, "Give that too"),
        ({"replace_token": "3"}, "STEP:ID"),
        ({"replace_token": "99:5"}, "has 4 steps"),
        ({"replace_token": "1:99999"}, "no token 99999"),
    ],
)
def test_a_bad_edit_is_explained(model, edit, message):
    with pytest.raises(cftokens.InputError, match=message):
        cftokens.counterfactual(cftokens.generate("Hi", model, max_new_tokens=4), **edit)


def test_a_random_token_is_drawn_from_the_likely_others():
    chances = torch.tensor([1e-9, 0.5, 0.25, 0.15, 0.08, 0.02])
    pair = toys.chain(tokens=["</s>", *"abcde"], logits=chances.log().repeat(6, 1))
    cftokens.run(["b"], pair, output="r.jsonl", samples=1200, max_new_tokens=3, temperature=1, batch_size=256)
    cftokens.counterfactual("r.jsonl", output="o.jsonl", model=pair, replace_token="random", batch_size=256)
    rows = list(zip(cftokens.read_run("r.jsonl"), cftokens.read_run("o.jsonl"), strict=True))
    edits = [(new.forced - 1, new.text[new.forced - 1]) for old, new in rows if old.text[new.forced - 1] == "a"]
    law = {(at, letter): p / 0.48 / 3 for at in range(3) for letter, p in zip("bcd", (0.25, 0.15, 0.08), strict=True)}
    assert toys.fit(edits, law) > 0.001 > toys.fit(edits, dict.fromkeys(law, 1 / 9))


def planted():
    """Letters, then a fork among w, x and y, then more letters. Only after x can "!" come."""
    tokens = ["</s>", "Q", "a", "b", "c", "w", "x", "y", "m", "n", "!", "?"]
    follows = {"Q": {"a": 6, "b": 3, "c": 1}, "w": {"?": 1}, "y": {"?": 1}, "x": {"m": 1, "n": 1}}
    follows |= {letter: {"w": 5, "x": 4, "y": 1} for letter in "abc"} | {"m": {"!": 1}, "n": {"!": 9, "?": 1}}
    follows |= {"!": {"</s>": 1}, "?": {"</s>": 1}, "</s>": {"</s>": 1}}
    weights = torch.tensor([[follows[token].get(other, 0) for other in tokens] for token in tokens])
    return toys.chain(tokens=tokens, logits=weights.log())


def enumerated(trace, pair, at, score):
    """By the public edit, one rival at a time."""
    law = (pair[0].table.weight[(trace.prompt_token_ids + trace.token_ids[:at])[-1]].double()).softmax(0)
    doubt, law[trace.token_ids[at]] = 1 - float(law[trace.token_ids[at]]), 0
    texts = {
        t: cftokens.counterfactual(trace, replace_token=(at, t)).counterfactual.text
        for t in law.nonzero()[:, 0].tolist()
    }
    gaps = {token: score(trace.text) - score(text) for token, text in texts.items()}
    necessity = sum(float(law[token]) / doubt for token, gap in gaps.items() if gap)
    return doubt, necessity, sum(float(law[token]) / doubt * gap for token, gap in gaps.items()), texts


@pytest.mark.parametrize("coupling", ["step", "clock"])
def test_the_planted_step_leads_and_its_figures_are_exact(coupling):
    pair, leaders = planted(), []
    for seed in range(8):
        trace = cftokens.generate("Q", pair, temperature=1, seed=seed, coupling=coupling)
        result = cftokens.explain(trace, scorer="contains", answer="!")
        for step in (step for step in result.steps if step.doubt > 1e-9):
            *figures, texts = enumerated(trace, pair, step.step, lambda text: "!" in text)
            assert [step.doubt, step.necessity, step.effect] == pytest.approx(figures, abs=1e-6)
            assert step.ci == (step.effect, step.effect) and step.rival_text == texts[step.rival_id]
        if result.steps[0].effect and "n" not in trace.text:
            leaders.append(result.steps[0].step)
        assert (result.steps[-1].effect, result.steps[-1].necessity, result.steps[-1].rival) == (None, None, None)
    assert set(leaders) == {1}


def test_sampled_rivals_give_an_unbiased_mean_and_the_likeliest_alone_do_not():
    law = torch.tensor([0.4, 0.2, *[0.01] * 40], dtype=torch.float64)
    scores = torch.tensor([1.0, 0.0, *[n % 4 == 0 for n in range(40)]])
    for tries in (1, 2, 5):
        designs = [rivals.Rivals.of(law, seed, 0, tries).design(tries) for seed in range(1500)]
        means = torch.tensor([sum(weight * scores[token] for token, weight in one.weights.items()) for one in designs])
        assert abs(means.mean() - 0.5) < 3.5 * means.std() / 1500**0.5
    assert designs[0].head.keys() == {0, 1} and abs(0.4 / 0.6 - 0.5) > 10 * means.std() / 1500**0.5
    assert len(collections.Counter(token for one in designs for token in one.draws)) == 40


def test_intervals_cover_the_enumerated_effect():
    pair, covered = toys.chain(tokens=["</s>", *"abcdefghijklmnopqrstuvwx"], spread=1), []
    for seed in range(8):
        trace = cftokens.generate("b", pair, temperature=1, seed=seed, max_new_tokens=3)
        for step in cftokens.explain(trace, scorer="regex:[a-h]$", budget=10**6).steps:
            effect = enumerated(trace, pair, step.step, lambda text: "a" <= text[-1:] <= "h")[2]
            covered.append(step.ci[0] - 1e-9 <= effect <= step.ci[1] + 1e-9)
    assert sum(covered) >= 0.9 * len(covered) > 18


def test_the_budget_holds_and_rivals_share_the_prefix():
    network, tokenizer = toys.tiny()
    trace = cftokens.generate("Tell me a story. " * 8, network, tokenizer, max_new_tokens=30)
    shapes = toys.passes(network)
    result = cftokens.explain(trace, scorer="length", budget=150)
    tried = [step for step in result.steps if step.effect is not None]
    assert 100 < result.tokens <= 150 and result.steps[: len(tried)] == tuple(tried) and len(tried) < 30
    assert max(rows for rows, length in shapes if length == 1) > 3
    assert all(rows == 1 for rows, length in shapes if length > 40)


@pytest.mark.parametrize(
    ("options", "reason"),
    [
        ({"temperature": 0}, "greedy"),
        ({"decoder": "power"}, "power"),
        ({"draft": "lookup", "accept": "rejection"}, "rejection"),
    ],
)
def test_a_text_that_no_race_wrote_is_refused(model, options, reason):
    with pytest.raises(cftokens.InputError, match=reason):
        cftokens.explain(cftokens.generate("Hi", model, max_new_tokens=3, **options), scorer="length")


def test_the_command_keeps_what_is_done_at_ctrl_c(cli):
    cli("generate Hi --model a --max-new-tokens 12")
    assert "Necessity" in cli("explain last --scorer length --html page.html").out
    assert "--answer" in cli("explain last --scorer number", status=2).err
    assert "did not write" in cli("explain last --scorer length --model b", status=2).err
    Path("s.py").write_text(
        "n = [0]\ndef f(text, _):\n n[0] += 1\n if n[0] > 6: raise KeyboardInterrupt\n return len(text)"
    )
    (found,) = cli("explain last --scorer s.py:f --json", status=130).json
    assert found["steps"][0]["effect"] is not None and found["steps"][-1]["effect"] is None


@pytest.mark.parametrize("pieces", [("Hi", ".\n"), ("Hi", ".", "!"), ("Hi", ".\n", "Q:")])
def test_text_that_is_added_at_the_end_does_not_bring_back_the_stop_string(pieces):
    model = toys.scripted(*pieces)
    factual = cftokens.generate("Go", model, stop="".join(pieces).removeprefix("Hi."), max_new_tokens=8)
    edited = cftokens.counterfactual(factual, model, replace=("$", " Bye"), regex=True).counterfactual
    assert factual.text == "Hi." and edited.text.startswith("Hi. Bye")
