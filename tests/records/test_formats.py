"""Stored data keeps opening. The files in fixtures/ were written by releases, and are never written again."""

import json
import random
import shutil
from pathlib import Path

import pytest
import stored_work
import toys
from stored_work import fixture_model

import cftokens
from cftokens.base.serialization import to_data
from cftokens.records.upgrade import upgrade

FIXTURES = Path(__file__).parents[1] / "fixtures/format-1"
TRACES = ["step", "clock", "stream", "edited", "hindsight", "rejection", "power", "constrained"]


def fixture_study(output, samples=3):
    models = {"sharp": fixture_model(), "flat": fixture_model(0.5)}
    return cftokens.evaluate(
        ["a", "b", "ab"], models, output=output, scorer="length", samples=samples, max_new_tokens=6
    )


def crossed_study(output):
    options = {"prefill": "b", "repetition_penalty": 1.5, "to_presence_penalty": 0.5, "max_new_tokens": 6}
    return cftokens.evaluate(["a", "ab"], {"m": fixture_model()}, output=output, scorer="length", samples=3, **options)


def holds(now, stored):
    """Later releases may add fields."""
    if isinstance(stored, dict):
        return all(key in now and holds(now[key], value) for key, value in stored.items())
    return now == stored


@pytest.mark.parametrize("name", TRACES)
def test_a_stored_trace_opens_whole_and_replays(name):
    stored = json.loads((FIXTURES / f"{name}.json").read_text(encoding="utf-8"))
    trace, model = cftokens.Trace.load(FIXTURES / f"{name}.json"), fixture_model()
    assert holds(to_data(trace), stored)
    replay = cftokens.replay(trace, model, vocab_dir=FIXTURES / "vocab")
    assert replay.tokens > 3 and replay.agreement == 1
    again = cftokens.counterfactual(trace, model, vocab_dir=FIXTURES / "vocab").counterfactual
    assert [step.noise for step in again.steps] == pytest.approx([step.noise for step in trace.steps])


@pytest.mark.parametrize(
    ("stored", "parts"),
    [
        ({"text": "Hm.</think>Yes"}, ("Hm.", "Yes")),
        ({"reasoning": None, "reply": "<|channel>thought\nHm.<channel|>Yes"}, ("Hm.", "Yes")),
        ({"reasoning": None, "reply": "<think> tags"}, (None, "<think> tags")),
    ],
)
def test_a_stored_output_is_split_again_where_its_release_could_not(stored, parts):
    upgraded = upgrade(json.loads((FIXTURES / "step.json").read_bytes()) | stored)
    assert (upgraded["reasoning"], upgraded["reply"]) == parts and upgrade(upgraded) == upgraded


def test_a_stored_run_resumes_and_a_stored_vocabulary_grows():
    shutil.copytree(FIXTURES, "old")
    options = {"output": "old/run.jsonl", "samples": 3, "max_new_tokens": 6}
    assert cftokens.run(["a", "b"], fixture_model(), **options).generated == 2
    assert cftokens.replay("old/run.jsonl", fixture_model()).agreement == 1
    cftokens.build_vocab([fixture_model(), toys.byte_tokenizer()], vocab_dir="old/vocab")
    old, new = (json.loads((root / "vocab/token2id.json").read_text("utf-8")) for root in (FIXTURES, Path("old")))
    assert old.items() < new.items()


def test_a_stored_evaluation_scores_as_it_did_and_grows():
    shutil.copytree(FIXTURES / "eval", "old")
    stored, now = json.loads(Path("old/eval.json").read_bytes()), fixture_study("old").to_dict()
    for name in ("models", "pairs"):
        for then, again in zip(stored[name], now[name], strict=True):
            figures = {key: value for key, value in then.items() if isinstance(value, float | int | str)}
            if figures.pop("verdict", None):  # a sentence for people, whose words may change
                assert "independent runs" in again["verdict"]
            assert {key: again[key] for key in figures} == pytest.approx(figures)
    assert Path("old/runs/flat.jsonl").read_bytes() == (FIXTURES / "eval/runs/flat.jsonl").read_bytes()
    assert fixture_study("old", 4).to_dict() == fixture_study("new", 4).to_dict()
    assert cftokens.replay("old/runs/flat.jsonl", fixture_model(0.5)).agreement == 1


def test_a_stored_cross_scored_evaluation_needs_no_new_pass():
    shutil.copytree(FIXTURES / "crossed", "old")
    (stored,), (now,) = json.loads(Path("old/eval.json").read_bytes())["pairs"], crossed_study("old").pairs
    assert now.cross and (now.difference, now.kl) == pytest.approx((stored["difference"], stored["kl"]))
    assert Path("old/logprobs.jsonl").read_bytes() == (FIXTURES / "crossed/logprobs.jsonl").read_bytes()
    assert [cftokens.replay(run, fixture_model()).agreement for run in Path("old/runs").glob("*.jsonl")] == [1, 1]


def test_stored_conversations_and_their_edit_resume():
    shutil.copytree(FIXTURES / "work", "old")
    for name, job in {"turns": stored_work.conversations, "edited": stored_work.edited_run}.items():
        path = Path(f"old/{name}.jsonl")
        stored = [trace.token_ids for trace in cftokens.read_run(path)]
        path.write_bytes(b"".join(path.read_bytes().splitlines(keepends=True)[:-1]))
        assert job("old").generated == 1
        assert [trace.token_ids for trace in cftokens.read_run(path)] == stored


@pytest.mark.filterwarnings("ignore::cftokens.base.errors.Notice")
def test_stored_episodes_open_replay_and_resume():
    shutil.copytree(FIXTURES / "programs", "old")
    episode = cftokens.Episode.load("old/episode.json")
    assert holds(episode.to_dict(), json.loads(Path("old/episode.json").read_bytes()))
    assert cftokens.replay(episode, fixture_model()).agreement == 1
    again = stored_work.recorded_episode("old")
    assert [(call.seed, call.token_ids) for call in again.calls] == [(one.seed, one.token_ids) for one in episode.calls]

    path = Path("old/study/runs/flat.jsonl")
    stored = [row.text for row in cftokens.read_run(path)]
    path.write_bytes(b"".join(path.read_bytes().splitlines(keepends=True)[:-1]))
    assert stored_work.study_of_episodes("old").pairs[0].cross
    assert [row.text for row in cftokens.read_run(path)] == stored


@pytest.mark.filterwarnings("ignore::cftokens.base.errors.Notice")
def test_stored_verdicts_are_reported_until_a_judge_is_named():
    shutil.copytree(FIXTURES / "work", "old")
    (stored,) = json.loads(Path("old/judged/eval.json").read_bytes())["pairs"]
    for judge_model in (None, stored_work.judge_model()):
        (now,) = stored_work.judged_study("old", judge_model).pairs
        assert (now.judge.win, now.difference) == (stored["judge"]["win"], stored["difference"])


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"format": 2}, "Upgrade"),
        ({"noise_version": 2}, "Upgrade"),
        ({"seed": "42"}, "Expected `int`, got `str` - at `..seed`"),
        ({"token_ids": []}, "damaged"),
        ({"settings": {"temperature": -1}}, "damaged: `temperature`"),
        ({"model": {}}, "missing required field `label`"),
    ],
)
def test_a_newer_or_damaged_trace_is_refused(change, message):
    Path("t.json").write_text(json.dumps(json.loads((FIXTURES / "step.json").read_bytes()) | change))
    with pytest.raises(cftokens.InputError, match=message):
        cftokens.Trace.load("t.json")


@pytest.mark.filterwarnings("ignore::cftokens.base.errors.Notice")
def test_any_damage_ends_in_our_own_error_or_in_a_result():
    chance, model, refused = random.Random(0), cftokens.load(fixture_model()), 0
    for _ in range(300):
        node = data = json.loads((FIXTURES / f"{chance.choice(['edited', 'hindsight', 'clock'])}.json").read_bytes())
        while True:
            key = chance.choice(list(node) if isinstance(node, dict) else range(len(node)))
            if not (isinstance(node[key], dict | list) and node[key] and chance.random() < 0.8):
                break
            node = node[key]
        node[key] = chance.choice([None, -1, 0, 99, 1e300, "", "x", [], {}, True])
        Path("t.json").write_text(json.dumps(data))
        try:
            cftokens.to_html(cftokens.compare("t.json", FIXTURES / "step.json"))
            cftokens.replay("t.json", model)
        except cftokens.Error:
            refused += 1
    assert refused > 150


def test_a_failed_write_leaves_the_old_file(monkeypatch):
    def full(_):
        raise OSError(28, "No space left on device")

    Path("t.json").write_text("old")
    monkeypatch.setattr("os.fsync", full)
    with pytest.raises(cftokens.Error, match="No space"):
        cftokens.Trace.load(FIXTURES / "step.json").save("t.json")
    assert [(path.name, path.read_text()) for path in Path().iterdir()] == [("t.json", "old")]


def test_a_folder_with_a_history_keeps_its_rows_and_adds_a_line():
    stored = FIXTURES.with_name("format-2") / "eval"
    shutil.copytree(stored, "old")
    first, second = fixture_study("old").history
    assert [arm.mean for arm in first.arms] == [arm.mean for arm in second.arms]
    assert Path("old/runs/flat.jsonl").read_bytes() == (stored / "runs/flat.jsonl").read_bytes()
