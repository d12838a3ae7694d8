"""The scheduler against earlier releases. Each side has a process of its own.

Releases come from this repository's history. Both sides are driven through the public functions alone.
"""

import contextlib
import json
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torch

import cftokens
from benchmarks.shapes import random_llama
from benchmarks.timing import STORY
from cftokens.backends.protocol import Text
from cftokens.engine.arm import Arm
from cftokens.engine.batcher import Batcher, Job
from cftokens.options.settings import Settings
from cftokens.text.prompt import Prompt

ROOT = Path(__file__).parents[2]
RELEASE_1 = "6ba494c"
RELEASE_2 = "20e9d54"
RELEASE_3 = "c376afd"
MODEL = "smol-135m"

_WORKER = """
import json, sys, time, cftokens
model = cftokens.load(sys.argv[1])
cftokens.generate("Hi", model, max_new_tokens=2)
for line in sys.stdin:
    function, first, options = json.loads(line)
    started = time.perf_counter()
    getattr(cftokens, function)(first, model, **options)
    peak = next(int(line.split()[1]) for line in open("/proc/self/status") if line.startswith("VmHWM"))
    print(json.dumps([time.perf_counter() - started, peak // 1024]), flush=True)
"""


class Side:
    def __init__(self, source: Path, folder: Path) -> None:
        self._folder, self._runs = folder, 0
        pipes: dict[str, Any] = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
        self.process = subprocess.Popen([sys.executable, "-c", _WORKER, MODEL], cwd=source, **pipes)
        self.call("generate", "Hi", max_new_tokens=1)

    def call(self, function: str, first: Any, **options: Any) -> tuple[float, int]:
        """The seconds that it took, and the process's peak memory so far in MB."""
        print(json.dumps([function, first, options]), file=self.process.stdin, flush=True)
        return json.loads(self.process.stdout.readline())

    def run(self, prompts: list[str], **options: Any) -> tuple[float, int]:
        self._runs += 1
        self.output = self._folder / f"{self.process.pid}-{self._runs}.jsonl"
        return self.call("run", prompts, output=str(self.output), **options)

    def tokens(self) -> list[list[int]]:
        return [json.loads(line)["token_ids"] for line in self.output.read_bytes().splitlines()]


@contextlib.contextmanager
def checked_out(commit: str) -> Iterator[Path]:
    with tempfile.TemporaryDirectory() as folder:
        archive = subprocess.run(["git", "archive", commit], cwd=ROOT, capture_output=True, check=True).stdout
        subprocess.run(["tar", "-x", "-C", folder], input=archive, check=True)
        yield Path(folder)


@contextlib.contextmanager
def sides(*commits: str | None) -> Iterator[list[Side]]:
    """None is the working tree."""
    with tempfile.TemporaryDirectory() as folder, contextlib.ExitStack() as stack:
        sources = [stack.enter_context(checked_out(commit)) if commit else ROOT for commit in commits]
        made = [Side(source, Path(folder)) for source in sources]
        for side in made:
            stack.enter_context(side.process)
        yield made


def numbered(count: int, text: str = STORY) -> list[str]:
    return [f"{number}. {text}" for number in range(10, 10 + count)]


def uneven(repeats: int) -> None:
    """Stories that end at a rare string, so that their lengths are spread as answers' are. It is timed once."""
    with sides(RELEASE_1, None) as (old, new):
        seconds = [side.run(numbered(96), max_new_tokens=500, stop=["ship", "Ship"])[0] for side in (old, new)]
        lengths, same = (
            list(map(len, new.tokens())),
            sum(a == b for a, b in zip(old.tokens(), new.tokens(), strict=True)),
        )
    print(f"96 rows of {min(lengths)} to {max(lengths)} tokens, mean {statistics.fmean(lengths):.0f}; {same} the same")
    print(f"| release 1 | {seconds[0]:.0f} s |\n| now | {seconds[1]:.0f} s | {seconds[0] / seconds[1]:.2f}x |")


def fullness(repeats: int) -> None:
    """Rows in a pass while others wait. The model is tiny, since only the lengths matter."""
    network, tokenizer = random_llama("tiny", vocabulary=256)
    model, batcher, heights = cftokens.load(network, tokenizer), Batcher(32), []
    lengths = np.geomspace(5, 500, 256).round().astype(int)[np.random.default_rng(0).permutation(256)]
    for length in lengths:
        batcher.add(Job(Arm(model, Settings(max_new_tokens=length)).request(Prompt.of("1 2 3"))))
    network.get_input_embeddings().register_forward_pre_hook(lambda _, ids: heights.append(tuple(ids[0].shape)))
    while len(batcher.jobs) > len(batcher.started):
        batcher.start_waiting()
        for job in batcher.step():
            batcher.retire(job)
    whole = lengths.sum() / (32 * lengths.reshape(-1, 32).max(1).sum())
    full = statistics.fmean(rows for rows, tokens in heights if tokens == 1) / 32
    print(f"| whole batches | {whole:.0%} full |\n| the scheduler | {full:.0%} full |")


def long_prompt(repeats: int) -> None:
    long, short = [f"{STORY} " * 180], numbered(31)
    for name, jobs in (("apart", [long, short]), ("together", [long + short])):
        with sides(None) as (side,):
            measured = [side.run(prompts, max_new_tokens=32) for prompts in jobs]
        print(f"| {name} | {sum(seconds for seconds, _ in measured):.1f} s | {measured[-1][1]} MB |", flush=True)


def against_release(repeats: int) -> None:
    with sides(RELEASE_3, None) as both:
        both[1].run(numbered(64), samples=4, max_new_tokens=12)
        stored = str(both[1].output)
        works = {
            "one sequence": lambda side: side.call("generate", STORY, max_new_tokens=64),
            "32 equal rows": lambda side: side.run(numbered(32), max_new_tokens=32),
            "32 rows under clock": lambda side: side.run(numbered(32), max_new_tokens=32, coupling="clock"),
            "replay of 256 rows": lambda side: side.call("replay", stored),
        }
        for name, work in works.items():
            rounds = [[work(side)[0] for side in both] for _ in range(1 if "replay" in name else repeats)]
            old, new = map(statistics.median, zip(*rounds, strict=True))
            print(f"| {name} | {old:.1f} s | {new:.1f} s | {old / new:.2f}x |", flush=True)


def run_edit(repeats: int) -> None:
    """One word swapped across a run, against a loop over its traces. It is timed once."""
    model, edit = cftokens.load(MODEL), {"replace": ("the", "one"), "whole_word": True}
    with tempfile.TemporaryDirectory() as folder:
        run, output = Path(folder, "run.jsonl"), Path(folder, "edited.jsonl")
        cftokens.run(numbered(64), model, output=run, max_new_tokens=64)
        summary, started = cftokens.counterfactual(run, output=output, **edit), time.perf_counter()
        factuals, made = {row.id: row for row in cftokens.read_run(run)}, list(cftokens.read_run(output))
        alone = [cftokens.counterfactual(factuals[row.id], **edit).counterfactual for row in made]
    seconds, same = (
        time.perf_counter() - started,
        sum(a.token_ids == b.token_ids for a, b in zip(made, alone, strict=True)),
    )
    print(f"| {summary.rows} rows, {same} the same | a loop {seconds:.0f} s | the run {summary.seconds:.0f} s |")


def prompts_against_release(repeats: int) -> None:
    """Reading a prompt, and then 32 tokens more."""
    with sides(RELEASE_3, None) as both:
        for words in (500, 2000):
            prompt = " ".join(["the"] * words)
            options = {"raw": True, "pattern": "(a )+a{99}"}  # the text cannot end early
            rounds = [
                [
                    [side.call("generate", prompt, max_new_tokens=count, **options)[0] for count in (1, 33)]
                    for side in both
                ]
                for _ in range(repeats)
            ]
            (old_read, old_all), (read, whole) = np.median(rounds, axis=0)
            print(f"| reading {words} tokens | {old_read:.1f} s | {read:.1f} s | {old_read / read:.2f}x |")
            print(
                f"| with 32 tokens after them | {old_all:.1f} s | {whole:.1f} s | {old_all / whole:.2f}x |", flush=True
            )


def longest_pause(repeats: int) -> None:
    """That of a text under way, while another's prompt of 2,000 tokens is read."""
    arm, batcher = Arm(cftokens.load(MODEL), Settings(max_new_tokens=100)), Batcher(2)
    for prompt in (Prompt.of(STORY), Prompt.of(" ".join(["the"] * 2000), raw=True)):
        batcher.add(job := Job(arm.request(prompt, 0)))
        batcher.start_waiting()
        pauses = []
        while not job.row.steps:
            started = time.perf_counter()
            batcher.step()
            pauses.append(time.perf_counter() - started)
    print(f"| {max(pauses):.2f} s | of {sum(pauses):.1f} s | {max(pauses) / sum(pauses):.2f} |")


def same_bits(repeats: int) -> None:
    """A million tokens of a tiny model are read whole, and then again in a batch's steps and a draft's."""
    network, tokenizer = random_llama("tiny", vocabulary=256)
    chance, differing, tokens = np.random.default_rng(0), 0, 0
    with tempfile.TemporaryDirectory() as folder, torch.inference_mode():
        network.bfloat16().save_pretrained(folder)
        tokenizer.save_pretrained(folder)
        model = cftokens.load(folder, device="cpu")
        while tokens < 10**6:
            texts = chance.integers(3, 256, (chance.choice([1, 7, 32, 128]), 240)).tolist()
            whole = torch.stack([model.batch().logits({0: Text(text, [], len(text))}) for text in texts])
            batch, done = model.batch(), 0
            while done < 240:
                more = min(int(chance.choice([1, 1, 3, 8])), 240 - done)
                found = batch.logits({row: Text(text[: done + more], [], more) for row, text in enumerate(texts)})
                differing += int((found != whole[:, done : done + more].flatten(0, 1)).any(1).sum())
                done += more
            tokens += 240 * len(texts)
    print(f"| {differing} of {tokens:,} tokens have a logit that differs |")
