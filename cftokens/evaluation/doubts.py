"""Which of a study's rows are no fair measurement of their arm. Their score is unknown."""

from collections.abc import Callable, Sequence
from functools import cache

import numpy as np

from cftokens.base.errors import Error
from cftokens.evaluation.evidence import Doubt
from cftokens.evaluation.selection import Selection
from cftokens.records.record import Record
from cftokens.records.trace import ENDED_BY_SERVER
from cftokens.runs.opening import PromptRun
from cftokens.runs.program_plan import ProgramPlan
from cftokens.runs.prompt_plan import PromptPlan
from cftokens.text.chat_template import call_format

#: Whether the scorer stops reading a reply before its end.
StopsEarly = Callable[[str], bool]


def doubts_of(runs: Sequence[PromptRun], selection: Selection, stops_early: StopsEarly) -> np.ndarray:
    """[arms, prompts, samples]: each row's `Doubt`, or None."""
    shape = (len(runs), len(selection.prompts), selection.samples)
    doubts = np.full(shape, None, dtype=object)
    made_call = np.zeros(shape, dtype=bool)
    can_read_calls = cache(_can_read_calls)
    for arm, prompt, sample in np.ndindex(shape):
        plan, row = runs[arm].plan, selection.row(runs[arm], prompt, sample)
        made_call[arm, prompt, sample] = bool(row.calls)
        if row.failure and not row.calls:  # so the model had no part in the failure
            doubts[arm, prompt, sample] = Doubt.EARLY_FAILURE
        elif row.episode and row.episode.abandoned:
            doubts[arm, prompt, sample] = Doubt.ABANDONED_CALL
        elif _prints_others_reply(row, selection.row(runs[0], prompt, sample)):
            doubts[arm, prompt, sample] = Doubt.OTHERS_REPLY
        elif any(call.finish_reason in ENDED_BY_SERVER for call in row.calls):
            doubts[arm, prompt, sample] = Doubt.ENDED_BY_SERVER
        elif _is_cut_by_default(plan, row, stops_early):
            doubts[arm, prompt, sample] = Doubt.CUT_OFF
        elif any(call.has_unread_call for call in row.calls) and not can_read_calls(plan):
            doubts[arm, prompt, sample] = Doubt.UNREAD_CALL

    # A program may need no model for some prompts. But then it needs none for them in any arm or sample.
    call_was_due = made_call.any(axis=(0, 2), keepdims=True) | ~made_call.any(axis=(1, 2), keepdims=True)
    doubts[call_was_due & ~made_call & ~doubts.astype(bool)] = Doubt.NO_CALL
    return doubts


def have_template_alone(runs: Sequence[PromptRun]) -> frozenset[int]:
    """The arms that have a chat template, if the first has none and nobody said that it should not."""
    first = runs[0].plan
    if first.is_chat is not False or first.prompt(0).raw:
        return frozenset()
    chat_arms = frozenset(arm for arm, run in enumerate(runs) if run.plan.is_chat)
    return frozenset() if chat_arms and first.table().ends_prompts else chat_arms


def _prints_others_reply(row: Record, first: Record) -> bool:
    """So a program's cache shows, if some of its calls still reach the model."""
    output = row.text.strip()
    if not (output and row.text == first.text and 0 < len(row.calls) < len(first.calls)):
        return False
    return any(output in call.text for call in first.calls) and not any(output in call.text for call in row.calls)


def _is_cut_by_default(plan: PromptPlan, row: Record, stops_early: StopsEarly) -> bool:
    """A limit that somebody chose is part of the task."""
    if isinstance(plan, ProgramPlan) and row.episode:
        calls = zip(row.episode.requests, row.calls, strict=True)
        return any(call.is_cut_off and not plan.limit_is_set(request.question) for request, call in calls)
    if plan.settings.max_new_tokens or not row.is_cut_off:
        return False
    return any(turn.is_cut_off for turn in row.calls[:-1]) or not stops_early(row.reply)


def _can_read_calls(plan: PromptPlan) -> bool:
    """If the form of a family's calls is known, one that cannot be read is the model's own mistake."""
    try:
        return call_format(plan.table()) != "unknown"
    except Error:  # the model is gone
        return False
