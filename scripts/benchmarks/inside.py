"""`locate` and `explain --of prompt`: what they cost, and whether what they name is right."""

import json
import random
import statistics
import time
import tomllib
from collections import deque
from collections.abc import Iterator
from itertools import islice
from pathlib import Path

import torch

import cftokens
from benchmarks.memory import peak_memory
from benchmarks.timing import ours
from cftokens.attribution.layers import LayerAttribution, Written
from cftokens.backends.protocol import Model
from cftokens.backends.transformers.swapping import ModelPair
from cftokens.engine.teacher_forcing import teacher_force
from cftokens.options.layers import spell_layers
from cftokens.options.settings import Settings

DATA = Path(__file__).parents[1] / "data"
MODEL = "smol-135m"
QUANTIZED = f"{MODEL}:4bit"
TOKENS = 48
PROMPTS = [json.loads(line)["prompt"] for line in (DATA / "coupling-prompts.jsonl").read_text().splitlines()]
RANDOM_DRAWS = 5
QUESTIONS = 20


def locate_time(repeats: int) -> None:
    """The baseline is one teacher-forced pass for each layer, which only reads the logits and computes no KL."""
    first, second = cftokens.load(MODEL), cftokens.load(QUANTIZED)
    prompts = PROMPTS[::6]
    traces = ours(first, prompts, TOKENS)
    texts = [Written(trace.prompt, trace.prompt_token_ids, trace.token_ids, trace.seed) for trace in traces]
    layers, _ = first.layers_and_width()

    @torch.inference_mode()
    def one_pass() -> None:
        deque(teacher_force(first, [(text.prompt_ids, text.tokens) for text in texts]), 0)

    def measuring() -> None:
        deque(LayerAttribution(ModelPair(first, second), Settings(), "layer").measure(texts), 0)

    def whole_call() -> None:
        cftokens.locate(prompts, first, second, max_new_tokens=TOKENS)

    seconds: dict = {one_pass: [], measuring: [], whole_call: []}
    for _ in range(repeats):
        for work in (one_pass, measuring, one_pass, whole_call, one_pass):
            started = time.perf_counter()
            work()
            seconds[work].append(time.perf_counter() - started)
    baseline = layers * statistics.median(seconds[one_pass])
    print(f"| {layers} teacher-forced passes | {baseline:.1f} s |")
    for name, work in (("locate, given the texts", measuring), ("locate, writing the texts too", whole_call)):
        took = statistics.median(seconds[work])
        print(f"| {name} | {took:.1f} s | {took / baseline:.2f}x |", flush=True)


def locate_memory(repeats: int) -> None:
    imports, both = peak_memory(_load), peak_memory(_load, MODEL, QUANTIZED)
    peak = peak_memory(_locate)
    print(f"| Python and the libraries | {imports} MB |")
    print(f"| both models loaded | {both} MB |")
    without_python = (peak - imports) / (both - imports)
    print(f"| locate | {peak} MB | {peak / both:.2f}x | {without_python:.2f}x without Python |", flush=True)


def keep(repeats: int) -> None:
    """The layers are chosen on half of the prompts, and judged on the other half."""
    first = cftokens.load(MODEL)
    found = cftokens.locate(PROMPTS[:16], first, QUANTIZED, max_new_tokens=TOKENS).keep
    assert found
    traces = ours(first, PROMPTS[16:], TOKENS)
    p = _logprobs(first, traces)
    print(f"| no layer kept | {_kl(p, QUANTIZED, traces):.4f} |")
    print(f"| {found.model}, {found.added_bytes / 1e6:.1f} MB more | {_kl(p, found.model, traces):.4f} |", flush=True)
    chance = random.Random(0)
    layers, _ = first.layers_and_width()
    for _ in range(RANDOM_DRAWS):
        kept = spell_layers(chance.sample(range(layers), len(found.layers)))
        print(f"| at random: keep={kept} | {_kl(p, f'{QUANTIZED}:keep={kept}', traces):.4f} |", flush=True)


def passages(repeats: int) -> None:
    right = leads = leads_passages = 0
    for passage, question, trace in islice(_right_answers(cftokens.load("smol")), QUESTIONS):
        # This budget leaves room for 11 texts, so each passage is one part, and the question is another.
        budget = 11 * min(2 * len(trace.steps), trace.settings.max_new_tokens)
        ranked = [part.text for part in cftokens.explain(trace, of="prompt", budget=budget).parts]
        right += 1
        leads += ranked[0] == passage
        leads_passages += next(text for text in ranked if text != question) == passage
        print(f"| {question} | {ranked[0]} | {ranked[1]} |", flush=True)
    print(f"| the passage with the answer leads the other passages | {leads_passages} of {right} |")
    print(f"| it leads the question too | {leads} of {right} |")


def _right_answers(model: Model) -> Iterator[tuple[str, str, cftokens.Trace]]:
    """A passage, its question, and a right reply. A question that got a wrong reply comes again with the next seed."""
    topics = tomllib.loads((DATA / "passages.toml").read_text()).values()
    waiting = deque((topic, number, 42) for number in range(10) for topic in topics)
    while waiting:
        topic, number, seed = waiting.popleft()
        passage, question, answer = topic[number]
        prompt = "\n\n".join([*(row[0] for row in topic), question])
        trace = cftokens.generate(prompt, model, seed=seed, max_new_tokens=24)
        if answer.lower() in trace.text.lower():
            yield passage, question, trace
        else:
            waiting.append((topic, number, seed + 1))


def _load(*names: str) -> None:
    held = [cftokens.load(name) for name in names]
    del held


def _locate() -> None:
    cftokens.locate(PROMPTS[::6], MODEL, QUANTIZED, max_new_tokens=TOKENS)


def _kl(p: torch.Tensor, name: str, traces: list[cftokens.Trace]) -> float:
    """From the log probabilities `p` to those of a model, in nats a token."""
    q = _logprobs(cftokens.load(name), traces)
    return float((p.exp() * (p - q)).sum(1).mean())


@torch.inference_mode()
def _logprobs(model: Model, traces: list[cftokens.Trace]) -> torch.Tensor:
    """[all steps, vocabulary], at the temperature of the texts."""
    blocks = teacher_force(model, [(trace.prompt_token_ids, trace.token_ids) for trace in traces])
    in_order = [block for _, block in sorted(blocks, key=lambda pair: pair[0])]
    return (torch.cat(in_order) / traces[0].settings.temperature).log_softmax(1)
