"""Making a trace: by sampling a text, or by finding noise for a text that already exists."""

import time
from collections import deque
from collections.abc import Callable
from dataclasses import replace
from typing import Any, Unpack

import torch

from cftokens.api._progress import check_log, listening
from cftokens.backends.pool import ModelLike, resolve
from cftokens.backends.protocol import Model
from cftokens.core.errors import InputError, warn
from cftokens.core.files import PathLike
from cftokens.core.names import DEFAULT_MODEL
from cftokens.core.prompt import Prompt, PromptLike
from cftokens.core.settings import Options, check_text
from cftokens.core.trace import Trace
from cftokens.engine import noise_source as couplings
from cftokens.engine.arm import Request, World
from cftokens.engine.options import read_options


def generate(
    prompt: PromptLike | Prompt,
    model: ModelLike = DEFAULT_MODEL,
    tokenizer: Any = None,
    *,
    system: str | None = None,
    raw: bool | None = None,
    on_text: Callable[[str], object] | None = None,
    log: PathLike | None = None,
    progress: bool = False,
    **options: Unpack[Options],
) -> Trace:
    """Sample a text from `model`, exactly, with noise that depends on the seed alone.

    `on_text` gets the text piece by piece. Ctrl-C raises `Interrupted`, which holds the trace so far.
    """
    settings, machine, draft = read_options(options)
    asked = Prompt.of(prompt, system, raw)
    check_log(settings, log)
    couplings.joint_for(settings, machine)
    world = World(resolve(model, machine, tokenizer), settings, machine, draft)
    request = world.request(asked)
    with listening(settings, on_text, log, progress) as listener:
        return world.generate_one(request, listener)


def observe(
    prompt: PromptLike | Prompt,
    text: str,
    model: ModelLike = DEFAULT_MODEL,
    tokenizer: Any = None,
    *,
    system: str | None = None,
    raw: bool | None = None,
    complete: bool = False,
    **options: Unpack[Options],
) -> Trace:
    """A trace of `text`, with noise drawn from its posterior given that `model` wrote it.

    Each seed is another draw. `complete` says that the model stopped at the text's end.
    """
    settings, machine, _ = read_options(options)
    asked = Prompt.of(prompt, system, raw)
    if not check_text(text, "--observed") and not complete:
        raise InputError("--observed is empty. Give the text that the model is supposed to have written.")
    if settings.coupling == "stream" or not settings.follows_noise:
        raise InputError("--observed cannot go with --coupling stream, --decoder power or --accept rejection. Drop it.")
    if stop := next((stop for stop in settings.stop if stop in text), None):
        raise InputError(f"The observed text holds {stop!r}, where --stop would have ended it. Drop that --stop.")
    settings = settings.changed({"decoder": "plain"})
    source, started = resolve(model, machine, tokenizer), time.perf_counter()
    prompt_ids, tokens = source.encode(asked), source.spell(text, asked)
    if complete:
        tokens.append(_stop_token(source, prompt_ids, tokens))
    if options.get("max_new_tokens") and len(tokens) > settings.max_new_tokens:
        warn(f"The observed text has {len(tokens)} tokens, which is more than --max-new-tokens.")
    settings = replace(settings, max_new_tokens=max(settings.max_new_tokens, len(tokens)))
    world, request = World(source, settings, machine), Request(asked, prompt_ids, settings.seed)

    with torch.inference_mode():
        evidence = couplings.weigh(source, settings, request.prompt_ids, tokens)
        noise = couplings.posterior(settings, evidence).onto(source.columns.keys)
        steps = []
        for index, token in enumerate(tokens):
            p = evidence.probabilities[index].to(source.columns.device, torch.float64)
            p[evidence.winners[index]] = evidence.chances[index]
            steps.append(replace(world.sampler.race(p[None], [noise], [index])[0], token_id=token))
    stats = {"seconds": round(time.perf_counter() - started, 4)}
    return replace(world.trace(request, steps, "stop" if complete else "length", stats), observed=True)


@torch.inference_mode()
def _stop_token(model: Model, prompt_ids: list[int], tokens: list[int]) -> int:
    """The stop id that the model finds likeliest after the text."""
    stops = sorted(token for token in model.table.stop_ids if token < model.columns.width)
    if not stops:
        raise InputError(f"{model.info.label} has no stop token, so it cannot have stopped. Drop --complete.")
    (logits,) = deque(model.scan(prompt_ids, [*tokens, stops[0]]), maxlen=1)
    return stops[int(logits[stops].argmax())]
