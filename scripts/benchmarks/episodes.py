"""What recording a program costs, and what a late counterfactual saves."""

import contextlib
import statistics
import sys
import tempfile
import time
from pathlib import Path

import cftokens

sys.path.append(str(Path(__file__).parents[2] / "tests"))

import programs
import toys

CALLS = 10
TOKENS = 48
MODEL = "smol-135m"

#: Its own clock starts once the client is imported and made, which leaves the program's start out.
PROGRAM = f"""
import sys, time
from pathlib import Path
import openai

completions = openai.OpenAI().chat.completions
messages = []
started = time.perf_counter()
for question in sys.stdin.read().splitlines():
    messages.append({{"role": "user", "content": question}})
    reply = completions.create(model="any", messages=messages, max_tokens={TOKENS}).choices[0].message.content
    messages.append({{"role": "assistant", "content": reply}})
Path(__file__).with_name("seconds").write_text(str(time.perf_counter() - started))
"""
QUESTIONS = [f"Write part {number + 1} of a long story about a captain and a storm." for number in range(CALLS)]


def conversation(repeats: int) -> None:
    model = cftokens.load(MODEL)
    cftokens.generate(QUESTIONS[0], model, max_new_tokens=TOKENS)
    seconds: dict[str, list[float]] = {"chat": [], "record": [], "whole": [], "late": []}
    with tempfile.TemporaryDirectory() as folder:
        script = Path(folder, "conversation.py")
        script.write_text(PROGRAM)
        clock = Path(folder, "seconds")
        program = [sys.executable, script]
        for _ in range(repeats):
            chat = cftokens.Chat(model, max_new_tokens=TOKENS)
            started = time.perf_counter()
            turns = [chat.send(question) for question in QUESTIONS]
            seconds["chat"].append((time.perf_counter() - started) / tokens_in(turns))

            clock.unlink(missing_ok=True)
            episode = cftokens.record("\n".join(QUESTIONS), model, program=program)
            seconds["record"].append(float(clock.read_text()) / tokens_in(episode.calls))
            seconds["whole"].append(model_seconds(episode.calls))

            # Fresh noise, so that the recorded reply is of no use as a draft.
            late = cftokens.counterfactual(episode, program=program, from_call=CALLS - 1, seed=1).counterfactual
            seconds["late"].append(model_seconds(late.calls[CALLS - 1 :]))

    median = {name: statistics.median(values) for name, values in seconds.items()}
    print(f"| `Chat`, {tokens_in(turns)} tokens | {1000 * median['chat']:.1f} ms a token | 1.00x |")
    recording = f"{1000 * median['record']:.1f} ms a token | {median['record'] / median['chat']:.2f}x"
    print(f"| `record`, {tokens_in(episode.calls)} tokens | {recording} |")
    print(f"| the model's time for the whole episode | {median['whole']:.2f} s | 1.00x |")
    print(f"| the same from call {CALLS - 1} | {median['late']:.2f} s | {median['late'] / median['whole']:.2f}x |")


def tokens_in(traces: list[cftokens.Trace] | tuple[cftokens.Trace, ...]) -> int:
    return sum(len(trace.token_ids) for trace in traces)


def model_seconds(calls: tuple[cftokens.Trace, ...]) -> float:
    """From the reading of each prompt to its last token."""
    return sum(call.stats["seconds"] for call in calls)


PROTOCOLS = {
    "chat completions": (
        "client.chat.completions.create(model='m', messages=messages, max_tokens=TOKENS).choices[0].message.content"
    ),
    "Responses": "client.responses.create(model='m', input=messages, max_output_tokens=TOKENS).output_text",
    "Messages": "other.messages.create(model='m', messages=messages, max_tokens=TOKENS).content[0].text",
}
IN_A_PROTOCOL = """
import sys, time
import anthropic, openai

client, other, messages, TOKENS = openai.OpenAI(), anthropic.Anthropic(), [], {tokens}
client.chat.completions, client.responses, other.messages
started = time.perf_counter()
for question in sys.stdin.read().splitlines():
    messages.append(dict(role="user", content=question))
    messages.append(dict(role="assistant", content={ask}))
print(time.perf_counter() - started)
"""


def protocols(repeats: int) -> None:
    """The same conversation, and so the same tokens, through each."""
    model = cftokens.load(MODEL)
    cftokens.generate(QUESTIONS[0], model, max_new_tokens=TOKENS)
    seconds: dict[str, list[float]] = {name: [] for name in PROTOCOLS}
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
        for name, ask in [*PROTOCOLS.items()] * repeats:
            Path("agent.py").write_text(IN_A_PROTOCOL.format(tokens=TOKENS, ask=ask))
            episode = cftokens.record("\n".join(QUESTIONS), model, program=[sys.executable, "agent.py"])
            seconds[name].append(float(episode.text))
    medians = {name: statistics.median(values) for name, values in seconds.items()}
    for name, median in medians.items():
        print(f"| {name} | {median:.1f} s | {median / medians['chat completions']:.2f}x |")


def deciding_calls(repeats: int) -> None:
    """A model tosses a coin in each of four calls, and the program prints one of the tosses."""
    coin = toys.coin("Heads.", "Tails.")
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
        for shape, body in programs.SHAPES.items():
            named = 0
            for seed in range(50):
                command = programs.program(body.replace("DECIDING", str(seed % 4)))
                episode = cftokens.record("", coin, program=command, seed=seed)
                why = cftokens.explain(episode, coin, program=command, scorer="contains", answer="Heads")
                named += why.culprit == programs.deciding_call(episode, shape, seed % 4)
            print(f"| {shape} | {named} of 50 |", flush=True)


def file_size(repeats: int) -> None:
    model, sizes = toys.scripted("ok"), []
    model[0].config.n_positions = 2**15
    body = """
        messages = [user("Go")]
        for turn in range(int(PROMPT)):
            messages += [{"role": "assistant", "content": ask(messages)}, user(f"Result {turn}: the tide is high.")]
    """
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
        for calls in (20, 200):
            cftokens.record(str(calls), model, program=programs.program(body), output=f"{calls}.json")
            sizes.append(Path(f"{calls}.json").stat().st_size)
    print(f"| 20 calls, {sizes[0]:,} bytes | 200 calls, {sizes[1]:,} bytes | {sizes[1] / sizes[0]:.1f}x |")
