"""The outline of a dry run."""

import textwrap

from cftokens.report import phrases
from cftokens.report.outline import (
    Heading,
    Lead,
    Outline,
    Part,
    Quote,
    Table,
)
from cftokens.report.runs import ROWS
from cftokens.runs.dry_run import ArmPreview, DryRun, Limits

_SHOWN = 2000  # characters from each end of a text


def outline(dry: DryRun) -> Outline:
    parts: list[Part] = [Lead(_answer(dry)), *_forecast(dry)]
    if len(dry.arms) > 1:
        rows = [(arm.name, f"{arm.missing:,}", duration(arm.seconds)) for arm in dry.arms]
        parts.append(Table(["Arm", "Rows to make", "Time to make them"], rows))
    parts += [_usage(arm) for arm in dry.arms if arm.requests]

    parts.append(f"Read {'; '.join([phrases.count(dry.prompts, 'prompt'), *dry.notes])}.")
    if dry.limits:
        parts.append(_limits(dry.limits, dry.prompts))
    parts.append(f"Columns left unused: {', '.join(dry.unused_columns) or 'none'}")
    for prompt in dict.fromkeys(arm.prompt for arm in dry.arms):
        names = ", ".join(arm.name for arm in dry.arms if arm.prompt == prompt)
        parts += _block(f"The first prompt (id {dry.id}), as it will be given to {names}:", prompt)
    for turn in dry.later:
        parts += _block("After the reply, the user says:", turn)
    parts += ["The file gives no answer for it."] if dry.answer is None else _block("Its answer:", dry.answer)
    return Outline("Dry run", parts)


def duration(seconds: float) -> str:
    if seconds < 90:
        return f"{seconds:.0f} s"
    hours, minutes = divmod(round(seconds / 60), 60)
    return f"{hours:,} h {minutes} min" if hours else f"{minutes} min"


def _answer(dry: DryRun) -> str:
    if not dry.missing:
        return "This command would make no rows, since they are all stored."
    return f"This command would make {phrases.count(dry.missing, 'row')}, in about {duration(max(dry.seconds, 1))}."


def _forecast(dry: DryRun) -> list[str]:
    sentences = [f"{ROWS} The whole job has {dry.total:,}. This dry run has stored nothing."]
    tried = sum(arm.trial_rows for arm in dry.arms)
    if tried:
        sentences.append(f"The time is a forecast from {phrases.count(tried, 'trial row')}.")
    if tried and len(dry.arms) > 1:
        sentences.append("It includes any cross-scoring, but not a judge or a scorer of your own.")
    if dry.assumes_limit:
        sentences.append("Some of them had not ended in time. They are taken to run to --max-new-tokens.")
    cut_off = sum(arm.cut_off for arm in dry.arms)
    if cut_off:
        sentences.append(f"Trial rows that were cut off: {cut_off:,}. --max-new-tokens sets the limit.")
    return sentences


def _usage(arm: ArmPreview) -> str:
    requests = f"For its rows, {arm.name} would get about {phrases.count(arm.requests or 0, 'request')}"
    if not (arm.prompt_tokens and arm.tokens):
        return f"{requests}. It does not count tokens."
    return f"{requests}, read about {arm.prompt_tokens:,} tokens, and write about {arm.tokens:,}."


def _limits(limits: Limits, prompts: int) -> str:
    counted = "" if limits.clusters == prompts else f"They count as {limits.clusters:,}, since some belong together. "
    return (
        f"{counted}No gate on these prompts can pass with a --max-drop below {limits.smallest:.2g}. If a tenth of the"
        f" scores change, an equally good arm passes four times in five at a --max-drop of about {limits.usual:.2g}."
    )


def _block(title: str, text: str) -> list[Part]:
    if len(text) > 2 * _SHOWN:
        text = f"{text[:_SHOWN]}\n[{len(text) - 2 * _SHOWN:,} more characters, which --json shows]\n{text[-_SHOWN:]}"
    return [Heading(title), Quote(textwrap.indent(text, "    "))]
