"""lm-evaluation-harness and Inspect themselves, on small local tasks."""

import json
from pathlib import Path

import inspect_ai
import lm_eval
import pytest
import torch
import toys
from inspect_ai.dataset import Sample
from inspect_ai.model import ModelOutput, ResponseSchema
from inspect_ai.scorer import includes
from inspect_ai.solver import generate, solver, use_tools
from inspect_ai.tool import tool
from inspect_ai.util import JSONSchema
from lm_eval.loggers import EvaluationTracker
from lm_eval.tasks import TaskManager

import cftokens
import cftokens.integrations.lm_eval
from cftokens.runs.seeds import sample_seed

RECORDS = [
    {"question": f"Tell me story {n}.", "choices": ["the sea", "a storm", "Lyra"], "label": n % 3, "answer": "e"}
    for n in range(4)
]
TASKS = {
    "sampled": {
        "output_type": "generate_until",
        "repeats": 2,
        "generation_kwargs": {"until": ["the"], "max_gen_toks": 8, "do_sample": True, "temperature": 0.9},
    },
    "greedy": {"output_type": "generate_until", "generation_kwargs": {"until": ["zz"], "max_gen_toks": 8}},
    "choice": {"output_type": "multiple_choice", "doc_to_choice": "choices", "doc_to_target": "label"},
    "rolling": {"output_type": "loglikelihood_rolling", "doc_to_target": "{{question * 12}}"},
}


def harness(model, arguments, *tasks, **options):
    """Each task's responses."""
    Path("data.json").write_text(json.dumps(RECORDS))
    data = {"dataset_path": "json", "dataset_kwargs": {"data_files": {"test": "data.json"}, "cache_dir": "cache"}}
    shared = data | {"test_split": "test", "doc_to_text": "question", "doc_to_target": "answer"}
    configs = [shared | TASKS[name] | {"task": name} for name in tasks]
    manager = TaskManager(include_defaults=False)
    found = lm_eval.simple_evaluate(
        model, arguments, configs, task_manager=manager, device="cpu", bootstrap_iters=0, **options
    )
    return {name: [sample["resps"] for sample in found["samples"][name]] for name in tasks}


def test_lm_eval_rows_have_seeds_of_their_own_and_two_runs_compare(folders):
    texts = {name: harness("cftokens", f"model={folders[name]},run={name}.jsonl,seed=3", "sampled") for name in "ab"}
    options = {"raw": True, "temperature": 0.9, "stop": "the", "max_new_tokens": 8}
    expected = [
        [
            [
                cftokens.generate(
                    record["question"], folders["a"], seed=sample_seed(3, f"sampled/{n}", k), **options
                ).text
                for k in (0, 1)
            ]
        ]
        for n, record in enumerate(RECORDS)
    ]
    assert texts["a"]["sampled"] == expected
    assert harness("cftokens", f"model={folders['a']},run=a.jsonl,seed=3", "sampled") == texts["a"]
    compared = cftokens.compare("a.jsonl", "b.jsonl", scorer="contains")
    assert (
        compared.rows == len(Path("a.jsonl").read_bytes().splitlines()) == 8 and compared.ci and not compared.warnings
    )
    assert cftokens.replay("a.jsonl").agreement == 1
    with pytest.raises(cftokens.InputError, match="another seed"):
        harness("cftokens", f"model={folders['a']},run=a.jsonl,seed=4", "sampled")


@pytest.mark.parametrize(("kind", "options"), [("gpt2", {}), ("llama", {"apply_chat_template": True})])
def test_lm_eval_scores_as_its_own_transformers_model_does(kind, options):
    folder, tasks = toys.saved(toys.tiny(kind, max_position_embeddings=96), "model"), ("choice", "rolling", "greedy")
    ours, theirs = (
        harness("cftokens", f"model={folder}", *tasks, **options),
        harness("hf", f"pretrained={folder}", *tasks, **options),
    )
    assert ours["greedy"] == theirs["greedy"]
    for name in ("choice", "rolling"):
        assert torch.allclose(torch.tensor(ours[name]), torch.tensor(theirs[name]), rtol=1e-4)


def inspected(folder, run, steps, **options):
    samples = [Sample(id=f"s{n}", input=record["question"], target="e") for n, record in enumerate(RECORDS)]
    task = inspect_ai.Task(samples, solver=steps, scorer=includes(), name="stories")
    (log,) = inspect_ai.eval(
        task, f"cftokens/{folder}", model_args={"run": run}, display="none", max_tokens=8, **options
    )
    assert log.status == "success", log.error
    return log


def test_inspect_rows_have_seeds_of_their_own_and_two_runs_compare(folders):
    logs = [inspected(folders[name], f"{name}.jsonl", generate(), epochs=2, seed=3) for name in "ab"]
    for sample in logs[0].samples:
        seed = sample_seed(3, f"stories/{sample.id}", sample.epoch - 1)
        assert (
            sample.output.completion == cftokens.generate(sample.input, folders["a"], seed=seed, max_new_tokens=8).reply
        )
    accuracies = [log.results.scores[0].metrics["accuracy"].value for log in logs]
    compared = cftokens.compare("a.jsonl", "b.jsonl", scorer="contains")
    assert (compared.rows, compared.difference) == (8, pytest.approx(accuracies[1] - accuracies[0]))


def test_inspects_response_schema_constrains_the_reply(folders):
    schema = ResponseSchema(name="flag", json_schema=JSONSchema(type="boolean"))
    log = inspected(folders["a"], "a.jsonl", generate(), response_schema=schema)
    assert {sample.output.completion for sample in log.samples} <= {"true", "false"}


@pytest.mark.parametrize("call", ['{"name":"ping"}', "<function=ping></function>"])
def test_inspect_calls_tools(call):
    """The model calls a tool after Q, and is done after R, with which the template ends a tool's result."""
    network, tokenizer = toys.tiny(
        tokenizer=toys.chain(tokens=["</s>", "Q", f"<tool_call>{call}</tool_call>", "R", "done"])[1]
    )
    tokenizer.chat_template = (
        "{{ (messages, tools) | string }}"  # the tokenizer drops all of this
        "{{ 'R' if messages[-1].content == 'pong' and messages[-2].tool_calls and tools"
        " and messages[-1].tool_call_id == messages[-2].tool_calls[0].id else 'Q' }}"
    )
    network.requires_grad_(False)
    for weight in network.model.layers.parameters():
        weight.zero_()
    network.model.embed_tokens.weight.copy_(torch.eye(5, 64))
    network.lm_head.weight.copy_(9 * torch.eye(5, 64)[[2, 0, 1, 0, 3]])
    network.lm_head.weight[0, 4] = 9

    @tool
    def ping():
        async def execute():
            """Answers."""
            return "pong"

        return execute

    log = inspected(
        toys.saved((network, tokenizer), Path("model").resolve()), "r.jsonl", [use_tools(ping()), generate()]
    )
    assert [message.text for message in log.samples[0].messages[-2:]] == ["pong", "done"]
    assert {"stories/s0", "stories/s0/1"} <= {row.id for row in cftokens.read_run("r.jsonl")}


def test_lm_eval_does_not_start_cuda_before_vllm_can_fork(model, monkeypatch):
    asked = []
    monkeypatch.setattr(torch.cuda, "is_available", lambda: asked.append("is CUDA there?"))
    cftokens.integrations.lm_eval.Model(model, device="cuda:0")
    assert not asked


def test_two_sample_files_of_lm_eval_are_gated(folders):
    Path("data.json").write_text(json.dumps(RECORDS))
    data = {"dataset_path": "json", "dataset_kwargs": {"data_files": {"test": "data.json"}, "cache_dir": "cache"}}
    shared = data | {"test_split": "test", "doc_to_text": "question", "doc_to_target": "answer"}
    first = {"function": "take_first"}
    filters = [
        {"name": "whole", "filter": [first]},
        {"name": "letter", "filter": [{"function": "regex", "regex_pattern": "(e)"}, first]},
    ]
    tasks = [
        shared | TASKS["greedy"] | {"task": "greedy", "filter_list": filters},
        shared | TASKS["choice"] | {"task": "choice"},
    ]
    totals = []
    for name in "ab":
        tracker = EvaluationTracker(output_path=name)
        found = lm_eval.simple_evaluate(
            "cftokens",
            f"model={folders[name]}",
            tasks,
            task_manager=TaskManager(include_defaults=False),
            device="cpu",
            bootstrap_iters=0,
            evaluation_tracker=tracker,
        )
        samples = found.pop("samples")
        tracker.save_results_aggregated(found, samples)
        for task in samples:
            tracker.save_results_samples(task, samples[task])
        totals.append(found["results"])
    for task, column, key in (("greedy", "letter", "exact_match,letter"), ("choice", "acc", "acc,none")):
        logs = [next(Path(name).rglob(f"samples_{task}_*.jsonl")) for name in "ab"]
        with pytest.raises(cftokens.InputError, match="several scores"):
            cftokens.compare(*logs)
        compared = cftokens.compare(*logs, score_column=column, max_drop=0.02, by="label")
        assert [compared.mean_a, compared.mean_b] == pytest.approx([own[task][key] for own in totals])
        assert compared.rows == 4 and not compared.passed and len(compared.groups) == 3
    with pytest.raises(cftokens.InputError, match="totals"):
        cftokens.compare(*(next(Path(name).rglob("results_*.json")) for name in "ab"))


@pytest.mark.parametrize("log_format", ["eval", "json"])
def test_two_logs_of_inspect_are_gated_and_an_error_counts_against_a_pass(log_format):
    def log(fails):
        @solver
        def answer():
            async def solve(state, generate):
                if fails(state.sample_id):
                    raise RuntimeError("The tool is down.")
                state.output = ModelOutput.from_content("none", "yes")
                return state

            return solve

        samples = [Sample(id=number, input=f"Is {number} a number?", target="yes") for number in range(1, 21)]
        task = inspect_ai.Task(samples, solver=answer(), scorer=includes(), epochs=2, fail_on_error=False)
        (written,) = inspect_ai.eval(task, model=None, display="none", log_format=log_format)
        return written.location

    sound, broken = log(lambda _: False), log(lambda number: number % 2)
    assert cftokens.compare(sound, sound, max_drop=0.2).passed
    compared = cftokens.compare(sound, broken, max_drop=0.2)
    assert (compared.rows, compared.unmatched, compared.difference) == (20, 20, 0)
    assert not compared.passed and "ended in an error" in compared.gates[0].message
