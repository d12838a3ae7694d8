"""What a newcomer sees: a whole command, with nothing warmed up but the disk's cache."""

import contextlib
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from itertools import pairwise
from pathlib import Path
from typing import NamedTuple

from benchmarks.scheduler import RELEASE_3, ROOT, checked_out
from benchmarks.timing import STORY
from cftokens.options.names import ALIASES

_BARE = """
import sys, transformers
tokenizer = transformers.AutoTokenizer.from_pretrained(sys.argv[1])
model = transformers.AutoModelForCausalLM.from_pretrained(sys.argv[1], dtype="bfloat16")
turns = [{"role": "user", "content": sys.argv[2]}]
inputs = tokenizer.apply_chat_template(turns, add_generation_prompt=True, return_tensors="pt")
output = model.generate(**inputs, min_new_tokens=128, max_new_tokens=128, do_sample=True, temperature=0.7)
print(tokenizer.decode(output[0]))
"""
# A process's peak memory counts its parent's, so a small one stands between.
_PARENT = """
import resource, subprocess, sys
subprocess.run(sys.argv[1:], stderr=subprocess.DEVNULL, check=True)
print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss, file=sys.stderr)
"""
_GENERATE = ["-m", "cftokens", "generate", STORY, "--max-new-tokens", "128"]
_README = ["-m", "cftokens", "counterfactual", "Why is the sky blue?", "--to", "smol:4bit", "--max-new-tokens", "60"]


class Measured(NamedTuple):
    seconds: float
    #: Between two pieces of its output.
    longest_pause: float
    peak_megabytes: float


def stream(repeats: int) -> None:
    with checked_out(RELEASE_3) as release:
        rivals = {
            "a bare script in bf16": (["-c", _BARE, ALIASES["smol"], STORY], ROOT),
            "release 3": (_GENERATE, release),
            "cftokens generate": (_GENERATE, ROOT),
        }
        rounds = [[_measure(*rival) for rival in rivals.values()] for _ in range(repeats)]
    medians = [Measured(*map(statistics.median, zip(*own, strict=True))) for own in zip(*rounds, strict=True)]
    for name, found in zip(rivals, medians, strict=True):
        ratio = found.seconds / medians[0].seconds
        print(
            f"| {name} | {found.seconds:.1f} s | {ratio:.2f}x | {found.longest_pause:.1f} s"
            f" | {found.peak_megabytes:,.0f} MB |"
        )


def busy_core(repeats: int) -> None:
    """The README's first example, on a quiet machine and beside a process that keeps one core busy."""
    quiet, busy = [], []
    for _ in range(repeats):
        quiet.append(_measure(_README, ROOT).seconds)
        with _one_core_busy():
            busy.append(_measure(_README, ROOT).seconds)
    alone, beside = statistics.median(quiet), statistics.median(busy)
    print(f"| quiet | {alone:.0f} s |\n| one core busy | {beside:.0f} s | {beside / alone:.2f}x |")


@contextlib.contextmanager
def _one_core_busy() -> Iterator[None]:
    with subprocess.Popen([sys.executable, "-c", "while True: pass"]) as process:
        try:
            yield
        finally:
            process.kill()


def _measure(arguments: list[str], source: Path) -> Measured:
    command = [sys.executable, "-c", _PARENT, sys.executable, *arguments]
    with tempfile.TemporaryDirectory() as home:
        environment = os.environ | {"CFTOKENS_HOME": home, "PYTHONPATH": str(source)}
        started = time.perf_counter()
        with subprocess.Popen(
            command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, cwd=source, env=environment
        ) as process:
            arrivals = [time.perf_counter() for _ in iter(process.stdout.read1, b"")]
            peak = int(process.stderr.read())
        seconds = time.perf_counter() - started
    pauses = [later - earlier for earlier, later in pairwise(arrivals)]
    return Measured(seconds, max(pauses, default=0), peak / 1024)
