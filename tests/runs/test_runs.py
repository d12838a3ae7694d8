import errno
import json
import os
import re
import socket
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
import toys

import cftokens
from cftokens.backends.transformers import weights
from cftokens.backends.transformers.cpu.step import Step
from cftokens.base import progress
from cftokens.engine.arm import Arm
from cftokens.runs import plan
from cftokens.runs.run_file import RunFile

PROMPTS = [{"id": f"p{n}", "prompt": "Tell me a story. " * n + "Hi", "answer": "a"} for n in range(5)]
JOB = {"samples": 3, "max_new_tokens": 10, "stop": "e"}


def rows(path):
    return [(trace.id, trace.sample, trace.seed, trace.token_ids) for trace in cftokens.read_run(path)]


@pytest.fixture
def whole(folders):
    cftokens.run(PROMPTS, folders["a"], output="whole.jsonl", **JOB)
    return rows("whole.jsonl")


def test_no_result_depends_on_order_or_batch_size(folders, whole):
    assert [row[:2] for row in whole] == [(f"p{n}", sample) for n in range(5) for sample in range(3)]
    assert len({row[2] for row in whole}) == 15
    for size in (1, 4):
        cftokens.run(PROMPTS[::-1], folders["a"], output=f"{size}.jsonl", batch_size=size, **JOB)
        assert sorted(rows(f"{size}.jsonl")) == whole


@pytest.mark.parametrize(
    "options", [{}, {"coupling": "clock", "draft": "lookup"}, {"decoder": "power", "mcmc_steps": 2}]
)
def test_a_rows_seed_gives_its_text_and_the_run_replays(model, options):
    options = options | {"max_new_tokens": 8}
    cftokens.run(PROMPTS[:2], model, output="r.jsonl", samples=2, **options)
    *_, row = cftokens.read_run("r.jsonl")
    assert cftokens.generate(PROMPTS[1]["prompt"], model, seed=row.seed, **options).token_ids == row.token_ids
    replay = cftokens.replay("r.jsonl")
    assert (replay.traces, replay.agreement) == (4, 1)


def test_a_run_cut_anywhere_resumes(folders, whole):
    data = Path("whole.jsonl").read_bytes()
    line = data.index(b"\n")
    for cut in (0, 3, line, line + 1, line + 40, len(data) - 2):
        Path("cut.jsonl").write_bytes(data[:cut])
        summary = cftokens.run(PROMPTS, folders["a"], output="cut.jsonl", **JOB)
        assert rows("cut.jsonl") == whole
        assert summary.generated == 15 - data[: cut + 1].count(b"\n")


def test_a_full_disk_says_so_and_resumes(folders, whole, monkeypatch):
    def fill(self, slot, line):
        if self.done == 4:
            os.truncate(self.path, self.path.stat().st_size - 50)
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        note(self, slot, line)

    note = RunFile._note
    with monkeypatch.context() as patch, pytest.raises(cftokens.Error, match=r"No space.*resume"):
        patch.setattr(RunFile, "_note", fill)
        cftokens.run(PROMPTS, folders["a"], output="r.jsonl", **JOB)
    assert cftokens.run(PROMPTS, folders["a"], output="r.jsonl", **JOB).generated == 11
    assert rows("r.jsonl") == whole


@pytest.mark.parametrize(
    ("change", "named"),
    [
        ({"temperature": 1}, "`temperature=0.7`, not 1.0"),
        ({"seed": 1}, "`seed`"),
        ({"system": "Be brief."}, "`system`"),
        ({"prompts": PROMPTS[1:]}, "'p0', which the prompts now lack"),
        ({"prompts": [*PROMPTS[:4], {"id": "p4", "prompt": "Ho"}]}, "'p4' has changed"),
        ({"model": "{b}"}, "name differs"),
        ({"model": "{a}:4bit"}, "quantization differs"),
        ({"model": "{a}:bf16"}, "dtype differs"),
    ],
)
def test_another_job_on_an_existing_output_is_refused(folders, whole, change, named):
    before, job = Path("whole.jsonl").read_bytes(), {"prompts": PROMPTS, "model": "{a}", **JOB} | change
    with pytest.raises(cftokens.InputError, match=named):
        cftokens.run(output="whole.jsonl", **job | {"model": job["model"].format(**folders)})
    assert Path("whole.jsonl").read_bytes() == before


@pytest.mark.parametrize("content", ["my notes", '{"prompt": "Hi"}\n'])
def test_a_file_that_is_no_run_is_left_alone(folders, content):
    Path("mine.jsonl").write_text(content)
    with pytest.raises(cftokens.InputError, match="not a trace"):
        cftokens.run(PROMPTS, folders["a"], output="mine.jsonl")
    assert Path("mine.jsonl").read_text() == content


def test_more_samples_extend_a_run_and_fewer_keep_it(folders, whole):
    assert cftokens.run(PROMPTS, folders["a"], output="whole.jsonl", **JOB | {"samples": 4}).generated == 5
    assert cftokens.run(PROMPTS, folders["a"], output="whole.jsonl", **JOB).generated == 0
    assert [row for row in rows("whole.jsonl") if row[1] < 3] == whole and len(rows("whole.jsonl")) == 20


@pytest.mark.parametrize("shards", [("0/2", "1/2"), [f"{n}/7" for n in range(1, 8)]])
def test_shards_make_the_whole(folders, whole, shards):
    made = [cftokens.run(PROMPTS, folders["a"], output="r.jsonl", shard=shard, **JOB).generated for shard in shards]
    assert rows("r.jsonl") == whole and min(made) > 0


def test_a_second_writer_neither_corrupts_nor_repeats(folders, whole, monkeypatch):
    generate = plan.generate

    def overtaken(*arguments):
        monkeypatch.setattr(plan, "generate", generate)
        for number, result in enumerate(generate(*arguments)):
            if number == 2:
                cftokens.run(PROMPTS, folders["a"], output="r.jsonl", **JOB)
            yield result

    monkeypatch.setattr(plan, "generate", overtaken)
    cftokens.run(PROMPTS, folders["a"], output="r.jsonl", **JOB)
    assert rows("r.jsonl") == whole


def test_out_of_memory_shrinks_the_batch(folders, whole, monkeypatch):
    logits = Step.logits

    def cramped(self, stretches, directions):
        if len(stretches) > 4:
            raise RuntimeError("DefaultCPUAllocator: can't allocate memory")
        return logits(self, stretches, directions)

    monkeypatch.setattr(Step, "logits", cramped)
    with pytest.warns(UserWarning, match="Out of memory"):
        cftokens.run(PROMPTS, folders["a"], output="r.jsonl", **JOB)
    assert rows("r.jsonl") == whole


def test_a_prompt_that_is_too_long_is_named_before_any_work():
    with pytest.raises(cftokens.InputError, match=r"up to 159 tokens. These have more: 1 \(213\), 3 "):
        cftokens.run(["Hi", "#" * 200, "Ho", "#" * 300], toys.tiny("gpt2"), output="r.jsonl")
    assert not Path("r.jsonl").exists()


def test_two_processes_under_accelerate_make_the_same_run(folders, whole):
    Path("prompts.json").write_text(json.dumps(PROMPTS))
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    launch = "-m accelerate.commands.launch --multi_gpu --num_processes 2"
    launch += f" --main_process_ip 127.0.0.1 --main_process_port {port}"
    job = "-m cftokens run prompts.json -o r.jsonl --samples 3 --max-new-tokens 10 --stop e --device cpu --json --model"
    done = subprocess.run([sys.executable, *launch.split(), *job.split(), folders["a"]], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert sorted(json.loads(line)["generated"] for line in done.stdout.splitlines()) == [6, 9]
    assert rows("r.jsonl") == whole


def test_two_runs_are_compared_row_by_row(folders, whole):
    cftokens.run(PROMPTS[:4], folders["b"], output="b.jsonl", **JOB)
    pairs = list(zip(cftokens.read_run("whole.jsonl"), cftokens.read_run("b.jsonl"), strict=False))
    summary = cftokens.compare("whole.jsonl", "b.jsonl")
    assert (summary.rows, summary.unmatched) == (12, 3)
    assert summary.identical == pytest.approx(sum(a.text == b.text for a, b in pairs) / 12)


def test_eval_finds_no_difference_between_a_model_and_itself_and_scores_again_without_models(folders, monkeypatch):
    models = [folders["a"], folders["a"], folders["b"]]
    result = cftokens.evaluate(PROMPTS, models, scorer="length", output="e", **JOB)
    same, other, _ = result.pairs
    assert (same.difference, same.ci, same.identical, same.variance_ratio) == (0, (0, 0), 1, 0)
    assert other.identical < 1 and result.coupling == "clock"
    assert json.loads(Path("e/eval.json").read_text(encoding="utf-8")) == result.to_dict()
    assert Path("e/error.png").read_bytes().startswith(b"\x89PNG") and Path("e/scores.csv").stat().st_size

    monkeypatch.setattr(weights, "load_weights", None)
    monkeypatch.setattr(Arm, "__init__", None)
    again = cftokens.evaluate(
        PROMPTS, models, scorer="contains", judge=lambda a, b, _: len(a) - len(b), output="e", **JOB
    )
    texts = [trace.text for trace in cftokens.read_run(next(Path("e/runs").glob("*-b.jsonl")))]
    assert again.models[2].mean == pytest.approx(sum(bool(re.search(r"(?i)\ba\b", text)) for text in texts) / 15)
    assert again.pairs[0].judge.tie == 1


def test_rows_of_a_model_object_that_has_been_steered_since_are_not_reused():
    network, tokenizer = toys.tiny()
    cftokens.run(PROMPTS, network, tokenizer, output="r.jsonl", **JOB)
    assert cftokens.run(PROMPTS, network, tokenizer, output="r.jsonl", **JOB).generated == 0
    network.model.layers[0].register_forward_hook(lambda _, __, output: output + 1)
    with pytest.raises(cftokens.InputError, match="no longer"):
        cftokens.run(PROMPTS, network, tokenizer, output="r.jsonl", **JOB)


def test_time_left_is_worked_out_from_whole_batches(folders, monkeypatch, capsys):
    minutes = iter(range(0, 1000, 50))
    monkeypatch.setattr(progress, "time", SimpleNamespace(monotonic=lambda: 60 * next(minutes)))
    cftokens.run(PROMPTS, folders["a"], output="run.jsonl", batch_size=5, progress=True, **JOB)
    said = " ".join(capsys.readouterr().err.split())
    assert re.findall(r"(\d+) of 15, about (.*?) left", said) == [("5", "1 h 40 min"), ("10", "50 min")]
