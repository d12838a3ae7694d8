"""Speculative decoding against plain and assisted decoding, and power sampling against a naive chain."""

import statistics
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch

import cftokens
from benchmarks.timing import STORY, Work, length, ours, report, stock, theirs
from cftokens.backends.protocol import Model, Text
from cftokens.engine.arm import Arm
from cftokens.engine.decoders.power import Chain
from cftokens.engine.drafts.logit_cache import LogitCache
from cftokens.engine.teacher_forcing import scan
from cftokens.options.settings import Settings
from cftokens.text.prompt import Prompt

PASSAGE = (
    "The harbour lay quiet under a low grey sky when the captain came down to the quay. She had sailed these waters"
    " for thirty years, and she knew that a calm like this one never lasted. The crew were loading the last barrels"
    " of fresh water, and the cook was counting sacks of flour. By noon the wind had turned to the west, and the"
    " first long swell came rolling in past the lighthouse."
)
CHAT = (STORY, "Explain to a student how vaccines work.")
GERMAN = tuple(f"Translate English to German: {sentence}." for sentence in PASSAGE.split(". ")[:3])


def speculative(repeats: int) -> None:
    _pair("smol", "smol-135m", CHAT, repeats, extras=True)
    _pair("gpt2", "distilbert/distilgpt2", (PASSAGE[:80], STORY), repeats)
    _pair("google/flan-t5-base", "google/flan-t5-small", GERMAN, repeats)


def drafts(repeats: int) -> None:
    """The smallest SmolLM2 as the draft of the other two."""
    small = cftokens.load("smol-135m")
    for target in ("smol", "HuggingFaceTB/SmolLM2-1.7B-Instruct"):
        model, notes = cftokens.load(target), {}
        ways = {target: {}, "with the draft": {"draft": small}}
        report({name: _noting(notes, name, model, CHAT, 48, **o) for name, o in ways.items()}, repeats, notes)


def _pair(target: str, draft: str, prompts: Sequence[str], repeats: int, extras: bool = False) -> None:
    print(f"{draft} for {target}")
    model, small, network, assistant = cftokens.load(target), cftokens.load(draft), stock(target), stock(draft)
    notes: dict[str, str] = {}
    rivals = {
        "generate": _stock(model, network, prompts, 48),
        "generate, assisted": _stock(model, network, prompts, 48, assistant_model=assistant),
        "plain": _noting(notes, "plain", model, prompts, 48),
        "auto": _noting(notes, "auto", model, prompts, 48, draft=small),
    }
    report(rivals, repeats, notes)
    variants: dict[str, dict[str, Any]] = {"plain": {}}
    variants |= {f"lookahead {depth}": {"draft": small, "lookahead": depth} for depth in (1, 2, 4)}
    with tempfile.TemporaryDirectory() as folder:
        if extras:
            Path(folder, "text").write_text(PASSAGE, encoding="utf-8")
            variants["rejection, lookahead 1"] = {"draft": small, "lookahead": 1, "accept": "rejection"}
            variants["distilgpt2, auto"] = {"draft": cftokens.load("distilbert/distilgpt2")}
            variants["ngram, auto"] = {"draft": f"ngram:{folder}/text"}
            variants["lookup, auto"] = {"draft": "lookup"}
        report({name: _noting(notes, name, model, prompts, 48, **o) for name, o in variants.items()}, 1, notes)


def lookup(repeats: int) -> None:
    model, notes = cftokens.load("smol"), {}
    prompts = [f"{PASSAGE}\n\nCopy the passage above word for word, but write 'skipper' in place of 'captain'."]
    rivals = {
        "plain": _noting(notes, "plain", model, prompts, 80),
        "lookup": _noting(notes, "lookup", model, prompts, 80, draft="lookup"),
        "generate, prompt lookup": _stock(model, stock("smol"), prompts, 80, prompt_lookup_num_tokens=10),
    }
    report(rivals, repeats, notes)


def _stock(model: Model, network: Any, prompts: Sequence[str], tokens: int, **options: Any) -> Work:
    def work() -> int:
        torch.manual_seed(0)
        return sum(theirs(network, model.encode(Prompt.of(prompt)), tokens, **options) for prompt in prompts)

    return work


def _noting(
    notes: dict[str, str], name: str, model: Model, prompts: Sequence[str], tokens: int, **options: Any
) -> Work:
    def work() -> int:
        traces = [ours(model, [prompt], tokens, **options)[0] for prompt in prompts]
        accepted, drafted, rounds = (sum(t.stats.get(n, 0) for t in traces) for n in ("accepted", "drafted", "rounds"))
        if rounds:
            notes[name] = f"{accepted} of {drafted} stood, {length(traces) / rounds:.2f} tokens a round"
        return length(traces)

    return work


class _Forgetful:
    """Logits that start from nothing whenever a text does anything but grow."""

    def __init__(self, model: Model, prompt_ids: list[int]) -> None:
        self._model, self._prompt_ids, self._batch, self._last = model, prompt_ids, model.batch(), []

    def after(self, tokens: list[int]) -> torch.Tensor:
        if tokens[:-1] != self._last:
            self._batch = self._model.batch()
        self._last = list(tokens)
        return self._batch.logits({0: Text(self._prompt_ids, tokens)})


@torch.inference_mode()
def power(repeats: int) -> None:
    model, options = cftokens.load("smol-135m"), {"decoder": "power", "block_size": 48, "mcmc_steps": 4}
    arm = Arm(model, Settings().changed(options | {"max_new_tokens": 96}))
    seconds, texts = {True: 0.0, False: 0.0}, {}
    for seed, prompt in enumerate(CHAT * repeats):
        request = arm.request(Prompt.of(prompt), seed)
        for clever in seconds:
            row, started = request.row(), time.perf_counter()
            ids = request.prompt_ids
            source = LogitCache(model.batch(), row) if clever else _Forgetful(model, ids)
            list(Chain(source.after, row, clever).run())
            seconds[clever] += time.perf_counter() - started
            assert texts.setdefault(seed, (request.prompt_ids, row.tokens))[1] == row.tokens
    print(f"| with reuse and early stopping | {seconds[False] / seconds[True]:.2f}x the naive chain |")
    print(f"| power sampling | {_mean_logprob(model, list(texts.values())):.3f} a token |")
    for temperature in (1, 0.7, 0.25):
        traces = ours(model, CHAT * repeats, 96, temperature=temperature, seed=0)
        pairs = [(trace.prompt_token_ids, trace.token_ids) for trace in traces]
        print(f"| temperature {temperature} | {_mean_logprob(model, pairs):.3f} a token |")


def _mean_logprob(model: Model, texts: list[tuple[list[int], list[int]]]) -> float:
    """At temperature 1."""
    return statistics.fmean(
        float(logits.log_softmax(0)[token])
        for prompt_ids, tokens in texts
        for logits, token in zip(scan(model, prompt_ids, tokens), tokens, strict=True)
    )
