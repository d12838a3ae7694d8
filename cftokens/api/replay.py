"""Replay: would this model, under this noise, have written these tokens?"""

import statistics
from array import array
from collections.abc import Iterable, Iterator
from dataclasses import replace
from itertools import groupby, islice
from typing import Any, NamedTuple, Unpack

from cftokens.api.keywords import LoadKeywords
from cftokens.backends.pool import ModelLike, paired
from cftokens.base.errors import InputError, warn
from cftokens.engine.arm import Arm, Request
from cftokens.engine.edits import Edit
from cftokens.engine.replay_result import Mismatch, Replay
from cftokens.engine.session import Setup, session
from cftokens.engine.verification import Outcome, verify
from cftokens.options.names import LoadOptions
from cftokens.options.settings import Settings
from cftokens.records.episode import Episode
from cftokens.records.stored import TraceLike, as_stored, is_run, read_rows
from cftokens.records.trace import Trace
from cftokens.sampling.coupling import Coupling

_LISTED = 1000
_TRACES_AT_ONCE = 128
#: The coarsest rounding, that of 8-bit on a GPU, was seen to swap this share of tokens.
_MOST_NEAR_TIES = 0.05
_BY_CHANCE = 1e-4


class _Text(NamedTuple):
    """A trace that has its row's id and sample."""

    trace: Trace
    #: Its number, if it is a call of an episode.
    call: int | None = None


def replay(
    trace: TraceLike | Episode, model: ModelLike = None, tokenizer: Any = None, **options: Unpack[LoadKeywords]
) -> Replay:
    """Check a trace, the calls of an episode, or a whole run. With another `model`, audit whether that one wrote it.

    An episode's program is not run.
    """
    load, model = LoadOptions.of(options), paired(model, tokenizer)
    rows = read_rows(trace) if not isinstance(trace, Trace | Episode) and is_run(trace) else [as_stored(trace)]
    session.pool.register(model, load)
    result = _summary(_checked(_texts(rows), model, load))
    if not (result.tokens or result.unchecked):
        warn("Nothing was checked: the text has no token that was sampled.")
    return result


def _texts(rows: Iterable[Trace | Episode]) -> Iterator[_Text]:
    for row in rows:
        for number, call in enumerate(row.calls):
            yield _Text(replace(call, id=row.id, sample=row.sample), number if isinstance(row, Episode) else None)


def _checked(texts: Iterable[_Text], model: ModelLike, load: LoadOptions) -> Iterator[tuple[_Text, list[Outcome]]]:
    for _, alike in groupby(texts, _arm_of):
        while some := list(islice(alike, _TRACES_AT_ONCE)):
            traces = [text.trace for text in some]
            first = traces[0]
            _check_replayable(first)
            is_observed = any(trace.is_hindsight for trace in traces)
            session.check(first.model if model is None else model, Setup(_plain(first), load), is_observed)
            # The noise comes first: it may need another model, which must leave before this one comes.
            noises = [session.noise.of(trace, load) for trace in traces]
            arm = _arm(first, model, load)
            pairs = [(trace, _request(trace, arm, noise)) for trace, noise in zip(traces, noises, strict=True)]
            yield from zip(some, verify(pairs), strict=True)


def _check_replayable(trace: Trace) -> None:
    if trace.model.noise == "own":
        raise InputError(
            f"{trace.model.label} sampled this text with its own noise, so it cannot be replayed."
            " `cftokens audit` tests whether a model could have written it."
        )


def _arm_of(text: _Text) -> tuple:
    return text.trace.model, text.trace.draft, replace(text.trace.settings, seed=0)


def _arm(trace: Trace, model: ModelLike, load: LoadOptions) -> Arm:
    checker = session.pool.again(trace.model, model, load)
    if checker.info.hides_tokens:
        raise InputError(f"{checker.info.label} gives whole replies, so it cannot check tokens. Name a local --model.")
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


def _summary(checked: Iterable[tuple[_Text, list[Outcome]]]) -> Replay:
    tokens = wrong = near_ties = traces = differing = with_near_ties = unchecked = 0
    first = None
    margins = array("f")
    listed: list[Mismatch] = []
    for (trace, call), outcomes in checked:
        found = (outcome for outcome in outcomes if isinstance(outcome, Mismatch))
        mismatches = [replace(one, id=trace.id, sample=trace.sample, call=call) for one in found]
        real = [mismatch.step for mismatch in mismatches if not mismatch.near_tie]
        if trace.observed and not real:
            unchecked += 1
            continue
        with_near_ties += bool(mismatches and not real)
        if real:
            differing += 1
            first = real[0] if first is None else first
        traces += 1
        tokens += len(outcomes)
        wrong += len(mismatches)
        near_ties += len(mismatches) - len(real)
        listed += mismatches[: _LISTED - len(listed)]
        margins.extend(outcome for outcome in outcomes if isinstance(outcome, float))
    if first is None and _are_too_many(near_ties, tokens):
        first, differing = listed[0].step, with_near_ties
    median = statistics.median(margins) if margins else None
    agreement = 1 - wrong / max(tokens, 1)
    return Replay(tokens, agreement, first, near_ties, median, traces, differing, tuple(listed), unchecked)


def _are_too_many(near_ties: int, tokens: int) -> bool:
    """Rounding could account for each of them, but it would not cause so many."""
    from scipy.special import bdtrc  # slow to import, and few commands need it

    return near_ties > 0 and bdtrc(near_ties - 1, tokens, _MOST_NEAR_TIES) < _BY_CHANCE
