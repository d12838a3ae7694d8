"""Counterfactuals: the same noise, in a world where something else has changed."""

from collections.abc import Callable
from typing import Any, Unpack

import torch

from cftokens.api._progress import check_log, listening
from cftokens.backends.pool import ModelLike, announce, resolve
from cftokens.backends.protocol import Model
from cftokens.core.comparison import Comparison
from cftokens.core.errors import InputError
from cftokens.core.files import PathLike
from cftokens.core.prompt import PromptLike
from cftokens.core.settings import Options, Settings
from cftokens.core.stored import TraceLike, as_trace
from cftokens.core.trace import Trace
from cftokens.engine import noise_source as couplings
from cftokens.engine.arm import Request, World
from cftokens.engine.edits import Edit
from cftokens.engine.options import read_options


def counterfactual(
    factual: TraceLike,
    model: ModelLike = None,
    tokenizer: Any = None,
    *,
    prompt: PromptLike | None = None,
    system: str | None = None,
    raw: bool | None = None,
    replace: tuple[str, str] | None = None,
    replace_at: int | None = None,
    hold_until: str | None = None,
    on_text: Callable[[str], object] | None = None,
    log: PathLike | None = None,
    progress: bool = False,
    **options: Unpack[Options],
) -> Comparison:
    """What `factual` would have been, under its own noise, with the given things changed.

    Whatever is left out stays as it was, so with no change the text is the factual's. `replace` forces
    (old, new) into the text, and `hold_until` keeps the factual from there to the end of that text.
    Another `seed` gives fresh noise: the control.
    """
    factual = as_trace(factual)
    settings, machine, draft = read_options(options, factual.settings)
    asked = factual.prompt.changed(prompt, system, raw)
    edit = Edit.of(factual, replace, hold_until, replace_at)
    check_log(settings, log)
    _check_hindsight(factual, settings)
    announce(model, tokenizer)

    # The noise comes first: it may need the factual's model, which must leave before the other comes.
    same_noise = (settings.seed, settings.coupling) == (factual.seed, factual.settings.coupling)
    origin = couplings.origin_for(factual, edit.start) if same_noise else None
    with torch.inference_mode():
        noise = couplings.inherited(origin, edit.start, machine) if origin else None

    target = resolve(factual.model if model is None else model, machine, tokenizer)
    joint = factual.joint_vocabulary if same_noise else None
    world = World(target, settings, machine, draft or factual.draft, joint_fingerprint=joint)
    same_ids = asked == factual.prompt and target.info == factual.model and not target.info.in_memory
    request = Request(
        asked,
        factual.prompt_token_ids if same_ids else target.encode(asked),
        settings.seed,
        edit.forced(target, asked),
        edit.start,
        origin,
        noise,
        _expected(factual, target) if same_noise else {},
    )
    with listening(settings, on_text, log, progress) as listener:
        return Comparison(factual, world.generate_one(request, listener))


def _check_hindsight(factual: Trace, settings: Settings) -> None:
    """An observation lives in its noise alone, so a world that does not use that noise would ignore it."""
    source: Trace | None = factual
    while source and not source.observed:
        source = source.origin
    ignores = settings.coupling != factual.settings.coupling or not settings.follows_noise
    if source and ignores and settings.seed == factual.seed:
        raise InputError(
            f"The observed text's noise was drawn for --coupling {factual.settings.coupling}. It cannot go with"
            " another coupling, --decoder power or --accept rejection. Drop that change."
        )


def _expected(factual: Trace, target: Model) -> dict[int, int]:
    """The factual as a free draft."""
    if not (target.reads(factual) and factual.settings.follows_noise):
        return {}
    return {step.index: step.token_id for step in factual.steps if not step.forced}
