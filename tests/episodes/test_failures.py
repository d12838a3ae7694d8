"""Programs that crash, hang, loop or never call, and what is left of them."""

import os
import signal
import threading
import time
from pathlib import Path

import psutil
import pytest
import toys
from programs import program

import cftokens
from cftokens.base.errors import Notice
from cftokens.episodes import process

#: Starts a child in the program's group and one that leaves it, and notes all three.
FAMILY = """
import subprocess
sleep = [sys.executable, "-S", "-c", "import time; time.sleep(600)"]
children = [subprocess.Popen(sleep, env={}), subprocess.Popen(sleep, start_new_session=True)]
open("pids", "w").write(" ".join(str(pid) for pid in [os.getpid(), *(child.pid for child in children)]))
ask("Hi")
"""


def assert_all_ended():
    pids = list(map(int, Path("pids").read_text().split()))
    assert len(pids) == 3
    for pid in pids:
        for _ in range(1000):
            try:
                if psutil.Process(pid).status() == psutil.STATUS_ZOMBIE:
                    break
            except psutil.NoSuchProcess:
                break
            time.sleep(0.01)
        else:
            pytest.fail(f"process {pid} is still running")


@pytest.mark.parametrize(
    ("ending", "options", "calls", "said"),
    [
        ("raise KeyError('city')", {}, 1, "exited with status 1"),
        ("os.kill(os.getpid(), 9)", {}, 1, "signal 9"),
        ("time.sleep(600)", {"program_timeout": 2}, 1, "after 2 seconds"),
        ("while True: ask('Again')", {"max_calls": 4}, 4, "more than 4 calls"),
        ("while True: print('x' * 1000)", {}, 1, "printed too much"),
    ],
)
def test_a_failing_program_is_ended_with_its_children(model, monkeypatch, ending, options, calls, said):
    monkeypatch.setattr(process, "MAX_OUTPUT_BYTES", 100_000)
    episode = cftokens.record("", model, program=program(FAMILY + ending), in_place=True, **options)
    assert len(episode.calls) == calls
    assert said in episode.failure
    assert episode.stderr.endswith("KeyError: 'city'") == ("city" in ending)
    assert_all_ended()


def test_a_child_with_a_session_and_an_environment_of_its_own_is_ended(model):
    family = FAMILY.replace("start_new_session=True", "start_new_session=True, env={}")
    assert cftokens.record("", model, program=program(family + "ask('More')"), in_place=True, max_calls=1).failure
    assert_all_ended()


def test_a_program_that_gives_up_on_a_reply_is_reported():
    network, tokenizer = toys.tiny()
    loaded = cftokens.load(network, tokenizer)

    def wait_for_hang_up(*_):
        Path("began").touch()
        while not Path("gave-up").exists():
            time.sleep(0.01)
        time.sleep(0.1)

    network.get_input_embeddings().register_forward_pre_hook(wait_for_hang_up)
    agent = program("""
        import threading
        threading.Thread(target=ask, args=["Hi"]).start()
        while not os.path.exists("began"):
            time.sleep(0.01)
        open("gave-up", "w")
        os._exit(0)
    """)
    with pytest.warns(Notice, match="did not wait for the reply to call 0"):
        episode = cftokens.record("", loaded, program=agent, output="episode.json", in_place=True)
    assert episode.abandoned == cftokens.Episode.load("episode.json").abandoned == (0,)


def test_waiting_for_the_model_is_not_the_programs_time():
    network, tokenizer = toys.tiny()
    network.get_input_embeddings().register_forward_pre_hook(lambda *_: time.sleep(0.45))
    agent = program("""
        try:  # it gives up on the slow model, and asks again, as the openai client does
            post({"messages": [user("Hi")]}, timeout=0.3)
        except TimeoutError:
            print(len(post({"messages": [user("Hi")]}, headers={"x-stainless-retry-count": "1"})["choices"]))
    """)
    episode = cftokens.record("", network, tokenizer, program=agent, program_timeout=2)
    assert (episode.failure, episode.text, len(episode.calls), len(episode.calls[0].steps)) == (None, "1\n", 1, 6)


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_keeps_the_calls_and_leaves_no_process(model, number):
    def interrupt():
        while not Path("asked").exists():
            time.sleep(0.01)
        os.kill(os.getpid(), number)

    threading.Thread(target=interrupt, daemon=True).start()
    with pytest.raises(cftokens.Interrupted) as stopped:
        cftokens.record("", model, program=program(FAMILY + "open('asked', 'w'); time.sleep(600)"), in_place=True)
    assert (stopped.value.result.finish_reason, len(stopped.value.result.calls)) == ("interrupted", 1)
    assert signal.getsignal(signal.SIGTERM) == signal.SIG_DFL
    assert_all_ended()


def test_a_program_that_makes_no_call_is_told_where_to_call(model):
    with pytest.raises(cftokens.Error, match=r"made no call.*OPENAI_BASE_URL"):
        cftokens.record("", model, program=program("print('Hello')"))
    with pytest.raises(cftokens.Error, match=r"(?s)status 1.*OPENAI_BASE_URL.*No module named 'nothing'"):
        cftokens.record("", model, program=program("import nothing"))


def test_a_refused_request_is_reported_and_a_loop_of_them_is_ended(model):
    agent = program("""
        ask("Hi")
        while "error" in post({"messages": [user("Hi")], "frequency_penalty": 1}):
            pass
    """)
    with pytest.warns(Notice, match="refused: `frequency_penalty`"):
        episode = cftokens.record("", model, program=agent, max_calls=5)
    assert (episode.finish_reason, len(episode.calls)) == ("max_calls", 1)


def test_a_request_that_the_model_refuses_counts_once(model):
    agent = program("""
        for _ in range(3):
            assert "error" in post({"messages": [user("Too long. " * 2000)]})
        ask("Hi")
    """)
    with pytest.warns(Notice, match="refused"):
        episode = cftokens.record("", model, program=agent, max_calls=4)
    assert (episode.failure, len(episode.calls), len(episode.refusals)) == (None, 1, 1)


def test_a_failure_of_the_model_is_not_taken_for_the_programs():
    network, tokenizer = toys.tiny()
    loaded = cftokens.load(network, tokenizer)

    def fail(*_):
        raise RuntimeError("the device is gone")

    network.get_input_embeddings().register_forward_pre_hook(fail)
    with pytest.raises(Exception, match="the device is gone"):
        cftokens.record("", loaded, program=program(FAMILY), in_place=True)
    assert_all_ended()


def test_another_address_gets_no_answer(model):
    agent = program("""
        ask("Hi")
        PATH = "0" * 32 + "/v1"
        print(post({"messages": [user("Hi")]})["error"]["message"])
    """)
    episode = cftokens.record("", model, program=agent)
    assert (episode.text.startswith("No episode is under way"), len(episode.calls)) == (True, 1)
