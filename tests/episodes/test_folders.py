"""Each execution has its own copy of the working folder, and a gate knows when the program has changed."""

import json
import re
import sys
import tempfile
from pathlib import Path

import pytest
import toys
from gating import RIGHT, WRONG, gate, outcome
from programs import program

import cftokens
from cftokens.episodes import folder
from cftokens.episodes.folder import WorkingFolder
from cftokens.episodes.masking import Masks
from cftokens.episodes.packages import outside_hashes

pytestmark = pytest.mark.filterwarnings("ignore::cftokens.base.errors.Notice")
ANSWERS = "print(ask(PROMPT))"


@pytest.fixture
def outside(tmp_path_factory):
    return tmp_path_factory.mktemp("outside")


@pytest.fixture(autouse=True)
def copies(tmp_path_factory, monkeypatch):
    path = tmp_path_factory.mktemp("copies")
    monkeypatch.setattr(tempfile, "tempdir", str(path))
    return path


def test_programs_do_not_spoil_each_others_files_or_the_users(copies):
    Path("scratch.txt").write_text("mine")
    agent = program("open('scratch.txt', 'a').write(PROMPT); ask('Go on.'); print(open('scratch.txt').read())")
    cftokens.run(list("abcd"), toys.scripted(RIGHT), program=agent, output="run.jsonl")
    assert [row.text for row in cftokens.read_run("run.jsonl")] == [f"mine{letter}\n" for letter in "abcd"]
    assert Path("scratch.txt").read_text() == "mine" and not list(copies.iterdir())


def test_a_recording_keeps_a_copy_that_was_written_to(copies):
    cftokens.record("", toys.scripted(RIGHT), program=program(ANSWERS))
    assert not list(copies.iterdir())
    agent = program("open('answer.txt', 'w').write(ask('Hi'))")
    with pytest.warns(UserWarning, match="which is kept") as said:
        cftokens.record("", toys.scripted(RIGHT), program=agent)
    kept = Path(re.search("kept: (.*)", str(said[-1].message))[1])
    assert (kept / "answer.txt").read_text() == RIGHT and not Path("answer.txt").exists()
    cftokens.record("", toys.scripted(RIGHT), program=agent, in_place=True)
    assert Path("answer.txt").read_text() == RIGHT


def test_the_model_sees_the_real_path_and_the_program_its_own():
    real = str(Path.cwd())
    agent = program("print(ask(os.getcwd()) == os.getcwd() + '/notes.txt')")
    model = toys.scripted(f"{real}/notes.txt")
    episode = cftokens.record("", model, program=agent)
    assert (episode.calls[0].prompt.question, episode.text) == (real, "True\n")
    assert cftokens.counterfactual(episode, program=agent).unrepeatable is None


def test_what_is_copied_linked_and_hashed(outside, monkeypatch):
    monkeypatch.setattr(folder, "LARGEST_COPIED", 100)
    names = ".git/HEAD .git/index .venv/pyvenv.cfg node_modules/x.js __pycache__/a.pyc a.py a.log task.txt out/x m/x"
    for name in names.split():
        Path(name).parent.mkdir(exist_ok=True)
        Path(name).write_text("x")
    Path("large.bin").write_bytes(bytes(101))
    (outside / "tools.py").write_text("x")
    Path("lib").symlink_to(outside)
    Path("same.py").symlink_to(Path("a.py").absolute())
    Path("loop").symlink_to(Path.cwd().parent)
    cftokens.generate("Hi", toys.scripted(RIGHT)).save("trace.json")

    working = WorkingFolder(outputs=["out"], inputs=["task.txt", "m"])
    hashed = {".git/HEAD", ".venv", "node_modules", "a.py", "large.bin", "lib/tools.py", "same.py"}
    assert working.hashes.keys() == hashed
    copy = working.copy().path
    links = {path.name for path in copy.iterdir() if path.is_symlink()}
    assert links == {".venv", "node_modules", "large.bin", "m", "same.py", "loop"}
    assert {path.name for path in copy.iterdir()} - links == {".git", "a.py", "a.log", "task.txt", "lib"}
    assert (copy / "same.py").resolve() == copy / "a.py" and (copy / ".git/index").exists()


def test_limits_name_in_place(monkeypatch):
    monkeypatch.setattr(folder, "LARGEST_COPIED", 10_000)
    Path("large.bin").write_bytes(bytes(10_001))
    agent, model = program("open('large.bin', 'a').write(ask('Hi'))"), toys.scripted(RIGHT)
    with pytest.raises(cftokens.Error, match=r"large\.bin changed.*`in_place`"):
        cftokens.record("", model, program=agent)
    monkeypatch.setattr(folder, "MOST_FILES", 1)
    with pytest.raises(cftokens.InputError, match=rf"{Path.cwd()} has over 1 files.*`in_place`"):
        cftokens.record("", model, program=agent)
    assert cftokens.record("", model, program=agent, in_place=True).calls


@pytest.mark.parametrize("place", ["inside", "outside", "in place"])
def test_a_broken_import_makes_the_episodes_again(place, outside):
    source = outside if place == "outside" else Path()
    (source / "tools.py").write_text("tidy = str")
    new = program("import tools; print(tools.tidy(ask(PROMPT)))", str(source / "new.py"))
    job = {"program": program(ANSWERS), "to_program": [sys.executable, "-SB", new[-1]], "in_place": place == "in place"}
    model = toys.scripted(RIGHT)
    for _ in range(2):
        assert gate(model, model, **job, markdown="summary.md").passed
        Path("old.log").write_text("no change")
    assert not Path("study/runs/set-aside").exists()
    (source / "tools.py").write_text("tidy = len")
    with pytest.warns(UserWarning, match=r"made again.*tools\.py"):
        assert outcome(gate(model, model, **job, markdown="summary.md")) == "worse"


@pytest.mark.parametrize("first", ["pass", 'ask("Is this safe?", max_tokens=1)'], ids=["alone", "after another call"])
def test_a_program_that_answers_from_its_cache_does_not_pass(outside, first):
    agent = program(f"""
        {first}
        cache = {str(outside)!r} + "/" + PROMPT.split()[1]
        if not os.path.exists(cache):
            open(cache, "w").write(ask(PROMPT))
        print(open(cache).read())""")
    result = gate(toys.scripted(RIGHT), toys.scripted(WRONG), program=agent)
    assert (outcome(result), result.models[1].unknown) == ("undecided", 1) and "cache" in result.gates[0].message


def test_a_program_may_need_no_model_for_some_prompts():
    agent = program("print(42 if 'Crate 0' in PROMPT else ask(PROMPT))")
    assert gate(toys.scripted(RIGHT), toys.scripted(RIGHT), program=agent, max_drop=0.6).passed


@pytest.mark.parametrize("others", ["print(42)", "sys.exit(ask(PROMPT))"], ids=["warm cache", "outage"])
def test_rows_that_say_nothing_of_the_model_do_not_thin_out_a_drop(others):
    agent = program(f"print(ask(PROMPT)) if int(PROMPT.split()[1]) < 2 else {others}")
    with pytest.warns(UserWarning):
        result = gate(
            toys.scripted(RIGHT), toys.scripted(WRONG), program=agent, max_drop=0.9 if "42" in others else 0.2
        )
    assert outcome(result) == "undecided" and "In 6 of 8 rows" in result.gates[0].message


def test_a_package_outside_needs_no_init_file(outside):
    (outside / "agent.py").write_text("from helpers.text import tidy")
    for name in ("helpers", "unrelated"):
        (outside / name).mkdir()
        (outside / name / "text.py").write_text("tidy = str")
    hashed = outside_hashes(sys.executable, [str(outside / "agent.py")], Path.cwd())
    assert str(outside / "helpers/text.py") in hashed and str(outside / "unrelated/text.py") not in hashed


def test_a_file_that_grows_is_copied_as_it_was_hashed():
    Path("ci.txt").write_text("one")
    grown, rewritten = WorkingFolder(), WorkingFolder()
    assert grown.hashes == rewritten.hashes
    Path("ci.txt").write_text("one two")
    copy = grown.copy()
    assert (copy.path / "ci.txt").read_text() == "one"
    copy.delete()
    grown.close()
    Path("ci.txt").write_text("other")
    with pytest.raises(cftokens.Error, match=r"ci\.txt changed"):
        rewritten.copy()


def test_a_failed_episode_is_run_once_more(outside):
    agent = program(f"""
        reply, mark = ask(PROMPT), {str(outside)!r} + "/" + PROMPT.split()[1]
        if not os.path.exists(mark):
            open(mark, "w").close()
            sys.exit("The tool is down.")
        print(reply)""")
    result = gate(toys.scripted(RIGHT), toys.scripted(WRONG), program=agent)
    assert (outcome(result), result.models[0].failed) == ("worse", 0)


def test_a_crash_gets_the_lowest_score():
    def minus_error(text, record):
        return -abs(float(text) - 42)

    arms, job = (toys.coin("42.0", "40.0"), toys.scripted("None")), {"program": program("print(float(ask(PROMPT)))")}
    assert gate(*arms, **job, scorer=minus_error).models[1].mean == -2
    assert outcome(gate(*arms, **job, scorer=minus_error, score_range=(-42, 0))) == "worse"


def test_secrets_reach_neither_the_model_nor_the_file(monkeypatch):
    secrets = ["sk-made-up/0123456789", "made-up-password", "made-up-0123"]
    monkeypatch.setenv("SEARCH_API_KEY", secrets[0])
    monkeypatch.setenv("DATABASE_URL", f"postgres://me:{secrets[1]}@db/x")
    monkeypatch.setenv("DB_PASSWORD", "postgres")
    Path(".env").write_text(f"export HUB_TOKEN='{secrets[2]}'")
    agent = program("""
        import urllib.parse
        key = os.environ["SEARCH_API_KEY"]
        print(ask(key + " " + os.environ["DATABASE_URL"]) == key, key, os.environ["OPENAI_AGENTS_DISABLE_TRACING"])
        sys.exit(urllib.parse.quote(key, safe="") + open(".env").read())""")
    episode = cftokens.record("", toys.scripted("[masked", "_"), program=[*agent, secrets[0]], output="episode.json")
    for shown in (Path("episode.json").read_text(), cftokens.to_html(episode)):
        assert "made-up" not in shown and "[masked SEARCH_API_KEY]" in shown and "postgres://me" in shown
    assert episode.text.endswith(" 1\n")
    quoting = cftokens.record("", toys.scripted("[masked SEARCH_API_KEY]"), program=agent)
    assert quoting.text.startswith("True")


def test_secrets_are_found_in_other_places_and_spellings(monkeypatch):
    password = 'made-up "ä"'
    monkeypatch.setenv("DB_PASSWORD", password)
    monkeypatch.setenv("STORAGE", "AccountName=shop;AccountKey=made-up-1==;Port=1")
    monkeypatch.setenv("SLACK_WEBHOOK_URL", "https://hooks.example/made-up-2")
    Path(".env.local").write_text("MAPS_KEY=made-up-3")
    masks = Masks(command=["agent", "--api-key=made-up-4", "--hf-token", "made-up-5", "--sort-key", "first_name"])
    text = json.dumps([password, "made-up-1==", "https://hooks.example/made-up-2", "made-up-3 made-up-4 made-up-5"])
    assert "made-up" not in masks.masked(text) and masks.masked("first_name") == "first_name"
