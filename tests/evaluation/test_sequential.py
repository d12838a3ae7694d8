"""A sequential study stops when it knows, and makes no row twice."""

import json
import socket
import subprocess
import sys
import weakref
from pathlib import Path

import pytest
import torch
import toys

import cftokens
from cftokens.backends import residents
from cftokens.backends.transformers import weights
from cftokens.runs.run import Run

pytestmark = pytest.mark.filterwarnings("ignore:Outputs were cut off")
JOB = {"scorer": "regex:a", "max_new_tokens": 1, "temperature": 1, "batch_size": 256, "output": "e"}
STOP_EARLY = JOB | {"sequential": True}
EVAL = "eval p.json -o e --models a b --scorer regex:e --max-new-tokens 2 --samples 2 --sequential"


def arms(*chances):
    """Models that write `a` with these chances, and otherwise `b`."""
    models = {}
    for number, chance in enumerate(chances):
        p = torch.tensor([{"a": chance, "b": 1 - chance}.get(token, 0) for token in toys.CHAIN_TOKENS])
        models[f"m{number}"] = toys.chain(logits=p.clamp(min=1e-30).log().repeat(len(p), 1))
    return models


@pytest.fixture
def made(monkeypatch):
    """The file and the position of each row that was generated."""
    rows, append = [], Run.append

    def spy(run, position, trace):
        rows.append((run.file.path.stem, position))
        append(run, position, trace)

    monkeypatch.setattr(Run, "append", spy)
    return rows


def write_prompts(count):
    Path("p.json").write_text(json.dumps([{"prompt": f"Say {number}."} for number in range(count)]))


def test_it_stops_once_the_gate_is_decided_and_a_full_run_reuses_its_rows(made):
    prompts, models = toys.different_prompts(100), arms(0.9, 0.89)
    result = cftokens.evaluate(prompts, models, max_drop=0.12, samples=2, **STOP_EARLY)
    assert (result.stopped, result.passed, result.prompts, result.samples) == ("decided", True, 64, 1)
    assert result.confidence == pytest.approx(1 - 0.025 / 3) and "64 of the 200 texts" in result.stop_message
    assert len(made) == 2 * 64 == len(Path("e/scores.csv").read_bytes().splitlines()) - 1
    assert cftokens.evaluate(prompts, models, max_drop=0.12, samples=2, **STOP_EARLY) == result

    whole = cftokens.evaluate(prompts, models, max_drop=0.12, samples=2, **JOB)
    assert whole.stopped is None and len(made) == len(set(made)) == 2 * 200
    assert cftokens.evaluate(prompts, models, max_drop=0.12, samples=2, **STOP_EARLY) == result


def test_a_broken_arm_fails_in_the_first_round():
    result = cftokens.evaluate(toys.different_prompts(1000), arms(0.95, 0.05), max_drop=0.05, **STOP_EARLY)
    assert (result.stopped, result.gates[0].outcome, result.prompts) == ("decided", "worse", 32)


def test_a_margin_is_reached_by_every_pair():
    result = cftokens.evaluate(toys.different_prompts(200), arms(0.5, 0.55, 0.6), margin=0.17, **STOP_EARLY)
    assert (result.stopped, result.prompts) == ("margin", 64)
    assert all(pair.best[1][1] - pair.best[0] <= 0.17 for pair in result.pairs)


def test_it_stops_when_only_more_prompts_could_decide():
    result = cftokens.evaluate(toys.different_prompts(10), arms(0.9, 0.89), max_drop=0.05, samples=100, **STOP_EARLY)
    assert (result.stopped, result.samples, result.passed) == ("needs_prompts", 1, False)
    assert "only more prompts" in result.stop_message and "such prompts would" in result.gates[0].message


def test_fixed_prompts_count_only_once_all_have_been_run():
    job = STOP_EARLY | {"fixed_prompts": True, "samples": 16}
    part = cftokens.evaluate(toys.different_prompts(40), arms(0.9, 0.89), max_drop=0.5, **job)
    whole = cftokens.evaluate(toys.different_prompts(40), arms(0.9, 0.89), max_drop=0.06, **job)
    assert (part.prompts, part.fixed_prompts, part.passed) == (32, False, True)
    assert (whole.prompts, whole.samples, whole.fixed_prompts, whole.passed) == (40, 4, True, True)


def test_a_kl_gate_waits_for_every_prompt():
    result = cftokens.evaluate(toys.different_prompts(70), arms(0.9, 0.89), max_kl=100, **STOP_EARLY)
    assert (result.prompts, result.samples, result.passed) == (70, 1, True)


@pytest.mark.parametrize("gate", [{"max_kl": 1, "temperature": 0}, {"max_drop": 0.5, "scorer": "number"}])
def test_a_gate_with_nothing_to_measure_ends_the_study_at_once(gate):
    result = cftokens.evaluate(
        [{"prompt": prompt, "answer": 1} for prompt in toys.different_prompts(100)], arms(0.9, 0.8), **STOP_EARLY | gate
    )
    assert (result.stopped, result.prompts, result.passed) == ("undecidable", 32, False)


def test_greedy_arms_get_no_copies():
    models = [toys.chain(spread=1), toys.chain(spread=2)]
    result = cftokens.evaluate(
        toys.different_prompts(40), models, max_drop=0.01, fixed_prompts=True, **STOP_EARLY | {"temperature": 0}
    )
    assert (result.stopped, result.prompts, result.samples) == ("needs_prompts", 40, 1) and result.pairs[0].cross


def test_ctrl_c_leaves_the_last_finished_round_and_the_same_command_goes_on(cli, made, monkeypatch):
    write_prompts(40)
    append = Run.append

    def interrupting(run, position, trace):
        if len(made) == 2 * 32 + 3:
            raise KeyboardInterrupt
        append(run, position, trace)

    with monkeypatch.context() as patch:
        patch.setattr(Run, "append", interrupting)
        done = cli(f"{EVAL} --margin 0.001 --html page.html", status=130)
    stored = json.loads(Path("e/eval.json").read_bytes())
    assert (stored["stopped"], stored["prompts"]) == ("interrupted", 32)
    assert "Round 1 of at most 3. After 32 texts from each arm, b minus a:" in done.err
    assert "The whole study, of 80, would end in about" in done.err
    for shown in (" ".join(done.out.split()), Path("page.html").read_text("utf-8")):
        assert "stopped after 32 of the 80 texts" in shown and "98.75%" in shown

    assert cli(f"{EVAL} --margin 0.001 --json").json[0]["prompts"] == 40
    assert len(made) == len(set(made)) == 2 * 40


def test_two_workers_stop_at_the_same_round_and_write_each_row_once(folders):
    write_prompts(200)
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    launch = "-m accelerate.commands.launch --multi_gpu --num_processes 2"
    launch += f" --main_process_ip 127.0.0.1 --main_process_port {port}"
    job = "-m cftokens eval p.json -o e --scorer regex:e --max-new-tokens 2 --sequential --margin 0.16 --device cpu"
    command = [sys.executable, *launch.split(), *job.split(), "--json", "--models", folders["a"], folders["b"]]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    result = json.loads(done.stdout)
    assert (result["stopped"], result["prompts"]) == ("margin", 64)
    assert [len(list(cftokens.read_run(path))) for path in Path("e/runs").glob("*.jsonl")] == [64, 64]


@pytest.mark.parametrize(("share", "together"), [(0.3, 2), (0.6, 1)])
def test_arms_stay_loaded_if_they_fit_together(monkeypatch, share, together):
    models = [toys.saved(toys.tiny(), "first"), toys.saved(toys.perturbed(), "second")]
    loaded, in_memory, load = [], [], weights.load_weights

    def spy(*arguments):
        network, is_exact = load(*arguments)
        loaded.append(weakref.ref(network))
        in_memory.append(sum(reference() is not None for reference in loaded))
        return network, is_exact

    monkeypatch.setattr(weights, "load_weights", spy)
    monkeypatch.setattr(residents, "memory_share", lambda model: share)
    result = cftokens.evaluate(["Hi", "Go on."], models, margin=0.001, samples=4, fixed_prompts=True, **STOP_EARLY)
    assert (result.samples, max(in_memory)) == (4, together)
    assert len(loaded) == 3 if together == 2 else len(loaded) > 3


def test_a_small_model_takes_a_share_of_memory(model):
    assert 0 < residents.memory_share(model) < 1


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("--sequential", "nothing to decide"),
        ("--margin 0.1", "Add --sequential"),
        ("--sequential --margin 0", "more than 0"),
        ("--sequential --margin nan", "more than 0"),
    ],
)
def test_bad_options_are_refused_before_a_model_loads(cli, monkeypatch, options, message):
    write_prompts(2)
    monkeypatch.setattr(weights, "load_weights", None)
    assert message in cli(f"eval p.json -o e --models a b --scorer length {options}", status=2).err
    assert not Path("e").exists()
