"""Episodes at a terminal and on a page."""

from dataclasses import replace

import pytest
from page_checks import HEBREW, check_page, open_report
from programs import program
from rich.console import Console

import cftokens
from cftokens.attribution.call_results import EpisodeExplanation, ExplainedCall
from cftokens.records.episode_comparison import EpisodeComparison
from cftokens.report import transcript
from cftokens.report.outlines import outline_of
from cftokens.report.terminal import to_terminal

PROMPT = f"{HEBREW} <b>bold</b> \x1b[31m {'long' * 40}"
#: It calls a tool, asks something on the side, and goes on with the tool's result.
AGENT = """
size = {"properties": {"size": {"enum": ["big", "small"]}}, "required": ["size"]}
tools = [{"type": "function", "function": {"name": "order", "parameters": size}}]
system = {"role": "system", "content": "Be brief."}
messages = [system, user(PROMPT)]
body = {"tools": tools, "tool_choice": "required", "parallel_tool_calls": False, "max_tokens": 400}
called = post({"messages": messages} | body)["choices"][0]["message"]
ask([system, user("Aside.")])
messages += [called, {"role": "tool", "tool_call_id": called["tool_calls"][0]["id"], "content": "It costs 5."}]
print(PROMPT[:9], ascii(ask(messages, tools=tools)))
"""


@pytest.fixture(scope="module")
def agent(tmp_path_factory):
    return program(AGENT, str(tmp_path_factory.mktemp("agent") / "agent.py"))


@pytest.fixture(scope="module")
def episode(agent, model):
    return cftokens.record(PROMPT, model, program=agent)


@pytest.fixture(scope="module")
def comparison(agent, episode):
    return cftokens.counterfactual(episode, program=agent, replace_input=("costs 5", f"is {HEBREW}"))


@pytest.fixture
def explanation(episode):
    rival = '<tool_call>{"name": "order", "arguments": {"size": "tiny"}}</tool_call>'
    calls = (ExplainedCall(0, -0.75, (-1.0, -0.2), 1.0, rival, f"{HEBREW}\n"), ExplainedCall(2, 0.0, (-0.4, 0.0), 0.5))
    return EpisodeExplanation(0.0, calls, "number", "7", 8, 12, episode)


def view(result):
    return to_terminal(outline_of(result))


def printed(view):
    console = Console(width=100_000)
    with console.capture() as captured:
        console.print(view)
    return captured.get()


@pytest.mark.parametrize(
    ("change", "said"), [({"coupling": "clock"}, "Different noise"), ({"decoder": "power"}, "power sampling")]
)
def test_the_same_seed_is_not_always_the_same_noise(episode, change, said):
    calls = tuple(replace(call, settings=replace(call.settings, grammar=None, **change)) for call in episode.calls)
    assert said in printed(view(EpisodeComparison(episode, replace(episode, calls=calls))))


def test_the_score_of_a_failed_program_is_not_put_down_to_the_scorer(explanation):
    failed = replace(explanation, episode=replace(explanation.episode, exit_status=1))
    assert "exited with status 1, and an episode that fails scores 0" in printed(view(failed))


def with_last_request(episode, change):
    """`change` gets the messages of the last call, and returns others."""
    last = episode.requests[-1]
    prompt = replace(last.question.prompt, messages=change(last.question.prompt.messages))
    return replace(
        episode, requests=(*episode.requests[:-1], replace(last, question=replace(last.question, prompt=prompt)))
    )


def test_a_transcript_shows_only_what_is_new_in_each_call(episode):
    first, aside, last = transcript.turns(episode)
    assert first.inputs == [("System", "Be brief."), ("Tools", "order"), ("User", PROMPT)]
    assert [label for label, _ in first.reply] == ["Tool call"]
    assert (aside.follows, aside.inputs) == (None, [("System", "(as in call 0)"), ("User", "Aside.")])
    assert (last.follows, last.inputs) == (0, [("Result of order", "It costs 5.")])


def test_a_reply_that_the_program_rewrote_is_shown_again(episode):
    rewritten = with_last_request(episode, lambda old: (*old[:2], replace(old[2], content="Sure."), old[3]))
    assert [label for label, _ in transcript.turns(rewritten)[2].inputs] == ["Assistant", "Result of order"]


def test_the_terminal_leads_with_the_answer_and_obeys_no_text(episode):
    text = printed(view(episode))
    assert text.startswith(f"The program printed “{HEBREW}")
    assert text.splitlines()[0].endswith(f"and made 3 calls to {episode.model.label}.")
    assert "Call 2, which goes on from call 0" in text
    assert "\x1b" not in text
    assert text.count("Be brief.") == 1

    long = with_last_request(episode, lambda old: (*old[:3], replace(old[3], content="word " * 1000)))
    failed = printed(view(replace(long, exit_status=3, stderr="KeyError: 'x'\n", refusals=("No.", "No."))))
    assert failed.splitlines()[0].endswith("and exited with status 3.")
    assert "4,600 more characters" in failed
    assert failed.endswith("Refused request: No.\nStandard error: KeyError: 'x'\n")


def test_two_episodes_stand_side_by_side_from_the_first_difference(comparison):
    text = printed(view(comparison))
    assert text.startswith("The episodes first differ at call 2, and the program printed something else.")
    assert "Calls 0 and 1 are the same in both." in text
    assert "Aside." not in text
    (results,) = [row for row in text.splitlines() if "Result of order" in row]
    assert results.index("[-costs 5") < results.index(f"{{+is {HEBREW}")


def test_a_comparison_says_what_the_noise_and_the_endings_have_in_common(episode):
    def shown(other):
        return printed(view(EpisodeComparison(episode, other)))

    assert shown(episode).startswith("Every reply is the same in both episodes, and so is what the program printed.")
    assert "Same noise" in shown(episode)
    reseeded = replace(episode, calls=tuple(replace(trace, seed=1) for trace in episode.calls))
    assert "Different noise" in shown(reseeded)
    crashed = shown(replace(episode, calls=episode.calls[:2], requests=episode.requests[:2], exit_status=1))
    assert crashed.startswith("The episodes first differ at call 2, and after the change the program exited with")
    assert "Call 2, which only the factual made" in crashed


def test_an_explanation_names_the_call_and_admits_doubt(explanation):
    text = printed(view(explanation))
    instead = "with other random numbers there, the average score is 0.75 and not 0"
    assert text.startswith(f"Call 0 did most to decide the score: {instead}.")
    assert 'Tool call: order({"size": "tiny"})' in text
    assert "the table lacks 1 call" in text
    assert printed(view(replace(explanation, calls=()))).startswith("The tries were stopped")
    unsure = replace(explanation, calls=(replace(explanation.calls[0], ci=(-1.0, 0.1)),))
    assert "may be chance" in printed(view(unsure)).splitlines()[0]
    assert printed(view(replace(explanation, calls=explanation.calls[1:]))).startswith("None of the other")


def test_a_replay_speaks_of_calls(episode, cli):
    episode.save("episode.json")
    assert "0 of 3 calls differ." in cli("replay episode.json").out
    assert cli("replay episode.json --model b", status=3).out.splitlines()[0].endswith(" of call 0.")


def test_the_page_of_an_episode(page, episode):
    open_report(
        page, replace(episode, exit_status=1, stderr=f"{HEBREW} {'trace' * 50}", changes=(f"“{HEBREW}” → “x”",))
    )
    check_page(page)
    assert page.locator("#call-0 .told dd").all_inner_texts()[-1] == PROMPT
    assert not page.locator("main b").count()


def test_the_page_of_two_episodes(page, comparison):
    open_report(page, replace(comparison, unrepeatable=f"The program is not repeatable: “{HEBREW}” → “x”."))
    assert not page.locator("#call-0").is_visible()
    first, second = (page.locator(f".turn-pair .pair > .{side}").first for side in ("first", "second"))
    assert first.bounding_box()["y"] == second.bounding_box()["y"]
    assert HEBREW in second.locator("mark").first.inner_text()
    check_page(page)
    for summary in page.locator("summary").all():
        summary.press("Enter")
    assert page.locator("#call-0").is_visible()
    assert page.locator(".tok.fork").first.is_visible()
    check_page(page)


def test_the_page_of_an_explanation(page, explanation):
    open_report(page, explanation)
    check_page(page)
    assert "tiny" in page.locator("#call-0 .rival").inner_text()
    page.locator(".calls a").nth(1).press("Enter")
    assert page.url.endswith("#call-2")
