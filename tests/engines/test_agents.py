"""Agents as each framework's quick start writes them, unchanged, on a scripted model."""

import shutil
import sys
from pathlib import Path

import pytest
import toys

import cftokens

AGENTS = Path(__file__).parents[1] / "fixtures/agents"
CALL = '<tool_call>\n{"name": "tide", "arguments": {"port": "Oban"}}\n</tool_call>'
RESULT = "High tide at Oban"
ANSWERS = ("At noon.", "At dusk.")
#: The replies before the tool's result, and after it.
USUAL = [("", [CALL]), (RESULT, ANSWERS)]


THOUGHT = "<next_thought>\nGo on.\n</next_thought>\n"
SUBMIT = '<tool_call>\n{{"name": "submit", "arguments": {{"answer": "{}"}}}}\n</tool_call>'
STAGES = {
    "agents_sdk": USUAL,
    "with_pydantic_ai": USUAL,
    "with_langgraph": USUAL,
    "with_anthropic": USUAL,
    "with_smolagents": [
        ("", ['Thought: Ask.\n<code>\nprint(tide("Oban"))\n']),
        (RESULT, [f'Thought: Done.\n<code>\nfinal_answer("{answer}")\n' for answer in ANSWERS]),
    ],
    "with_dspy": [("", [THOUGHT + CALL]), (RESULT, [THOUGHT + SUBMIT.format(answer) for answer in ANSWERS])],
}


@pytest.fixture(autouse=True)
def nothing_leaves_loopback(monkeypatch, tmp_path_factory):
    off = {"LANGSMITH_TRACING": "false", "HF_HUB_OFFLINE": "1", "LITELLM_LOCAL_MODEL_COST_MAP": "True"}
    for name, value in (off | {"HOME": str(tmp_path_factory.mktemp("home"))}).items():
        monkeypatch.setenv(name, value)


@pytest.mark.filterwarnings("error::cftokens.base.errors.Notice")
@pytest.mark.parametrize("name", STAGES)
def test_an_agent_is_recorded_repeats_is_forked_and_is_explained(name):
    shutil.copy(AGENTS / f"{name}.py", "agent.py")
    program, model = [sys.executable, "agent.py"], toys.reacting(*STAGES[name])
    episode = cftokens.record("When is high tide?", model, program=program)
    (said,) = (answer for answer in ANSWERS if episode.text.strip().endswith(answer))
    assert (len(episode.calls), episode.failure) == (2, None)

    again = cftokens.counterfactual(episode, program=program)
    assert (again.first_call, again.unrepeatable, again.kept_noise) == (None, None, [0, 1])

    first, (cue, replies) = STAGES[name]
    contrary = toys.reacting(first, (cue, [reply for reply in replies if said not in reply]))
    forked = cftokens.counterfactual(episode, contrary, program=program, from_call=1)
    assert forked.first_call == 1 and not forked.counterfactual.text.strip().endswith(said)

    why = cftokens.explain(episode, model, program=program, scorer=rf"regex:{said}\s*\Z")
    assert why.culprit == 1
