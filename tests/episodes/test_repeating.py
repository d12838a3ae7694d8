"""Programs that do not repeat by themselves, and the size of an episode's file."""

import json
import random
import shutil
from pathlib import Path

import pytest
import toys
from programs import SHAPES, deciding_call, program

import cftokens
from cftokens.records import packing
from cftokens.report.markdown import to_markdown
from cftokens.report.outlines import outline_of

pytestmark = pytest.mark.filterwarnings("ignore")

TICKET = """
import uuid
ticket = str(uuid.uuid4())
messages = [user(f"Ticket {ticket}, second {time.time_ns() % 9973}.")]
for turn in range(3):
    messages += [{"role": "assistant", "content": ask(messages)}, user(f"Ticket {ticket} is open.")]
print(ascii(messages[-2]["content"]))
"""


@pytest.fixture(scope="module")
def coin():
    return toys.coin("Heads.", "Tails.")


@pytest.mark.parametrize("shape", SHAPES)
@pytest.mark.parametrize("deciding", [0, 2])
def test_the_deciding_call_is_named_and_the_others_have_no_effect(coin, shape, deciding):
    command = program(SHAPES[shape].replace("DECIDING", str(deciding)))
    episode = cftokens.record("", coin, program=command)
    why = cftokens.explain(episode, coin, program=command, scorer="contains", answer="Heads")
    assert why.culprit == deciding_call(episode, shape, deciding)
    assert [call.effect for call in why.calls[1:]] == [0, 0, 0] and why.recorded_words


def test_a_random_id_changes_nothing_and_a_change_reaches_just_the_named_call(model):
    command = program(TICKET)
    episode = cftokens.record("", model, program=command)
    same = cftokens.counterfactual(episode, model, program=command)
    assert (same.first_call, same.unrepeatable, same.kept_noise) == (None, None, [0, 1, 2])
    assert "was shown those of the recording" in to_markdown(outline_of(same))
    changed = cftokens.counterfactual(episode, program=command, only_call=1, temperature=3).counterfactual
    assert [call.settings.temperature for call in changed.calls] == [0.7, 3, 0.7]
    assert changed.calls[2].prompt.messages[::2] == episode.calls[2].prompt.messages[::2]


def test_an_id_that_a_reply_quotes_is_the_live_one_for_the_program():
    Path("../ticket").write_text("T-1000")
    body = f"""
        ticket = open({str(Path("../ticket").resolve())!r}).read()
        reply = ask(f"Close {{ticket}}.")
        print(ticket in reply, reply)
    """
    command, model = program(body), toys.scripted("Closing T-1000.")
    episode = cftokens.record("", model, program=command)
    Path("../ticket").write_text("T-2000")
    again = cftokens.counterfactual(episode, program=command).counterfactual
    assert again.text == episode.text == "True Closing T-1000.\n"
    assert again.recorded_words == (("T-2000", "T-1000"),)


def test_no_word_is_taken_from_the_recording_once_a_reply_or_the_program_has_changed():
    body = (
        'ask([user("Go"), {"role": "assistant", "content": "Ok"}, user(f"It has {len(ask(\'Say\'))} letters. Try 1.")])'
    )
    episode = cftokens.record("", toys.scripted("Four"), program=program(body))
    other = cftokens.counterfactual(episode, toys.scripted("Longer"), program=program(body)).counterfactual
    assert other.calls[1].prompt.question == "It has 6 letters. Try 1."
    edited = cftokens.counterfactual(episode, program=program(body.replace("Try 1", "Try 2"))).counterfactual
    assert edited.calls[1].prompt.question == "It has 4 letters. Try 2."


def test_timings_and_our_own_fields_are_no_difference_but_a_score_that_varies_is(coin):
    command = program('print(post({"messages": [user("Toss")]}), f"\\ntook {time.time() % 1} s")')
    episode = cftokens.record("", coin, program=command)
    again = cftokens.counterfactual(episode, program=command)
    assert again.unrepeatable is None and again.counterfactual.text.split("took")[0] == episode.text.split("took")[0]
    why = cftokens.explain(episode, coin, program=command, scorer=lambda text, _: float(text.split()[-2]))
    assert why.culprit is None and to_markdown(outline_of(why)).startswith("### No call can be named")


def test_a_call_without_a_match_gets_fresh_noise_and_no_result_claims_otherwise(coin):
    command = program('print(ask({"Heads.": "Paint the fence", "Tails.": "Bake some bread"}[ask("Toss")]))')
    episode = cftokens.record("", coin, program=command)
    (other,) = {"Heads.", "Tails."} - {episode.calls[0].text}
    forked = cftokens.counterfactual(episode, toys.scripted(other), program=command, only_call=0)
    assert forked.kept_noise == [0] and "Partly the same noise" in to_markdown(outline_of(forked))
    why = cftokens.explain(episode, coin, program=command, scorer="contains", answer="Heads")
    assert [call.kept_noise for call in sorted(why.calls, key=lambda call: call.call)] == [False, True]
    assert why.culprit != 0


def test_a_message_is_stored_once_and_the_episode_opens_as_it_was():
    body = """
        messages = [{"role": "system", "content": ""}, user("Go")]
        for turn in range(int(PROMPT)):
            messages[0]["content"] = f"This is turn {turn}."
            messages += [{"role": "assistant", "content": ask(messages)}, user(f"Result {turn}: the tide is high.")]
    """
    model, sizes = toys.scripted("ok"), []
    model[0].config.n_positions = 2**14
    for calls in (5, 50):
        episode = cftokens.record(str(calls), model, program=program(body), output="e.json")
        sizes.append(Path("e.json").stat().st_size)
    assert sizes[1] < 11 * sizes[0] and Path("e.json").read_text().count("Result 3:") == 1
    assert cftokens.Episode.load("e.json").to_dict() == episode.to_dict()
    Path("whole.json").write_text(json.dumps(episode.to_dict()))
    assert cftokens.Episode.load("whole.json") == cftokens.Episode.load("e.json")


def test_any_lists_come_back_from_their_pieces():
    chance, packer, unpacker = random.Random(0), packing._Packer(), packing._Unpacker()
    items = []
    for _ in range(300):
        cut = chance.randrange(len(items) + 1)
        items = (
            items[:cut] + [chance.randrange(5) for _ in range(chance.randrange(9))] + items[cut + chance.randrange(4) :]
        )
        assert unpacker.whole(packer.pieces(items)) == items


def test_a_damaged_or_swollen_file_is_refused(monkeypatch):
    shutil.copy(Path(__file__).parents[1] / "fixtures/format-2/episode.json", "e.json")
    assert len(cftokens.Episode.load("e.json").calls[2].prompt.messages) == 6
    Path("damaged.json").write_text(json.dumps(json.loads(Path("e.json").read_text()) | {"shared": []}))
    with pytest.raises(cftokens.InputError, match="is damaged"):
        cftokens.Episode.load("damaged.json")
    monkeypatch.setattr(packing, "MOST_ITEMS", 10)
    with pytest.raises(cftokens.InputError, match="over 10 tokens"):
        cftokens.Episode.load("e.json")
