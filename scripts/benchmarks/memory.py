"""Peak resident memory, each figure from a process of its own."""

import multiprocessing
import tempfile
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import transformers

import cftokens
from benchmarks.timing import STORY, ours, stock, theirs
from cftokens.engine.teacher_forcing import scan
from cftokens.options.names import parse_name

MODEL = "smol-135m"


def peaks(repeats: int) -> None:
    for name, rows in ((MODEL, 1), (MODEL, 32), (f"{MODEL}:4bit", 1), (f"{MODEL}:8bit", 1), ("gpt2", 1)):
        stock_peak, our_peak = (peak_memory(work, name, rows) for work in (_theirs, _ours))
        print(f"| {name}, batch {rows} | {stock_peak} MB | {our_peak} MB | {our_peak / stock_peak:.2f}x |", flush=True)
    for tokens in (256, 2560):
        print(f"| teacher forcing of {tokens} tokens | {peak_memory(_scan, tokens)} MB |", flush=True)


def long_run(repeats: int) -> None:
    """The model is tiny, so that any memory kept for each row would show."""
    for samples in (30, 300):
        print(f"| run of {500 * samples:,} rows | {peak_memory(_run, samples)} MB |", flush=True)


def _theirs(name: str, rows: int) -> None:
    tokenizer = transformers.AutoTokenizer.from_pretrained(parse_name(name).name)
    theirs(stock(name), tokenizer.encode(STORY * 4), 32, rows)


def _ours(name: str, rows: int) -> None:
    ours(cftokens.load(name), [f"{row}. {STORY}" for row in range(rows)], 32)


def _scan(tokens: int) -> None:
    for _ in scan(cftokens.load(MODEL), [1], list(range(100, 100 + tokens))):
        pass


def _run(samples: int) -> None:
    tokenizer = transformers.AutoTokenizer.from_pretrained(parse_name("gpt2").name)
    tokenizer = tokenizer.train_new_from_iterator([STORY], 300, show_progress=False)
    config = transformers.GPT2Config(vocab_size=len(tokenizer), n_embd=16, n_layer=1, n_head=1, eos_token_id=0)
    network, prompts = transformers.GPT2LMHeadModel(config), [f"{n}. {STORY}" for n in range(500)]
    with tempfile.TemporaryDirectory() as folder:
        cftokens.run(prompts, network, tokenizer, output=Path(folder, "run.jsonl"), samples=samples, max_new_tokens=2)


def peak_memory(work: Callable[..., None], *arguments: object) -> int:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(_measured, work, *arguments).result()


def _measured(work: Callable[..., None], *arguments: object) -> int:
    """Linux only. Unlike getrusage's figure, this one is not inherited from the parent."""
    work(*arguments)
    line = next(line for line in Path("/proc/self/status").read_text().splitlines() if line.startswith("VmHWM"))
    return int(line.split()[1]) // 1024
