"""--by, --metric, --markdown, scores.csv and to_pandas(), on models that write one digit."""

import csv
import json
import pickle
import sys
from pathlib import Path

import numpy as np
import pytest
import toys
from made_up import outcomes_of

import cftokens
from cftokens.base.errors import InputError, Note
from cftokens.datasets.items import Item
from cftokens.engine.session import session
from cftokens.evaluation.groups import groups_of
from cftokens.evaluation.intervals import ALPHA
from cftokens.evaluation.metrics import SampleMetric
from cftokens.evaluation.summary import figures

pytestmark = pytest.mark.filterwarnings("ignore:Outputs were cut off")
TOKENS = ["</s>", "<end>", "1", "2", "3", "b"]
PROMPTS = [
    {
        "id": f"p{n}",
        "prompt": "b",
        "answer": 1 + n % 2,
        "kind": "even" if n % 2 else "odd",
        "score": f"={n}",
        "tags": [n],
    }
    for n in range(10)
]
OPTIONS = {"scorer": "number", "samples": 4, "max_new_tokens": 1, "temperature": 1.0}


def is_three(text, record):
    return text == "3"


@pytest.fixture(scope="module")
def models():
    return {"a": toys.chain(0, TOKENS), "b": toys.chain(1, TOKENS)}


@pytest.fixture(scope="module")
def study(models, tmp_path_factory):
    folder = tmp_path_factory.mktemp("study")
    metrics = ["pass@2", "pass^2", "maj@3", "maj@1", "length", is_three]
    with pytest.warns(match="cut off"):
        return cftokens.evaluate(PROMPTS, models, output=folder, by=" Kind", metric=metrics, **OPTIONS), folder


def test_a_group_has_the_figures_of_a_study_of_its_prompts_alone(study, models):
    evaluation, _ = study
    assert list(evaluation.groups) == ["even", "odd"]
    alone = cftokens.evaluate(PROMPTS[1::2], models, output="even", metric="maj@3", **OPTIONS)
    group, data = evaluation.to_dict()["groups"]["even"], alone.to_dict()
    assert group["prompts"] == 5
    for field in ("mean", "ci"):
        assert [model[field] for model in group["models"]] == [model[field] for model in data["models"]]
    for field in ("difference", "ci", "ci_fixed", "cross", "clear"):
        assert group["pairs"][0][field] == data["pairs"][0][field]
    assert group["metrics"]["maj@3"] == data["metrics"]["maj@3"]


def test_the_metrics_are_those_of_the_rows(study):
    evaluation, _ = study
    frame = evaluation.to_pandas()
    right = frame.groupby(["model", "id"])["score"].sum()
    expected = {
        "pass@2": (1 - (4 - right) * (3 - right) / 12).groupby("model").mean(),
        "pass^2": (right * (right - 1) / 12).groupby("model").mean(),
        "maj@1": frame.groupby("model")["score"].mean(),
        "is_three": (frame["text"] == "3").groupby(frame["model"]).mean(),
        "length": frame["text"].str.len().groupby(frame["model"]).mean(),
    }
    for name, means in expected.items():
        metric = evaluation.metrics[name]
        assert [model.mean for model in metric.models] == pytest.approx(list(means)), name
        assert list(frame.groupby("model")[name].mean()) == pytest.approx(list(means)), name
        assert metric.pairs[0].ci[0] < means["b"] - means["a"] < metric.pairs[0].ci[1]
    assert evaluation.metrics["is_three"].pairs[0].cross
    assert evaluation.metrics["pass@2"].pairs[0].cross is None


def test_the_sheet_and_the_frame_have_the_files_columns_and_the_extracted_answer(study):
    evaluation, folder = study
    with (folder / "scores.csv").open(encoding="utf-8-sig", newline="") as file:
        rows = list(csv.DictReader(file))
    frame = pickle.loads(pickle.dumps(evaluation)).to_pandas()
    assert list(rows[0]) == list(frame.columns)
    assert list(rows[0])[:7] == ["model", "id", "sample", "score", "text", "extracted_answer", "cut_off"]
    assert list(rows[0])[-5:] == ["prompt", "answer", "kind", "file_score", "tags"]
    assert (len(rows), rows[4]["id"], rows[4]["file_score"], rows[4]["tags"]) == (80, "p1", "'=1", "[1]")
    assert (frame["file_score"][4], frame["tags"][4]) == ("=1", [1])
    for row in rows:
        assert row["extracted_answer"] == (row["text"] if row["text"].isdigit() else "")
        assert row["cut_off"] == str(bool(row["text"]))
    assert json.loads((folder / "eval.json").read_text()) == evaluation.to_dict()


def test_a_run_gives_a_frame_and_can_score_it(models, monkeypatch):
    options = {"output": "run.jsonl", "max_new_tokens": 1, "temperature": 1.0}
    cftokens.run(PROMPTS, models["a"], samples=3, **options)
    summary = cftokens.run(PROMPTS, models["a"], samples=2, limit=6, **options)
    assert list(summary.to_dict()) == ["path", "total", "rows", "generated", "seconds", "left_out"]
    assert (len(summary.to_pandas()), list(summary.to_pandas()["kind"][:3])) == (12, ["odd", "odd", "even"])
    frame = summary.to_pandas(scorer="number")
    assert list(frame["score"]) == list(frame["text"] == frame["answer"].astype(str))
    assert set(frame["extracted_answer"].dropna()) == set(frame["text"]) - {"", "b"}

    other = cftokens.counterfactual("run.jsonl", models["b"], output="other.jsonl").to_pandas()
    assert (len(other), set(other["prompt"])) == (30, {"b"})
    monkeypatch.setitem(sys.modules, "pandas", None)
    with pytest.raises(InputError, match="pip install pandas"):
        summary.to_pandas()


def test_a_sequential_study_starts_at_the_largest_k_and_gives_groups_its_level(models):
    prompts = [{"prompt": text, "answer": 1, "half": n // 40} for n, text in enumerate(toys.different_prompts(80))]
    options = OPTIONS | {"sequential": True, "margin": 0.9, "no_cross": True, "by": "half"}
    evaluation = cftokens.evaluate(prompts, models, output="e", metric=["pass@2", "maj@3"], **options)
    assert (evaluation.prompts, evaluation.samples, len(evaluation.to_pandas())) == (32, 3, 2 * 32 * 3)
    assert sum(group.prompts for group in evaluation.groups.values()) == 32
    assert evaluation.alpha < ALPHA
    for found in (evaluation.groups["0"], evaluation.metrics["maj@3"]):
        (pair,) = found.pairs
        assert pair.ci == pair.estimate.interval(evaluation.alpha) != pair.estimate.interval(ALPHA)


@pytest.mark.parametrize(("prompts", "broken"), [(10, 0.1), (30, 0.05), (100, 0.3)])
def test_the_interval_of_pass_at_k_covers_the_truth_when_a_few_prompts_break(prompts, broken):
    chance, metric, misses = np.random.default_rng(0), SampleMetric.named("pass@3"), 0
    truth = -broken * (1 - 0.4**3)
    for _ in range(100):
        a = chance.random((prompts, 4)) < 0.6
        b = a & (chance.random((prompts, 1)) >= broken)
        outcomes = outcomes_of(*metric.values(np.array([a, b], dtype=float), None)[..., None])
        low, high = figures([outcomes], ALPHA)[0].pairs[0].ci
        misses += not low <= truth <= high
    assert misses <= 5


def test_groups_are_read_as_people_write_them():
    cells = ["Level 10", "level 2 ", 3.0, "3", None, "", "Level 2", ["x", "3"], '["x"]', -1]
    items = [Item(n, "", fields={"Topic ": cell}) for n, cell in enumerate(cells)] + [Item(10, "")]
    with pytest.warns(Note, match="only in letter case"):
        groups = groups_of(items, "topic")
    expected = {"-1": [9], "3": [2, 3, 7], "level 2": [1, 6], "Level 10": [0], "x": [7, 8], "(blank)": [4, 5, 10]}
    assert list(groups.items()) == list(expected.items())


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"by": "knid"}, "no column 'knid'. Choose one of 'id', 'prompt', 'answer', 'kind'"),
        ({"by": "id", "prompts": [{"id": n, "prompt": "b", "answer": 1} for n in range(1001)]}, "limit is 1,000"),
        ({"by": "more", "prompts": [{"prompt": "b", "answer": 1, "more": {"a": 1}}]}, "cannot make a group"),
        ({"metric": "pass@20", "samples": 10}, "needs 20 samples of each prompt, and `samples` is 10"),
        ({"metric": "pass@5", "dry_run": True}, "needs 5 samples"),
        ({"metric": "accuracy"}, "no metric called 'accuracy'. Use pass@K"),
        ({"metric": "choice"}, "`metric` choice: Prompt 'p0' has the answer 1"),
        ({"metric": "nowhere:score"}, "Cannot import nowhere"),
        ({"metric": "maj@2", "scorer": "contains"}, "this `scorer` extracts none"),
        ({"metric": "pass@2", "scorer": None, "judge": lambda a, b, record: 0}, "needs a `scorer`"),
        ({"metric": [lambda text, record: 0, lambda text, record: 1]}, "Two metrics are called <lambda>"),
        ({"markdown": "."}, "folder"),
    ],
)
def test_bad_input_is_refused_before_a_model_loads(folders, monkeypatch, options, message):
    monkeypatch.setattr(type(session.pool), "get", lambda *_, **__: pytest.fail("a model was loaded"))
    with pytest.raises(InputError, match=message):
        cftokens.evaluate(**{"prompts": PROMPTS, **OPTIONS, **options}, models=[folders["a"], folders["b"]], output="e")


def test_the_command_takes_them_all(cli):
    Path("p.csv").write_text("prompt;answer;Kind\nHi;1;x\nHo;2;y\n")
    command = "eval p.csv --models a b --scorer number --samples 2 --max-new-tokens 3 -o e --by kind --metric pass@2"
    shown = cli(f"{command} --metric length --markdown summary.md").out
    summary = Path("summary.md").read_text(encoding="utf-8")
    for words in ("By kind", "Further metrics", "pass@2 is the chance that at least one of 2 samples is right."):
        assert words in shown
        assert words in summary
    assert "would destroy an input" in cli(f"{command} --markdown p.csv", status=2).err
