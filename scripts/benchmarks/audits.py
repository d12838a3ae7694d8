"""Audits of texts that come without their token ids, and the speed of comparing two logs."""

import json
import random
import statistics
import tempfile
import time
import warnings
from pathlib import Path
from typing import Any

import torch
import transformers

import cftokens
from benchmarks.timing import ours
from cftokens.options.names import ALIASES

MODEL = "smol-135m"
SETTINGS = ({"temperature": 0}, {"temperature": 0.7}, {"temperature": 1}, {"temperature": 1, "top_p": 0.9})
TOKENS_A_TEXT, TEXTS_AN_AUDIT, AUDITS = 50, 20, 10
CATCHES = 9
_ASKS = (
    "Tell me a story about",
    "Explain to a child what is special about",
    "Write a short poem on",
    "List facts about",
)
_TOPICS = ("rivers", "bread", "chess", "volcanoes", "owls", "trains", "glass", "the moon", "tea", "bridges")
_PLACES = ("", " in winter", " in Japan", " long ago", " at night")
PROMPTS = [f"{ask} {topic}{place}." for ask in _ASKS for topic in _TOPICS for place in _PLACES]
random.Random(0).shuffle(PROMPTS)


def false_alarms(repeats: int) -> None:
    """Each audit has other texts, of about 1,000 tokens in all."""
    model = cftokens.load(MODEL)
    for settings in SETTINGS:
        records = _records(model, PROMPTS[: AUDITS * TEXTS_AN_AUDIT], **settings)
        found = [cftokens.audit(records[at::AUDITS], model, **settings) for at in range(AUDITS)]
        alarms, least = sum(not one.consistent for one in found), min(one.p_value for one in found)
        print(f"| {settings} | {alarms} of {AUDITS} | lowest p-value {least:.2f} |", flush=True)


def long_false_alarms(repeats: int) -> None:
    """A tiny model with random weights splits its texts in an unusual way far more often than a real one."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(ALIASES[MODEL])
    shape = {"hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 2, "num_attention_heads": 4}
    torch.manual_seed(0)
    config = transformers.LlamaConfig(vocab_size=len(tokenizer), initializer_range=0.2, eos_token_id=2, **shape)
    model = cftokens.load((transformers.LlamaForCausalLM(config).eval(), tokenizer))
    for settings in SETTINGS:
        records = _records(model, [f"Story {number}." for number in range(2200)], **settings)
        found = cftokens.audit(records, model, **settings)
        print(f"| {settings} | {found.tokens:,} tokens | p-value {found.p_value:.2f} |", flush=True)


def tokens_to_catch(repeats: int) -> None:
    """An audit is given one more text at a time, until it fails."""
    for variant, is_rival in (("4bit", False), ("4bit", True), ("8bit", True)):
        writer, model = cftokens.load(f"{MODEL}:{variant}"), cftokens.load(MODEL)
        records = _records(writer, PROMPTS[: CATCHES * 12], tokens=25)
        rival = writer if is_rival else None
        needed = [_tokens_until_failed(records[at::CATCHES], model, rival) for at in range(CATCHES)]
        print(
            f"| {variant} | {'named' if is_rival else 'no rival'} | {statistics.median(needed)} | {sorted(needed)} |",
            flush=True,
        )


def _tokens_until_failed(records: list[dict[str, str]], model: Any, rival: Any) -> float:
    for count in range(1, len(records) + 1):
        found = cftokens.audit(records[:count], model, rival=rival)
        if not found.consistent:
            return found.tokens
    return float("inf")


def _records(model: Any, prompts: list[str], tokens: int = TOKENS_A_TEXT, **settings: Any) -> list[dict[str, str]]:
    traces = []
    for start in range(0, len(prompts), 50):
        traces += ours(model, prompts[start : start + 50], tokens, seed=start, **settings)
    return [{"prompt": trace.prompt.question, "response": trace.text} for trace in traces]


def compare_logs(repeats: int) -> None:
    """Two sample files in lm-eval's form, for a task of 14,000 questions with four options."""
    with tempfile.TemporaryDirectory() as folder, warnings.catch_warnings(action="ignore"):
        logs = [_write_log(Path(folder, f"{seed}.jsonl"), seed) for seed in range(2)]
        cftokens.compare(*logs, max_drop=0.02)
        for _ in range(repeats):
            started = time.perf_counter()
            for log in logs:
                [json.loads(line) for line in log.read_bytes().splitlines()]
            parsed = time.perf_counter()
            cftokens.compare(*logs, max_drop=0.02)
            theirs, own = parsed - started, time.perf_counter() - parsed
            print(f"| json.loads {theirs:.2f} s | compare {own:.2f} s | {own / theirs:.1f}x |")


def _write_log(path: Path, seed: int) -> Path:
    luck = random.Random(seed)
    with path.open("w") as file:
        for number in range(14_000):
            doc = {
                "question": f"{number}: {' '.join(PROMPTS[:4])}",
                "choices": PROMPTS[:4],
                "subject": "s",
                "answer": 1,
            }
            prompt = "\n".join([doc["question"], *doc["choices"], "Answer:"])
            arguments = {f"gen_args_{at}": {"arg_0": prompt, "arg_1": f" {one}"} for at, one in enumerate("ABCD")}
            replies = [[str(-luck.random()), "False"] for _ in range(4)]
            sample = {"doc_id": number, "doc": doc, "target": "1", "arguments": arguments}
            sample |= {"resps": [[one] for one in replies], "filtered_resps": replies, "filter": "none"}
            print(json.dumps(sample | {"metrics": ["acc"], "acc": float(luck.random() < 0.6)}), file=file)
    return path
