"""The scorer of the recipe that runs a reply's code, taken from the page itself."""

import re
import sys
from pathlib import Path

import pytest
import toys

import cftokens

PAGE = (Path(__file__).parents[2] / "docs/recipes.md").read_text(encoding="utf-8")
SCORER = re.search(r"cat > run_tests.py <<'EOF'\n(.*?)\nEOF", PAGE, re.DOTALL)[1]
RIGHT = "def add(a, b):\n    return a + b\n"
TEST = "assert add(2, 3) == 5"


@pytest.fixture(scope="module")
def scorer():
    names = {}
    exec(SCORER, names)
    return names


@pytest.mark.parametrize(
    ("reply", "passes"),
    [
        (RIGHT, True),
        (f"Here it is:\n```python\n{RIGHT}```\nIt adds them.", True),
        (f"```\n{RIGHT}", True),
        (f"{RIGHT}open('left-over', 'w').close()", True),
        (RIGHT.replace("+", "-"), False),
        ("I would rather not.", False),
        ("raise SystemExit(0)", False),
    ],
)
def test_only_code_that_gets_through_its_tests_passes(scorer, reply, passes):
    assert scorer["passes"](reply, {"reply": reply, "test": TEST}) is passes
    assert not Path("left-over").exists()


def test_code_that_never_ends_fails(scorer, monkeypatch):
    monkeypatch.setitem(scorer, "SECONDS", 0.2)
    assert not scorer["finishes"]("while True: pass")


@pytest.mark.filterwarnings("ignore::cftokens.base.errors.Notice")
def test_an_evaluation_uses_it_and_refuses_a_sandbox_that_does_not_work():
    models = {"right": toys.scripted(RIGHT), "wrong": toys.scripted(RIGHT.replace("+", "*"))}
    job = {"scorer": "run_tests.py:passes", "samples": 1, "output": "e"}
    prompts = [{"prompt": "Add.", "test": TEST}]
    Path("run_tests.py").write_text(SCORER)
    assert [arm.mean for arm in cftokens.evaluate(prompts, models, **job).models] == [1, 0]
    Path("run_tests.py").write_text(
        SCORER.replace('[sys.executable, "-I", "-"]', repr([sys.executable, "-c", "1 / 0"]))
    )
    with pytest.raises(cftokens.InputError, match="cannot run a program"):
        cftokens.evaluate(prompts, models, **job)
