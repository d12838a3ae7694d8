"""Finding noise for a text that already exists."""

import time
from collections import deque
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, Unpack

import torch

from cftokens.api.keywords import GenerateKeywords
from cftokens.backends.pool import ModelLike, paired
from cftokens.backends.protocol import Model, Tokens
from cftokens.base.errors import InputError, warn
from cftokens.base.option import check_text
from cftokens.engine.arm import Arm, Request
from cftokens.engine.noise_source import evidence_for
from cftokens.engine.session import session
from cftokens.engine.teacher_forcing import scan
from cftokens.options.chat import ChatOptions
from cftokens.options.names import DEFAULT_MODEL
from cftokens.options.option_set import OptionSet
from cftokens.options.settings import Settings
from cftokens.records.trace import Trace
from cftokens.sampling.coupling import coupling_named
from cftokens.sampling.hindsight import Evidence
from cftokens.text.chat_template import uses_template
from cftokens.text.prompt import Prompt, PromptLike


def observe(
    prompt: PromptLike | Prompt,
    text: str,
    model: ModelLike = DEFAULT_MODEL,
    tokenizer: Any = None,
    *,
    system: str | None = None,
    raw: bool | None = None,
    complete: bool = False,
    **options: Unpack[GenerateKeywords],
) -> Trace:
    """A trace of `text`, with noise drawn from its posterior given that `model` wrote it.

    Each seed is another draw. `complete` says that the model stopped at the text's end.
    """
    given = OptionSet.parse({**options, "system": system, "raw": raw}, Settings, ChatOptions)
    return observe_each(given.chat.prompt(prompt), text, paired(model, tokenizer), [None], complete, given)[0]


def observe_each(
    prompt: Prompt, text: str, model: ModelLike, seeds: Sequence[int | None], complete: bool, options: OptionSet
) -> list[Trace]:
    """A draw for each seed. The model reads the text once."""
    setup = session.setup(options)
    settings = setup.settings
    if not check_text(text, "--observed") and not complete:
        raise InputError("--observed is empty. Give the text that the model is supposed to have written.")
    if coupling_named(settings.coupling).needs_vocabulary or not settings.follows_noise:
        raise InputError("--observed cannot go with --coupling stream, --decoder power or --accept rejection. Drop it.")
    if stop := next((stop for stop in settings.stop if stop in text), None):
        raise InputError(f"The observed text holds {stop!r}, where --stop would have ended it. Drop that --stop.")
    session.check(model, setup, is_observed=True)
    source, started = session.pool.get(model, setup.load), time.perf_counter()
    prompt_ids, tokens = source.encode(prompt), source.spell(text, prompt)
    if complete:
        tokens.append(_stop_token(source, settings, prompt, prompt_ids, tokens))
    limit = settings.limit_for(uses_template(source.table, prompt))
    if settings.max_new_tokens and len(tokens) > limit:
        warn(f"The observed text has {len(tokens)} tokens, which is more than --max-new-tokens.")
    arm = Arm(source, settings.changed({"decoder": "plain", "max_new_tokens": max(limit, len(tokens))}))

    requests = [Request(arm, prompt, prompt_ids, settings.seed if seed is None else seed) for seed in seeds]
    requests[0].check_allowed(tokens, "The observed text")
    evidence = evidence_for(arm.model, arm.settings, prompt, prompt_ids, tokens)
    traces = [_draw(request, tokens, evidence, "stop" if complete else "length", started) for request in requests]
    session.noise.remember(traces[0], evidence)
    return traces


@torch.inference_mode()
def _draw(request: Request, tokens: Tokens, evidence: Evidence, reason: str, started: float) -> Trace:
    arm, steps = request.arm, []
    noise = coupling_named(arm.settings.coupling).posterior(request.seed, evidence).onto(arm.model.columns.keys)
    for index, token in enumerate(tokens):
        p = evidence.probabilities[index].double()
        p[evidence.winners[index]] = evidence.chances[index]
        p = p.to(arm.model.columns.device, non_blocking=True)
        steps.append(replace(arm.sampler.race(p[None], [noise], [index])[0], token_id=token))
    return replace(request.trace(steps, reason, {"seconds": round(time.perf_counter() - started, 4)}), observed=True)


@torch.inference_mode()
def _stop_token(model: Model, settings: Settings, prompt: Prompt, prompt_ids: Tokens, tokens: Tokens) -> int:
    """The stop id that the model finds likeliest after the text."""
    stops = sorted(token for token in model.table.stop_ids if token < model.columns.width)
    if not stops:
        raise InputError(f"{model.info.label} has no stop token, so it cannot have stopped. Drop --complete.")
    (logits,) = deque(scan(model, prompt_ids, [*tokens, stops[0]], settings=settings, prompt=prompt), maxlen=1)
    return stops[int(logits[stops].argmax())]
