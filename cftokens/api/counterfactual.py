"""Counterfactuals: the same noise, where something else has changed."""

import dataclasses
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from cftokens.api._progress import check_log, generate_with_progress
from cftokens.api._session import session
from cftokens.backends.pool import ModelLike, paired
from cftokens.backends.protocol import Model
from cftokens.core.comparison import Comparison, check_same_prompt
from cftokens.core.errors import InputError
from cftokens.core.files import PathLike
from cftokens.core.prompt import PromptLike
from cftokens.core.settings import Settings
from cftokens.core.stored import TraceLike, as_trace
from cftokens.core.trace import Trace
from cftokens.engine.arm import Request
from cftokens.engine.edits import Edit
from cftokens.engine.noise_source import origin_for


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
    **options: Any,
) -> Comparison:
    """What `factual` would have been, under its own noise, with the given things changed.

    Whatever is left out stays as it was, so with no change the text is the factual's. `replace` forces
    (old, new) into the text, and `hold_until` keeps the factual from there to the end of that text.
    Another `seed` gives fresh noise: the control.
    """
    factual, model = as_trace(factual), paired(model, tokenizer)
    asked, edit = (prompt, system, raw), (replace, hold_until, replace_at)
    ((_, trace),) = counterfactual_each([factual], model, asked, edit, on_text, log, progress, **options)
    return Comparison(factual, trace)


def counterfactual_each(
    factuals: Sequence[Trace],
    model: ModelLike,
    asked: tuple[PromptLike | None, str | None, bool | None],
    edit: tuple[tuple[str, str] | None, str | None, int | None],
    on_text: Callable[[str], object] | None = None,
    log: PathLike | None = None,
    progress: bool = False,
    **options: Any,
) -> Iterator[tuple[int, Trace]]:
    """One batch for factuals of one arm: each one's number and its counterfactual, as that finishes.

    `seed` is the first one's, and the others' seeds move with it.
    """
    first = factuals[0]
    setup = session.setup(options, base=first.settings)
    settings, load = setup.settings, setup.load
    prompts = [factual.prompt.changed(*asked) for factual in factuals]
    edits = [Edit.of(factual, *edit) for factual in factuals]
    check_log(settings, log)
    _check_hindsight(first, settings)
    session.pool.register(model, load)

    # The noise comes first: it may need the factual's model, which must leave before the other comes.
    same_noise = (settings.seed, settings.coupling) == (first.seed, first.settings.coupling)
    origins = [origin_for(one.factual, one.start) if same_noise else None for one in edits]
    noises = [
        session.noise.inherited(origin, one.start, load) if origin else None
        for origin, one in zip(origins, edits, strict=True)
    ]

    # A name without the dtype that the factual asked for is a change of dtype.
    target = session.pool.again(first.model, model, load, keep_dtype=False)
    setup = dataclasses.replace(setup, draft=setup.draft or first.draft)
    arm = session.arm(target, setup, joint_fingerprint=first.joint_vocabulary if same_noise else None)
    requests = []
    for factual, prompt, one, origin, noise in zip(factuals, prompts, edits, origins, noises, strict=True):
        same_ids = prompt == factual.prompt and target.info == factual.model and not target.info.in_memory
        ids = factual.prompt_token_ids if same_ids else target.encode(prompt)
        seed, forced = factual.seed + settings.seed - first.seed, one.forced(target, prompt)
        # In a batch, one row's long guess would lengthen the pass of all the others.
        expected = _expected(factual, target) if same_noise and len(factuals) == 1 else {}
        requests.append(
            Request(arm, prompt, ids, seed, forced, len(one.forced_text), one.start, origin, noise, expected)
        )
    if prompts[0] == first.prompt and target.info.vocabulary == first.model.vocabulary:
        check_same_prompt((first.model.label, target.info.label), (first.prompt_token_ids, requests[0].prompt_ids))
    return generate_with_progress(requests, on_text, log, progress)


def _check_hindsight(factual: Trace, settings: Settings) -> None:
    """An observation lives in its noise alone, so an arm that does not use that noise would ignore it."""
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
