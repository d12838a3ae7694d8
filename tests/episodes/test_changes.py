"""Where a change to an episode applies, what it is called, and what is put down to it."""

import shlex
from pathlib import Path

import pytest
from programs import CONVERSATION, program

import cftokens
from cftokens import InputError
from cftokens.base.errors import Notice

#: Two calls that are alike in their first user message, and differ in their system prompts.
ROLES = """
for role in ["Writer", "Critic"][:: -1 if "reversed" in sys.argv else 1]:
    ask([{"role": "system", "content": role}, user("Alike")])
"""


def test_another_prompt_or_program_cannot_begin_at_a_call(model):
    agent = program(CONVERSATION)
    episode = cftokens.record("Lyra", model, program=agent)
    with pytest.raises(InputError, match="`prompt` cannot go with `only_call`"):
        cftokens.counterfactual(episode, program=agent, prompt="Maeve", only_call=1, temperature=0)
    with pytest.raises(InputError, match="`to_program` cannot go with `from_call`"):
        cftokens.counterfactual(episode, program=agent, to_program=agent, from_call=1)


def test_another_program_gets_the_noise_that_it_would_be_recorded_with(model):
    agent = program(ROLES)
    other = [*agent, "reversed"]
    episode = cftokens.record("", model, program=agent)
    what_if = cftokens.counterfactual(episode, program=agent, to_program=other).counterfactual
    assert what_if.requests == cftokens.record("", model, program=other).requests


def test_a_change_to_a_counterfactual_is_named_for_the_calls_that_lacked_it(model):
    agent = program(CONVERSATION)
    episode = cftokens.record("Lyra", model, program=agent)
    late = cftokens.counterfactual(episode, program=agent, from_call=2, top_k=2).counterfactual
    whole = cftokens.counterfactual(late, program=agent, top_k=2).counterfactual
    assert whole.changes == ("top k set to 2",)
    assert [call.settings.top_k for call in whole.calls] == [2, 2, 2]


def test_another_threshold_is_another_model(folders):
    agent = program("ask(PROMPT)")
    episode = cftokens.record("Lyra", folders["a"] + ":8bit", program=agent)
    same, other = (cftokens.counterfactual(episode, program=agent, int8_threshold=one) for one in (6, 0))
    assert same.counterfactual.calls[0] is episode.calls[0]
    assert other.counterfactual.calls[0].model.int8_threshold == 0 and other.counterfactual.changes


def test_an_edit_that_reaches_nothing_is_not_passed_over(model):
    agent = program(CONVERSATION)
    episode = cftokens.record("Lyra", model, program=agent, system="Be long.")
    for old, said in [("brief", "in no message"), ("long", "with `system`")]:
        with pytest.raises(InputError, match=said):
            cftokens.counterfactual(episode, program=agent, replace_input=(old, "kind"))

    first = cftokens.record("", model, program=program('print(ascii(ask("Hi", max_tokens=9)))')).text.strip()
    agent = program(f'if ask("Hi", max_tokens=9) == {first}: ask("Again", max_tokens=20)')
    episode = cftokens.record("", model, program=agent)
    old = episode.calls[1].text
    with pytest.warns(Notice, match="`replace` had no effect: it edits call 1"):
        cftokens.counterfactual(episode, program=agent, replace=(old, "Maeve"), seed=1)


def test_what_a_change_caused_is_not_called_unrepeatable(model):
    looping = program('while True: ask("Again")')
    stopped = cftokens.record("", model, program=looping, max_calls=1)
    longer = cftokens.counterfactual(stopped, program=looping, max_calls=2)
    assert (longer.first_call, longer.unrepeatable) == (1, None)

    counting = program('print(post({"messages": [user("Hi")]})["usage"]["prompt_tokens"])')
    episode = cftokens.record("", model, program=counting, one_of=["yes"])
    told = cftokens.counterfactual(episode, program=counting, system="Be kind.")
    assert told.counterfactual.text != episode.text
    assert (told.first_call, told.unrepeatable) == (None, None)
    with pytest.warns(Notice, match="refused"):
        refused = cftokens.counterfactual(episode, program=counting, system="Be kind. " * 2000)
    assert refused.counterfactual.failure and refused.unrepeatable is None


def test_explain_stops_at_a_program_that_makes_no_call(model):
    episode = cftokens.record("", model, program=program("ask('Hi')"))
    broken = program(f"open({str(Path('ran').absolute())!r}, 'a').write('x'); import nothing")
    with pytest.raises(cftokens.Error, match=r"(?s)made no call.*No module named"):
        cftokens.explain(episode, program=broken, scorer="length")
    assert Path("ran").read_text() == "x"


def test_the_help_of_record_says_that_the_programs_own_settings_hold(cli, monkeypatch):
    monkeypatch.setenv("COLUMNS", "300")
    words = " ".join(cli("record --help-all").out.replace("│", " ").split())
    assert "the program's own, or else 0.7" in words


def test_the_command_checks_a_change_before_it_records_and_reads_a_piped_prompt(cli):
    agent = shlex.join(program(f"open({str(Path('ran').absolute())!r}, 'w'); ask(PROMPT)"))
    for change in ("--to-temperature -1", "--to-program no-such-command", "--replace-token random", "--to-prefill x"):
        cli(f"counterfactual Lyra --from a {change} --program", agent, status=2)
    assert not Path("ran").exists()
    (result,) = cli("counterfactual --from a --to b --json --program", agent, stdin="Maeve").json
    assert result["factual"]["prompt"] == result["counterfactual"]["prompt"] == "Maeve"
