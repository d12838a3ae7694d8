"""A run is resumed, or reused, only by the model that wrote it."""

import json
import shutil
from pathlib import Path
from unittest import mock

import huggingface_hub
import pytest
import toys

import cftokens
from cftokens.backends.transformers import hub
from cftokens.records import record

PROMPTS, JOB = ["Hi", "Tell me a story."], {"output": "r.jsonl", "max_new_tokens": 4, "device": "cpu"}


def alias(target):
    Path("vocab").mkdir(exist_ok=True)
    Path("vocab/models.json").write_text(json.dumps({"aliases": {"m": target}}))


@pytest.mark.parametrize(
    ("before", "after", "named"),
    [(":4bit", "", "quantization"), (":bf16", ":fp32", "dtype"), (":bf16", "", "dtype"), ("", ":8bit", "quantization")],
)
def test_a_finished_run_is_refused_and_an_arm_made_again_once_its_alias_has_moved(folders, before, after, named):
    study = {"scorer": "length", "samples": 1, **JOB, "output": "e"}
    alias(folders["a"] + before)
    cftokens.run(PROMPTS, "m", **JOB)
    cftokens.evaluate(PROMPTS, ["m", folders["b"]], **study)
    alias(folders["a"] + after)
    with pytest.raises(cftokens.InputError, match=f"{named} differs"):
        cftokens.run(PROMPTS, "m", **JOB)
    with pytest.warns(UserWarning, match=f"made again.*{named} differs"):
        cftokens.evaluate(PROMPTS, ["m", folders["b"]], **study)


@pytest.mark.parametrize("more", [{}, {"samples": 2}, {"prompts": [*PROMPTS, "Ho"]}], ids=str)
def test_an_edited_chat_template_is_refused(folders, more):
    shutil.copytree(folders["a"], "m")
    cftokens.run(PROMPTS, "m", **JOB)
    Path("m/chat_template.jinja").write_text("Be brief. " + toys.TEMPLATE)
    with pytest.raises(cftokens.InputError, match="chat template"):
        cftokens.run(**{"prompts": PROMPTS, "model": "m", **JOB} | more)


def test_other_stop_tokens_are_refused():
    network, tokenizer = toys.tiny()
    cftokens.run(PROMPTS, toys.saved((network, tokenizer), "m"), **JOB)
    network.generation_config.eos_token_id = [1, next(cftokens.read_run("r.jsonl")).token_ids[0]]
    network.generation_config.save_pretrained("m")
    with pytest.raises(cftokens.InputError, match="Cannot resume"):
        cftokens.run(PROMPTS, "m", samples=2, **JOB)


@pytest.mark.parametrize("name", ["a", "b"])
def test_a_hub_commit_blocks_a_resume_only_if_it_changed_the_model(folders, name, monkeypatch, tmp_path):
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    job, repository = JOB | {"cache_dir": tmp_path / "cache"}, Path("cache/models--org--m")
    for commit, source in (("1" * 40, "a"), ("2" * 40, name)):
        shutil.copytree(folders[source], repository / "snapshots" / commit)
    (repository / "snapshots" / ("2" * 40) / "README.md").write_text("New words.")
    cftokens.run(PROMPTS, "org/m@" + "1" * 40, **job)
    (repository / "refs").mkdir()
    (repository / "refs/main").write_text("2" * 40)
    if name == "b":
        with pytest.raises(cftokens.InputError, match="revision differs"):
            cftokens.run(PROMPTS, "org/m", samples=2, **job)
        return
    for generated in (2, 0):
        assert cftokens.run(PROMPTS, "org/m", samples=2, **job).generated == generated
    with mock.patch.object(huggingface_hub, "hf_hub_download", side_effect=AssertionError):
        assert cftokens.generate("Hi", "org/m", max_new_tokens=1, device="cpu", cache_dir=job["cache_dir"]).steps


def test_local_weights_are_hashed_once_while_they_stay_the_same():
    folder = toys.saved(toys.tiny(), "m")
    before = hub._fingerprint.cache_info().misses
    for _ in range(3):
        cftokens.generate("Hi", folder, max_new_tokens=1)
    assert hub._fingerprint.cache_info().misses == before + 1


def test_resuming_builds_one_trace_however_many_rows_there_are(folders):
    cftokens.run(PROMPTS, folders["a"], samples=10, **JOB)
    with mock.patch.object(record, "parse_stored", wraps=record.parse_stored) as parse:
        assert cftokens.run(PROMPTS, folders["a"], samples=10, **JOB).rows == 20
    assert parse.call_count == 1


def test_the_final_sort_keeps_the_mode_and_each_row_once_and_leaves_nothing(folders):
    cftokens.run(PROMPTS, folders["a"], **JOB)
    path, whole = Path("r.jsonl"), Path("r.jsonl").read_bytes()
    path.write_bytes(whole.splitlines(keepends=True)[1] + whole)
    path.chmod(0o600)
    Path(".r.jsonl.tmp").write_text("what a killed sort left")
    cftokens.run(PROMPTS, folders["a"], **JOB)
    assert (path.read_bytes(), path.stat().st_mode & 0o777, list(Path().glob("*.tmp"))) == (whole, 0o600, [])
