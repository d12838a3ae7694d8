"""`run` and `eval` with a program."""

import json
import shlex
from pathlib import Path

import pytest
from programs import CONVERSATION, program

import cftokens
from cftokens import InputError
from cftokens.base.errors import Notice
from cftokens.episodes.folder import WorkingFolder
from cftokens.episodes.program import describe
from cftokens.options.names import LoadOptions
from cftokens.options.program import ProgramOptions

PROMPTS = [{"id": "p", "prompt": "Lyra", "answer": "secret"}, {"id": "q", "prompt": "Maeve", "answer": "secret"}]


def texts(path):
    return [(row.id, row.sample, row.text) for row in cftokens.read_run(path)]


def test_a_run_resumes_and_its_rows_do_not_depend_on_the_jobs(folders):
    job = {"program": program(CONVERSATION), "model": folders["a"]}
    cftokens.run(PROMPTS, output="whole.jsonl", samples=2, **job)
    cftokens.run(PROMPTS[:1], output="parts.jsonl", jobs=1, **job)
    with Path("parts.jsonl").open("a") as file:
        file.write('{"format":1,"prompt":"torn')
    assert cftokens.run(PROMPTS, output="parts.jsonl", samples=2, jobs=1, **job).generated == 3
    assert texts("parts.jsonl") == texts("whole.jsonl")
    assert len({text for _, _, text in texts("whole.jsonl")}) == 4
    assert "secret" not in Path("whole.jsonl").read_text()

    replayed = cftokens.replay("whole.jsonl")
    assert (replayed.traces, replayed.agreement, cftokens.replay("whole.jsonl#q/1#2").traces) == (12, 1, 1)
    assert cftokens.counterfactual("whole.jsonl#q/1", model=folders["a"], program=job["program"]).first_call is None
    with pytest.raises(InputError, match="Name one episode"):
        cftokens.counterfactual("whole.jsonl", output="edited.jsonl", program=job["program"])


def test_a_resume_is_refused_if_anything_that_decides_an_episode_has_changed(folders):
    Path("config.txt").write_text("old")
    agent = [*program("open('log.txt', 'a').write('ran'); ask(PROMPT); ask('More')"), "--config=config.txt", "log.txt"]
    job = {"program": agent, "model": folders["a"], "output": "run.jsonl", "in_place": True}
    for samples in (1, 2, 3):  # the file that it writes is no change
        assert cftokens.run(PROMPTS[:1], samples=samples, **job).generated == 1
    for change, said in [
        ({"program": [*agent, "--fast"]}, "another `program`"),
        ({"program": None, "in_place": None}, "made with `program`"),
        ({"model": folders["b"]}, "model's name differs"),
        ({"temperature": 0.7}, "another `temperature`"),
        ({"system": "Be kind."}, "another `system`"),
        ({"seed": 1}, "another `seed`"),
        ({"max_calls": 1}, "`max_calls`"),
        ({"prompts": [{"id": "p", "prompt": "Other"}]}, "has changed"),
    ]:
        with pytest.raises(InputError, match=f"Cannot resume.*{said}"):
            cftokens.run(**{"prompts": PROMPTS} | job | change)
    Path("config.txt").write_text("new")
    with pytest.raises(InputError, match=r"config\.txt, which `program` names, has changed"):
        cftokens.run(PROMPTS, **job)


def test_bad_studies_are_refused_before_a_program_runs(folders):
    agent = program(f"open({str(Path('ran').absolute())!r}, 'w')")
    job = {"prompts": PROMPTS, "models": [folders["a"]], "to_seed": 1, "scorer": "length", "output": "e"}
    for change, said in [
        ({"to_program": agent}, "Give every arm one"),
        ({"jobs": 2}, "none here"),
        ({"program": agent, "jobs": 0}, "from 1 to 256"),
        ({"program": agent, "dry_run": True}, "`limit=1`"),
        ({"program": agent, "prompts": [{"turns": ["Hi", "More"]}]}, "reads one text"),
    ]:
        with pytest.raises(InputError, match=said):
            cftokens.evaluate(**job | change)
    assert not Path("ran").exists()


def test_a_failed_program_scores_nothing_and_the_study_goes_on(folders):
    steady = program("ask(PROMPT); print('secret')")
    shaky = program("ask(PROMPT); print('secret'); assert PROMPT != 'Maeve', 'no such name'", "shaky.py")
    job = {"program": steady, "to_program": shaky, "scorer": "contains", "samples": 2, "output": "e"}
    with pytest.warns(Notice, match=r"(?s)failed twice in 2 of the episodes.*'q'.*status 1.*no such name"):
        result = cftokens.evaluate(PROMPTS, [folders["a"]], metric="pass^2", **job)
    assert [(model.mean, model.failed) for model in result.models] == [(1, 0), (0.5, 0.5)]
    assert [model.mean for model in result.metrics["pass^2"].models] == [1, 0.5]
    assert result.pairs[0].cross_reason == "the arms run different programs"
    assert "shaky.py" in result.models[1].changes[0]

    swapped = job | {"program": program("raise SystemExit(3)", "broken.py"), "output": "f", "max_drop": 0.99}
    with pytest.warns(Notice, match="made no call"):
        assert not cftokens.evaluate(PROMPTS, [folders["a"]], **swapped | {"scorer": lambda text, record: 1}).passed


def test_a_failed_program_loses_without_a_judge_and_shows_in_every_view(folders):
    steady = program("ask(PROMPT); print('short')")
    shaky = program("ask(PROMPT); print('much longer'); assert PROMPT != 'Maeve'", "shaky.py")
    judged = []

    def longer(a, b, record):
        judged.append(record["id"])
        return 1 if len(a) > len(b) else -1

    prompts = [prompt | {"kind": prompt["id"]} for prompt in PROMPTS]
    job = {"program": steady, "to_program": shaky, "samples": 1, "output": "e", "by": "kind", "markdown": "e.md"}
    with pytest.warns(Notice, match="failed twice in 1 of|status 1"):
        result = cftokens.evaluate(prompts, [folders["a"]], judge=longer, **job)
    assert set(judged) == {"p"}
    assert [(group.pairs[0].judge.win, group.pairs[0].judge.loss) for group in result.groups.values()] == [
        (1, 0),
        (0, 1),
    ]
    assert result.to_pandas()["failed"].tolist() == [False, False, False, True]
    assert "Failed" in Path("e.md").read_text()


def test_a_run_says_that_greedy_samples_are_copies(folders):
    with pytest.warns(Notice, match="samples of a prompt are copies"):
        cftokens.run(PROMPTS[:1], folders["a"], program=program("ask(PROMPT, temperature=0)"), samples=2, output="r")


def test_a_named_file_that_is_not_copied_must_not_change(folders):
    Path("notes.txt").write_text("old")
    agent = [*program("open(sys.argv[1], 'w').write('new'); ask(PROMPT)"), Path("notes.txt").absolute()]
    with pytest.raises(cftokens.Error, match=r"notes\.txt, which `program` names, changed while"):
        cftokens.run(PROMPTS[:1], folders["a"], program=agent, output="run.jsonl")


def test_the_files_of_a_shell_command_are_checked_apart_from_its_outputs():
    for name in ("agent.py", "in.txt", "errors.txt", "log.txt"):
        Path(name).touch()
    command = "sh -c 'cat in.txt|python agent.py 2>>errors.txt | tee -a log.txt'"
    assert set(describe(ProgramOptions(command), WorkingFolder(), LoadOptions()).named) == {"agent.py", "in.txt"}


def test_shards_make_the_rows_of_the_whole_run(folders):
    job = {"program": program("print(ascii(ask(PROMPT)))"), "model": folders["a"]}
    cftokens.run(PROMPTS, output="whole.jsonl", **job)
    assert [cftokens.run(PROMPTS, output="parts.jsonl", shard=f"{n}/2", **job).generated for n in (1, 0)] == [1, 1]
    assert texts("parts.jsonl") == texts("whole.jsonl")


def test_a_study_with_a_timeout_is_not_cross_scored(folders):
    agent = program("ask(PROMPT); time.sleep(600)")
    job = {"program": agent, "scorer": "length", "samples": 1, "output": "e", "program_timeout": 1}
    with pytest.warns(Notice, match="`program_timeout`"):
        (pair,) = cftokens.evaluate(PROMPTS[:1], [folders["a"]], to_temperature=1, **job).pairs
    assert pair.cross is None and "machine's speed" in pair.cross_reason


def test_a_study_with_an_abandoned_call_is_not_cross_scored(folders):
    job = {"program": program("ask(PROMPT)"), "scorer": "length", "samples": 1, "output": "e", "to_seed": 1}
    result = cftokens.evaluate(PROMPTS[:1], [folders["a"]], **job)
    assert (result.pairs[0].cross_reason, result.models[1].changes) == (None, ())
    run = next(Path("e/runs").glob("*.jsonl"))
    run.write_text(json.dumps(json.loads(run.read_text()) | {"abandoned": [0]}) + "\n")
    assert "did not wait" in cftokens.evaluate(PROMPTS[:1], [folders["a"]], **job).pairs[0].cross_reason


def test_a_sequential_study_of_a_program_stops_early(folders):
    prompts = [{"id": number, "prompt": f"Lyra {number}"} for number in range(100)]
    job = {"program": program("ask(PROMPT, max_tokens=2); print('done')"), "scorer": "regex:done", "output": "e"}
    result = cftokens.evaluate(prompts, [folders["a"]], to_system="Be kind.", sequential=True, max_drop=0.3, **job)
    assert (result.stopped, result.passed, result.prompts) == ("decided", True, 32)
    assert result.pairs[0].cross and result.pairs[0].kl > 0


def test_the_commands(cli):
    agent = shlex.join(program(CONVERSATION))
    recorded = cli("record Lyra --model a -o e.json --html e.html --json --program", agent).json[0]
    assert len(recorded["calls"]) == 3 and "Result 1" in Path("e.html").read_text()
    assert cli("replay e.json --json").json[0]["traces"] == 3
    assert "agent.py" in cli("counterfactual --trace e.json --to b", status=2).err
    assert "Give the episode's file" in cli("counterfactual --trace e.json#0 --program", agent, status=2).err
    assert "destroy an input" in cli("record Lyra --model a -o agent.py --program", agent, status=2).err

    changed = cli("counterfactual --trace e.json --to c --from-call 2 -o f.json --json --program", agent).json[0]
    assert (changed["first_call"], changed["factual"]) == (2, recorded)
    assert cli("compare e.json f.json --json").json[0]["first_call"] == 2
    assert "call 2" in cli("compare e.json f.json").out.lower()
    direct = cli("counterfactual Lyra --from a --to c --from-call 2 --json --program", agent).json[0]
    assert direct["counterfactual"]["text"] == changed["counterfactual"]["text"]
    edited = cli("counterfactual --trace e.json --json --program", agent, "--replace-input", "Result 1", "Sea").json[0]
    assert edited["counterfactual"]["calls"][2]["prompt"]["messages"][-1]["content"].startswith("Sea")

    explained = cli("explain e.json --scorer length --samples 2 --json --program", agent).json[0]
    assert sorted(call["call"] for call in explained["calls"]) == [0, 1, 2]
    Path("p.jsonl").write_text("\n".join(map(json.dumps, PROMPTS)))
    assert cli("run p.jsonl --model a -o r.jsonl --jobs 2 --json --program", agent).json[0]["rows"] == 2
    study = cli("eval p.jsonl --models a b --scorer length --samples 1 -o s --html s.html --json --program", agent)
    assert study.json[0]["pairs"][0]["cross"]

    crashing = shlex.join(program("ask(PROMPT); raise KeyError('city')", "crashing.py"))
    failed = cli("record --model a --program", crashing, stdin="Maeve", status=1)
    assert "KeyError: 'city'" in failed.out and "Episode: " in failed.err
