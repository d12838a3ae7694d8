"""The server under load. Each server has a process of its own on loopback, and the clients are the openai package's."""

import asyncio
import contextlib
import os
import socket
import subprocess
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Iterator
from itertools import count
from pathlib import Path

import openai
import psutil

import cftokens
from benchmarks.scheduler import MODEL
from benchmarks.shapes import random_llama
from benchmarks.timing import STORY, report
from cftokens.options.names import ALIASES

CLIENTS = 32
TOKENS = 64
REQUESTS = 2000
_PATIENCE = 600  # seconds
_numbers = count(100)

_OURS = [sys.executable, "-m", "cftokens", "serve", "--model"]
_THEIRS = [str(Path(sys.executable).with_name("transformers")), "serve", ALIASES[MODEL], "--dtype", "float32"]
_BATCHING = ["--continuous-batching", "--cb-block-size", "32", "--cb-num-blocks", "256"]
#: Tokens in a batch, and the attention. Without continuous batching it answers one client at a time.
_THEIR_SETTINGS = [(64, "sdpa"), (256, "sdpa"), (1024, "sdpa"), (256, "eager")]


@contextlib.contextmanager
def running(command: list[str]) -> Iterator[tuple[str, subprocess.Popen]]:
    """The base URL of a server that answers, and its process. Its traces go to a temporary folder."""
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    address = f"http://127.0.0.1:{port}/v1"
    with tempfile.TemporaryDirectory() as home:
        command = [*command, "--host", "127.0.0.1", "--port", str(port)]
        process = subprocess.Popen(command, env=os.environ | {"CFTOKENS_HOME": home}, stdout=subprocess.DEVNULL)
        try:
            while not _is_listening(port):
                if process.poll() is not None:
                    raise RuntimeError(f"{' '.join(command)} did not start")
                time.sleep(0.2)
            yield address, process
        finally:
            process.terminate()
            process.wait()


def _is_listening(port: int) -> bool:
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


def _client(address: str) -> openai.AsyncOpenAI:
    return openai.AsyncOpenAI(base_url=address, api_key="none", max_retries=0, timeout=_PATIENCE)


def new_prompts() -> list[str]:
    """Each is asked only once, so that no server finds it in its cache."""
    return [f"{next(_numbers)}. {STORY}" for _ in range(CLIENTS)]


def all_at_once(address: str, tokens: int = TOKENS) -> int:
    """How many tokens the clients got."""

    async def ask_all() -> int:
        async with _client(address) as client:
            asking = [
                client.chat.completions.create(
                    model=ALIASES[MODEL],
                    messages=[{"role": "user", "content": prompt}],
                    temperature=0.7,
                    max_tokens=tokens,
                )
                for prompt in new_prompts()
            ]
            return sum(reply.usage.completion_tokens for reply in await asyncio.gather(*asking))

    return asyncio.run(ask_all())


def clients(repeats: int) -> None:
    """32 clients at once, against `run` and against `transformers serve`. Each of its settings is timed once."""
    model = cftokens.load(MODEL)
    with tempfile.TemporaryDirectory() as folder, running([*_OURS, MODEL]) as (address, _):

        def run(tokens: int = TOKENS) -> int:
            output = Path(folder, f"{next(_numbers)}.jsonl")
            cftokens.run(new_prompts(), model, output=output, max_new_tokens=tokens)
            return sum(len(row.token_ids) for row in cftokens.read_run(output))

        run(2)
        all_at_once(address, 2)
        report({"run at batch 32": run, "cftokens serve": lambda: all_at_once(address)}, repeats)

    for batch_tokens, attention in _THEIR_SETTINGS:
        settings = [*_BATCHING, "--cb-max-batch-tokens", str(batch_tokens), "--attn-implementation", attention]
        with running([*_THEIRS, *settings]) as (address, _):
            all_at_once(address, 2)
            started = time.perf_counter()
            rate = all_at_once(address) / (time.perf_counter() - started)
        print(f"| transformers serve, {batch_tokens} tokens a batch, {attention} | {rate:.1f} tokens/s |", flush=True)


def hang_ups(repeats: int) -> None:
    """Many requests to a tiny model. Every tenth asks for a long stream, and hangs up after its first piece."""
    with tempfile.TemporaryDirectory() as folder:
        for part in random_llama("tiny", vocabulary=256):
            part.save_pretrained(folder)
        with running([*_OURS, folder]) as (address, process):
            outcomes: Counter[str] = Counter()
            for first in range(0, REQUESTS, REQUESTS // 5):
                numbers = range(first, first + REQUESTS // 5)
                outcomes.update(asyncio.run(_ask_or_hang_up(address, numbers)))
                megabytes = psutil.Process(process.pid).memory_info().rss / 1e6
                print(f"| {numbers.stop:,} requests | {dict(outcomes)} | {megabytes:.0f} MB |", flush=True)


async def _ask_or_hang_up(address: str, numbers: range) -> list[str]:
    waiting = iter(numbers)
    outcomes = []

    async def ask(client: openai.AsyncOpenAI, number: int) -> str:
        asked = {"model": "tiny", "messages": [{"role": "user", "content": f"1 2 {number % 256}"}]}
        if number % 10:
            await client.chat.completions.create(max_tokens=8, temperature=0.5 + number / 10_000, **asked)
            return "answered"
        async with await client.chat.completions.create(max_tokens=2000, stream=True, **asked) as stream:
            await anext(stream)
            await anext(stream)
        return "hung up"

    async def keep_asking(client: openai.AsyncOpenAI) -> None:
        for number in waiting:
            try:
                outcomes.append(await ask(client, number))
            except openai.OpenAIError:
                outcomes.append("errors")

    async with _client(address) as client:
        await asyncio.gather(*(keep_asking(client) for _ in range(CLIENTS)))
    return outcomes
