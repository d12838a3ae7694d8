"""A stored row stands for a model only while that model is the same."""

import json
import os
import shutil
from pathlib import Path
from unittest import mock

import huggingface_hub
import pytest
import toys
from gating import CRATES, RIGHT, WRONG, gate, outcome

import cftokens
from cftokens.base import hashes
from cftokens.runs.run import Run

NIGHTLY = "eval task.json --models ./base ./latest --scorer number --samples 1 --max-drop 0.5 -o study"


def set_aside():
    return sorted(Path("study/runs").glob("set-aside/*"))


@pytest.fixture
def nights():
    Path("task.json").write_text(json.dumps(CRATES))
    for name in ("base", "latest"):
        toys.saved(toys.sayer(RIGHT), name)


def test_one_command_runs_night_after_night(cli, nights):
    cli(NIGHTLY)
    baseline, first_rows = Path("study/runs/base.jsonl").read_bytes(), Path("study/runs/latest.jsonl").read_bytes()
    toys.saved(toys.sayer(WRONG), "latest")
    assert "8 rows" in cli(f"{NIGHTLY} --dry-run").out and not set_aside()
    assert "The arm ./latest is made again" in cli(NIGHTLY, status=3).err
    assert [path.read_bytes() for path in set_aside()] == [first_rows]

    shutil.rmtree("latest")
    assert "./latest is gone" in cli(NIGHTLY, status=2).err
    assert Path("study/runs/base.jsonl").read_bytes() == baseline and len(set_aside()) == 1
    cli(NIGHTLY.replace("--max-drop 0.5", ""))  # without a gate, its rows can still be scored


def test_an_unchanged_study_makes_no_row_and_hashes_no_weights(nights):
    gate("./base", "./latest")
    with (
        mock.patch.object(Run, "append", side_effect=AssertionError),
        mock.patch.object(hashes, "_read_and_hash", wraps=hashes._read_and_hash) as read,
    ):
        assert gate("./base", "./latest").passed
    assert not [call for call in read.call_args_list if call.args[0].suffix == ".safetensors"]


def test_one_changed_byte_of_the_weights_is_seen():
    wide = toys.tiny(intermediate_size=8192)  # a file so large that `revision` takes only samples of it
    job = {"scorer": "regex:.", "max_new_tokens": 1}
    trace = cftokens.generate("Hi", toys.saved(wide, "latest"), max_new_tokens=2)
    gate(toys.sayer(RIGHT), "./latest", **job)
    cftokens.run(["Hi"], "./latest", max_new_tokens=1, output="run.jsonl")

    path = Path("latest/model.safetensors")
    status, data = path.stat(), bytearray(path.read_bytes())
    data[500 * (len(data) // 1024) + 5000] ^= 1
    path.write_bytes(data)
    os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))
    assert cftokens.load("./latest").info.revision == trace.model.revision

    gate(toys.sayer(RIGHT), "./latest", **job)
    assert [path.name[0] for path in set_aside()] == ["b"]
    with pytest.raises(cftokens.InputError, match=r"Cannot resume.*weights"):
        cftokens.run(["Hi"], "./latest", max_new_tokens=1, output="run.jsonl")
    with pytest.raises(cftokens.InputError, match="did not write this trace"):
        cftokens.explain(trace, scorer="length")


def test_one_changed_weight_of_an_object_is_seen():
    first, second = toys.sayer(RIGHT), toys.sayer(RIGHT)
    gate(first, second)
    second[0].lm_head.weight.data[7, 7] += 1e-3
    gate(first, second)
    assert [path.name[0] for path in set_aside()] == ["b"]


def test_an_objects_template_is_seen_to_change_in_later_turns():
    first, second = toys.sayer(RIGHT), toys.sayer(RIGHT)
    gate(first, second)
    second[1].chat_template += "{% if messages|length > 1 %}!{% endif %}"
    gate(first, second)
    assert [path.name[0] for path in set_aside()] == ["b"]


def test_only_a_gate_makes_rows_again_that_lack_the_whole_hash(nights):
    gate("./base", "./latest")
    path = Path("study/runs/b.jsonl")
    rows = [json.loads(line) for line in path.read_text().splitlines()]
    del rows[3]["model"]["content_hash"]
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    gate("./base", "./latest", max_drop=None)
    assert not set_aside()
    gate("./base", "./latest")
    assert len(set_aside()) == 1


def test_a_command_that_is_refused_moves_nothing(nights):
    gate("./base", "./latest")
    toys.saved(toys.sayer(WRONG), "base")
    with pytest.raises(cftokens.InputError, match="no column"):
        gate("./base", "./latest", by="mistyped")
    assert not set_aside()


def push(name, commit, reply):
    repository = Path(f"hub/models--acme--{name}")
    toys.saved(toys.sayer(reply), repository / "snapshots" / (40 * commit))
    (repository / "refs").mkdir(exist_ok=True)
    (repository / "refs/main").write_text(40 * commit)


def test_a_hub_name_stands_for_todays_commit(monkeypatch, tmp_path):
    def tonight():
        return outcome(gate("acme/base", "acme/new", cache_dir=tmp_path / "hub"))

    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    push("base", "a", RIGHT), push("new", "b", RIGHT)
    assert tonight() == "passed"
    push("new", "c", RIGHT)
    assert tonight() == "passed" and not set_aside()
    push("new", "d", WRONG)
    assert tonight() == "worse"

    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", False)
    monkeypatch.setattr(huggingface_hub, "model_info", mock.Mock(side_effect=ConnectionError("no route")))
    monkeypatch.setattr(huggingface_hub, "hf_hub_download", mock.Mock(side_effect=ConnectionError("no route")))
    with pytest.raises(cftokens.InputError, match=r"today's commit of acme/base.*HF_HUB_OFFLINE"):
        tonight()


def test_rows_whose_prompts_were_read_in_another_way_are_not_extended():
    records = [{"question": f"Planet {n}?", "opa": "Venus", "opb": "Mars", "answer": "A"} for n in range(8)]
    model = toys.scripted("A")
    gate(model, model, records[:2], scorer="choice", template="{question}")
    with pytest.raises(cftokens.InputError, match=r"has changed \(`prune`"):
        gate(model, model, records, scorer="choice")
    gate(model, model, records, scorer="choice", prune=True)
    assert all("Venus" in row.prompt.text for row in cftokens.read_run("study/runs/a.jsonl"))
