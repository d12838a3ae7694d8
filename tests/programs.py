"""Small programs for episodes. They use the standard library alone, so each starts in a moment."""

import sys
import textwrap
from pathlib import Path

HEADER = r"""
import json, os, socket, sys, time

_, _, HOST, PATH = os.environ["OPENAI_BASE_URL"].split("/", 3)
PROMPT = sys.stdin.read()

def post(body, timeout=None, headers={}):
    data = json.dumps({"max_tokens": 6} | body)
    fields = {"Host": HOST, "Content-Length": len(data)} | headers
    lines = [f"POST /{PATH}/chat/completions HTTP/1.0", *(f"{name}: {value}" for name, value in fields.items())]
    with socket.socket() as connection:
        connection.settimeout(timeout)
        connection.connect((b"127.0.0.1", int(HOST.split(":")[1])))
        connection.sendall("\r\n".join([*lines, "", data]).encode())
        with connection.makefile("rb") as response:
            return json.loads(response.read().partition(b"\r\n\r\n")[2])

def user(text):
    return {"role": "user", "content": text}

def ask(messages, **body):
    messages = [user(messages)] if isinstance(messages, str) else messages
    return post({"messages": messages} | body)["choices"][0]["message"]["content"]
"""

#: A conversation of three calls. A tool's result follows each reply.
CONVERSATION = """
messages = [{"role": "system", "content": "Be brief."}, user(PROMPT)]
for turn in range(3):
    reply = ask(messages, temperature=1, seed=7)
    messages += [{"role": "assistant", "content": reply}, user(f"Result {turn}: {len(reply)} letters")]
    print(ascii(reply))
"""


#: Three shapes of program, each with a clock in its prompts. Four coins are tossed, and it prints toss DECIDING.
SHAPES = {
    "conversation": """
messages, tosses = [user(f"It is {time.time()}. Toss.")], []
for turn in range(4):
    tosses.append(ask(messages))
    messages += [{"role": "assistant", "content": tosses[-1]}, user(f"Again, at {time.time()}.")]
print(tosses[DECIDING])
""",
    "chain": """
tosses = ["Nothing"]
for step in ("Plan the work.", "Write a first draft.", "Find its faults.", "Give the last word."):
    tosses.append(ask(f"It is {time.time()}. You said: {tosses[-1]} {step}"))
print(tosses[1 + DECIDING])
""",
    "sub-agents": """
from concurrent.futures import ThreadPoolExecutor
plan = ask(f"It is {time.time()}. Make a plan.")
with ThreadPoolExecutor() as threads:
    tosses = [plan, *threads.map(ask, (f"At {time.time()}: {plan} Do task {number}." for number in (1, 2, 3)))]
print(tosses[DECIDING])
""",
}


def deciding_call(episode, shape, deciding):
    """Sub-agents' calls arrive in any order."""
    if shape != "sub-agents" or not deciding:
        return deciding
    return next(at for at, call in enumerate(episode.calls) if f"task {deciding}" in call.prompt.question)


def program(body, name="agent.py"):
    Path(name).write_text(HEADER + textwrap.dedent(body))
    return [sys.executable, "-S", name]
