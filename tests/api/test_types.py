"""What a user's type checker knows of the package."""

import subprocess
import sys
import typing
from pathlib import Path

import pytest

import cftokens
from cftokens.api import keywords
from cftokens.evaluation.arms import VARYING
from cftokens.evaluation.compare_options import CompareOptions
from cftokens.evaluation.gates import GateOptions
from cftokens.options.chat import ChatOptions
from cftokens.options.edits import EditOptions
from cftokens.options.names import LoadOptions
from cftokens.options.program import CallOptions, ProgramOptions
from cftokens.options.prompt_file import FileOptions
from cftokens.options.settings import Settings

ROOT = Path(__file__).parents[2]
GENERATING = (LoadOptions, Settings, ChatOptions)
OPTIONS = {
    "load": (LoadOptions,),
    "generate": GENERATING,
    "observe": GENERATING,
    "counterfactual": (*GENERATING, EditOptions, ProgramOptions, CallOptions),
    "record": (*GENERATING, ProgramOptions),
    "explain": (LoadOptions, ProgramOptions),
    "run": (*GENERATING, ProgramOptions, FileOptions),
    "compare": (FileOptions, CompareOptions),
    "evaluate": (*GENERATING, ProgramOptions, FileOptions, GateOptions),
}

PROGRAM = """
import cftokens

story = cftokens.generate("Hi", "smol", seed=1, temperature=1, stop=["."], system="Be brief.")
what_if = cftokens.counterfactual(story, model="smol:4bit", replace=("a", "b"), whole_word=True)
print(what_if.counterfactual.text.upper(), cftokens.compare(story, story).edit_distance)
print(cftokens.counterfactual("run.jsonl", output="edited.jsonl").left_out)
study = cftokens.evaluate("p.csv", ["a", "b"], output="e", scorer="exact", max_drop=0.1, to_top_k=3)

cftokens.generate("Hi", temprature=1)  # wrong
cftokens.generate("Hi", top_k="many")  # wrong
cftokens.genrate("Hi")  # wrong
cftokens.run("p.csv", output="r.jsonl", limit="all")  # wrong
cftokens.evaluate("p.csv", output="e", to_sytem="x")  # wrong
cftokens.Chat("smol", seed="one")  # wrong
cftokens.replay(story, devise="cpu")  # wrong
cftokens.counterfactual(story, max_tokens=3)  # wrong
story.txt  # wrong
what_if.divergence  # wrong
cftokens.counterfactual("run.jsonl", output="edited.jsonl").factual  # wrong
cftokens.compare(story, story).distance  # wrong
cftokens.replay(story).agrees  # wrong
study.pairs[0].diference  # wrong
cftokens.explain(story, scorer="number").steps[0].efect  # wrong
"""


@pytest.mark.parametrize("name", OPTIONS)
def test_a_function_declares_just_the_options_that_it_takes(name):
    hints = typing.get_type_hints(getattr(cftokens, name))
    typed = set(typing.get_type_hints(typing.get_args(hints["options"])[0]))
    declared = {option for kind in OPTIONS[name] for option, one in kind.declared().items() if one.group != "internal"}
    if name in ("record", "counterfactual"):
        declared.remove("jobs")  # they run one program
    if name == "evaluate":
        declared |= {f"to_{option}" for option in VARYING}
    if name == "counterfactual":
        declared |= {f"to_{option}" for option in (*VARYING, "prompt") if option not in ("template", "shots")}
    assert typed == declared - hints.keys()


def test_a_keyword_has_the_type_of_its_option():
    typed = typing.get_type_hints(keywords.EvaluateKeywords) | typing.get_type_hints(keywords.CounterfactualKeywords)
    for kind in (*OPTIONS["evaluate"], EditOptions):
        for name, option in kind.declared().items():
            if name in typed and option.kind in (int, float, bool, str) and typed[name] is not typing.Any:
                assert option.kind in typing.get_args(typed[name]), name
                assert typed.get(f"to_{name}", typed[name]) == typed[name], name


def test_mypy_finds_each_mistake_and_nothing_else(tmp_path):
    program = tmp_path / "program.py"
    program.write_text(PROGRAM)
    done = subprocess.run([sys.executable, "-m", "mypy", program], cwd=ROOT, capture_output=True, text=True)
    found = {int(line.split(":")[1]) for line in done.stdout.splitlines() if ": error:" in line}
    assert found == {number for number, line in enumerate(PROGRAM.split("\n"), 1) if "# wrong" in line}, done.stdout
