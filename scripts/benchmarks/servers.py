"""Models behind a URL. `llama-server` needs that program on the path, and files in the folder that GGUF_DIR names."""

import contextlib
import os
import shutil
import sys
import tempfile
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import httpx

import cftokens
from benchmarks.timing import STORY, length, ours, report

sys.path.append(str(Path(__file__).parents[2] / "tests"))

import stand_ins
from real_servers import free_port, llama_server, running

SECONDS, UNDER_WAY = 0.2, 64
SLOTS, TOKENS = 4, 64


def slow_server(repeats: int) -> None:
    prompts = [f"Say {number}." for number in range(1000)]
    with _stand_in(SECONDS, fails=0) as url, tempfile.TemporaryDirectory() as folder:
        cftokens.generate("Warm up.", url)
        for repeat in range(repeats):
            started = time.perf_counter()
            cftokens.run(prompts, url, output=Path(folder, f"{repeat}.jsonl"), batch_size=UNDER_WAY)
            rate = len(prompts) / (time.perf_counter() - started)
            print(f"| {rate:.0f} rows/s | ideal {UNDER_WAY / SECONDS:.0f} | {rate * SECONDS / UNDER_WAY:.2f}x |")


def failing_server(repeats: int) -> None:
    prompts = [f"Say {number}." for number in range(5000)]
    with _stand_in(0, fails=0.1) as url, tempfile.TemporaryDirectory() as folder:
        cftokens.run(prompts, url, output=Path(folder, "run.jsonl"), batch_size=UNDER_WAY)
        rows = [(trace.prompt.question, trace.text) for trace in cftokens.read_run(Path(folder, "run.jsonl"))]
    lost, doubled = len(prompts) - len(dict(rows)), len(rows) - len(dict(rows))
    print(f"| {len(rows):,} rows | {lost} lost | {doubled} doubled | {sum(a != b for a, b in rows)} wrong |")


def our_noise(repeats: int) -> None:
    paths = sorted(Path(os.environ.get("GGUF_DIR", ".")).glob("*.gguf"))
    if not (paths and shutil.which("llama-server")):
        print("skipped: it needs llama-server, and a file in GGUF_DIR")
        return
    for path in paths:
        print(path.name)
        with llama_server(path, "--parallel", str(SLOTS), "--ctx-size", "4096") as url:
            _against_own_sampling(url, repeats)


def _against_own_sampling(url: str, repeats: int) -> None:
    model = cftokens.load(url)

    def one_text(seed: int) -> int:
        body = {"messages": [{"role": "user", "content": STORY}], "max_tokens": TOKENS, "seed": seed}
        body |= {"temperature": 0.7, "top_k": 0, "top_p": 1, "min_p": 0}
        return httpx.post(f"{url}/chat/completions", json=body, timeout=600).json()["usage"]["completion_tokens"]

    def theirs() -> int:
        with ThreadPoolExecutor(SLOTS) as threads:
            return sum(threads.map(one_text, range(SLOTS)))

    report({"its own sampling": theirs, "our noise": lambda: length(ours(model, [STORY] * SLOTS, TOKENS))}, repeats)


@contextlib.contextmanager
def _stand_in(seconds: float, fails: float) -> Iterator[str]:
    """It says the prompt again. It has a process of its own, so that it does not share our interpreter."""

    port = free_port()
    with running([sys.executable, stand_ins.__file__, str(port), str(seconds), str(fails)], port) as url:
        yield url
