"""Replay: would this model, under this noise, have written these tokens?"""

import statistics
from array import array
from collections.abc import Iterable, Iterator
from dataclasses import replace
from itertools import groupby, islice
from typing import Any, Unpack

from cftokens.api._session import session
from cftokens.api.keywords import LoadKeywords
from cftokens.backends.pool import ModelLike, paired
from cftokens.core.errors import warn
from cftokens.core.names import LoadOptions
from cftokens.core.results import Mismatch, Replay
from cftokens.core.settings import Settings
from cftokens.core.stored import TraceLike, as_trace, is_run, read_run
from cftokens.core.trace import Trace
from cftokens.engine.arm import Arm, Request
from cftokens.engine.edits import Edit
from cftokens.engine.session import Setup
from cftokens.engine.verification import Outcome, verify
from cftokens.sampling.coupling import Coupling

_LISTED = 1000
_TRACES_AT_ONCE = 128


def replay(trace: TraceLike, model: ModelLike = None, tokenizer: Any = None, **options: Unpack[LoadKeywords]) -> Replay:
    """Check a trace, or every trace of a run. With another `model`, audit whether that one wrote it."""
    load, model = LoadOptions.of(options), paired(model, tokenizer)
    traces = read_run(trace) if not isinstance(trace, Trace) and is_run(trace) else [as_trace(trace)]
    session.pool.register(model, load)
    turns = (replace(turn, id=row.id, sample=row.sample) for row in traces for turn in (*row.earlier, row))
    result = _summary(_checked(turns, model, load))
    if not result.tokens:
        warn("Nothing was checked: the text has no token that was sampled.")
    return result


def _checked(traces: Iterable[Trace], model: ModelLike, load: LoadOptions) -> Iterator[tuple[Trace, list[Outcome]]]:
    for _, alike in groupby(traces, lambda trace: (trace.model, trace.draft, replace(trace.settings, seed=0))):
        while some := list(islice(alike, _TRACES_AT_ONCE)):
            # The noise comes first: it may need another model, which must leave before this one comes.
            session.check(
                some[0].model if model is None else model,
                Setup(_plain(some[0]), load),
                any(one.is_hindsight for one in some),
            )
            noises = [session.noise.of(trace, load) for trace in some]
            arm = _arm(some[0], model, load)
            pairs = [(trace, _request(trace, arm, noise)) for trace, noise in zip(some, noises, strict=True)]
            yield from zip(some, verify(pairs), strict=True)


def _arm(trace: Trace, model: ModelLike, load: LoadOptions) -> Arm:
    checker = session.pool.again(trace.model, model, load)
    if trace.joint_vocabulary and checker.info.device != trace.model.device:
        warn(f"Stream noise differs by device, and this trace was made on {trace.model.device}.")
    return session.arm(checker, Setup(_plain(trace), load, trace.draft), 1, trace.joint_vocabulary)


def _plain(trace: Trace) -> Settings:
    return trace.settings.changed({"decoder": "plain"}) if trace.settings.follows_noise else trace.settings


def _request(trace: Trace, arm: Arm, noise: Coupling | None) -> Request:
    model, edit = arm.model, Edit.of(trace)
    ids = trace.prompt_token_ids if model.reads(trace) else model.encode(trace.prompt)
    if model.info == trace.model and model.encode(trace.prompt) != ids:
        warn("The trace's prompt no longer gives its prompt_token_ids. It is the ids that are replayed.")
    forced = edit.forced(model, trace.prompt)
    return Request(arm, trace.prompt, ids, trace.seed, forced, len(edit.forced_text), trace.start, inherited=noise)


def _summary(checked: Iterable[tuple[Trace, list[Outcome]]]) -> Replay:
    tokens = wrong = near_ties = traces = differing = 0
    first, margins = None, array("f")
    listed: list[Mismatch] = []
    for trace, outcomes in checked:
        mismatches = [replace(one, id=trace.id, sample=trace.sample) for one in outcomes if isinstance(one, Mismatch)]
        real = [mismatch.step for mismatch in mismatches if not mismatch.near_tie]
        first = real[0] if real and first is None else first
        tokens, wrong, traces = tokens + len(outcomes), wrong + len(mismatches), traces + 1
        near_ties, differing = near_ties + len(mismatches) - len(real), differing + bool(real)
        listed += mismatches[: _LISTED - len(listed)]
        margins.extend(outcome for outcome in outcomes if isinstance(outcome, float))
    median = statistics.median(margins) if margins else None
    return Replay(tokens, 1 - wrong / max(tokens, 1), first, near_ties, median, traces, differing, tuple(listed))
