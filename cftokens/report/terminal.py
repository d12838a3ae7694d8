"""Results at a terminal. Text from users and models is always shown as text, never obeyed."""

import math
import re
from collections.abc import Iterable
from typing import Any

from rich import box
from rich.console import Group, RenderableType
from rich.table import Table
from rich.text import Text

from cftokens.core.comparison import Comparison, RunComparison, Side, align
from cftokens.core.explanation import Explanation
from cftokens.core.listing import Listed
from cftokens.core.results import Replay
from cftokens.core.trace import Rival, Trace
from cftokens.report import phrases
from cftokens.report.phrases import explained, interval, share

_CONTROLS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]")
_DECISIVE = 8
_EFFECTS = {
    **{-shade: f"black on {colour}" for shade, colour in enumerate(("#fde3d0", "#f9b98c", "#f08a4b"), 1)},
    **{shade: f"black on {colour}" for shade, colour in enumerate(("#dcebf9", "#a9cdf0", "#6eaae4"), 1)},
}
_SIDES = (("factual", "red", "[-", "-]"), ("counterfactual", "green", "{+", "+}"))


def harmless(text: str) -> str:
    """Escape sequences and direction overrides, spelled out."""
    return _CONTROLS.sub(lambda found: found[0].encode("unicode_escape").decode(), text)


def line(text: str, style: str = "") -> Text:
    return Text(harmless(text), style)


def table(header: Iterable[str], rows: Iterable[Iterable[Any]]) -> Table:
    made = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False)
    for name in header:
        made.add_column(line(name), overflow="fold")
    for row in rows:
        made.add_row(*(line(str(cell)) for cell in row))
    return made


def comparison_view(comparison: Comparison, styled: bool) -> RenderableType:
    """Without styles, differences are marked as in a word diff."""
    traces = comparison.factual, comparison.counterfactual
    spans = align(traces[0].text, traces[1].text)
    parts: list[RenderableType] = []
    for trace, other, (side, colour, opening, closing) in zip(traces, traces[::-1], _SIDES, strict=True):
        text, turn = Text("Thinking: " * (trace.reasoning is not None)), trace.reply_start
        for span in spans:
            at = getattr(span, side)
            for start, stop in ((at.start, min(at.stop, turn)), (max(at.start, turn), at.stop)):
                if piece := harmless(trace.text[start:stop]):
                    text.append("\nReply: " * (trace.reasoning is not None and start == turn))
                    style = f"underline {colour} " * (not span.same) + "dim" * (stop <= turn)
                    text.append(piece if styled or span.same else opening + piece + closing, style)
        parts += [line(f"{side.capitalize()}: {_arm(trace, other)}", "bold"), text, Text()]
    if comparison.rivals is None:
        return Group(*parts, line("The texts are identical."))
    if comparison.goes_on:
        return Group(*parts, line("One text goes on from where the other was interrupted."))
    summary = (
        f"Edit distance {comparison.edit_distance:.3f}. First divergence at character {comparison.first_divergence}"
    )
    before = traces[0].text[: traces[0].offsets[comparison.rivals[0].step]]
    return Group(*parts, line(f"{summary}, after {before[-30:]!r}:" if before else f"{summary}:"), _rivals(comparison))


def _arm(trace: Trace, other: Trace) -> str:
    """A trace's model, and whatever else sets it apart from the other."""
    theirs = vars(other.settings)
    notes = [
        f"{name.replace('_', ' ')} {value}" for name, value in vars(trace.settings).items() if value != theirs[name]
    ]
    if trace.prompt.system != other.prompt.system:
        notes.append(f"system {_short(trace.prompt.system or '')}")
    if (asked := trace.prompt.changed(system="").text) != other.prompt.changed(system="").text:
        notes.append(f"prompt {_short(asked)}")
    if trace.prompt.prefill != other.prompt.prefill:
        notes.append(f"prefill {_short(trace.prompt.prefill)}")
    if trace.prompt.chat_options != other.prompt.chat_options:
        notes += [f"{key}={value}" for key, value in (trace.prompt.chat_options or {}).items()]
    if trace.prompt.tools != other.prompt.tools:
        notes.append(phrases.count(len(trace.prompt.tools or ()), "tool"))
    flags = {"observed": trace.observed, "edited": trace.forced, "interrupted": trace.finish_reason == "interrupted"}
    return ", ".join([trace.model.label, *notes, *(name for name, holds in flags.items() if holds)])


def _short(text: str) -> str:
    return repr(text if len(text) <= 70 else text[:69] + "…")


def _rivals(comparison: Comparison) -> Table:
    assert comparison.rivals
    traces, sides = (comparison.factual, comparison.counterfactual), comparison.rivals
    rows = [
        [
            _token(trace, side),
            *(_thought(t, s, s.own if s is side else s.other) for t, s in zip(traces, sides, strict=True)),
        ]
        for trace, side in zip(traces, sides, strict=True)
    ]
    return table(("Token", "Factual", "Counterfactual"), rows)


def _token(trace: Trace, side: Side) -> str:
    if side.own is None:
        return "(cut off)"
    ended = side.step == len(trace.steps) - 1 and trace.finish_reason.startswith("stop")
    return repr(side.own.text) if side.own.text else "(end of text)" if ended else f"(token {side.own.token_id})"


def _thought(trace: Trace, side: Side, token: Rival | None) -> str:
    if side.own is None:
        return ""
    step = trace.steps[side.step]
    if token is None:
        return f"not in its top {len(step.rivals) + 1}"
    chance = "ruled out" if token.logprob is None else f"p {math.exp(token.logprob):.3g}"
    noise = "" if token.noise is None or not trace.settings.temperature else f", noise {token.noise:+.2f}"
    won = "forced" if step.forced else "chosen" if step.margin is None else f"won by {step.margin:.2f}"
    return chance + noise + (f", {won}" if token is side.own else "")


def explanation_view(explanation: Explanation, styled: bool) -> RenderableType:
    """Without styles, the steps that mattered are marked with their rank."""
    decisive = [step for step in explanation.steps if step.effect][:_DECISIVE]
    ranks, shades, text = {step.step: rank for rank, step in enumerate(decisive, 1)}, explanation.shades(), Text()
    for at, step in enumerate(explanation.trace.steps):
        piece = harmless(step.text)
        marked = f"[{ranks[at]}:{piece}]" if at in ranks and not styled else piece
        text.append(marked, _EFFECTS.get(shades.get(at, 0)))
    parts = [text, Text(), line(explained(explanation), "bold")]
    if not decisive:
        return Group(*parts)
    rows = [
        (
            ranks[s.step],
            s.step,
            repr(s.text),
            f"{s.doubt:.2f}",
            f"{s.necessity:.2f}",
            f"{phrases.effect(s.effect)} ({phrases.effect_interval(s.ci)})",
            repr(s.rival),
        )
        for s in decisive
    ]
    header, top = ("Rank", "Step", "Token", "Doubt", "Necessity", "Effect", "Rival"), decisive[0]
    rival = line(f"With {top.rival!r} at step {top.step}:", "bold"), line(top.rival_text or "")
    return Group(*parts, table(header, rows), Text(), *rival)


def runs_view(runs: RunComparison) -> RenderableType:
    text = (
        f"{runs.rows:,} rows in common: {share(runs.identical)} identical, mean edit distance {runs.edit_distance:.3f}."
    )
    if runs.first_divergence is not None:
        text += f" The others part at character {runs.first_divergence} (median)."
    if runs.difference is not None:
        text += f" The second scores {phrases.difference(runs.difference)} against the first ({interval(runs.ci)})."
    if rows := [f"{row.id} (sample {row.sample})" for row in runs.most_different[:5]]:
        text += f" Most different: {', '.join(rows)}."
    return line(text + (f" {runs.unmatched:,} rows are in one run only." if runs.unmatched else ""))


def replay_view(replay: Replay) -> RenderableType:
    if not replay.tokens:
        return line("Nothing was checked: every token was forced.", "bold")
    verdict = "reproduced" if replay.first_mismatch is None else "DIFFERS"
    parts: list[RenderableType] = [
        line(f"Replay {verdict}: {replay.agreement:.2%} of {replay.tokens:,} tokens agree.", "bold")
    ]
    if replay.traces > 1:
        parts.append(line(f"{replay.traces_differing:,} of {replay.traces:,} traces differ."))
    if replay.median_margin is not None:
        parts.append(line(f"Those that agree won by a median margin of {replay.median_margin:.2f}."))
    if replay.near_ties:
        parts.append(line(f"Near-ties, which rounding can account for: {replay.near_ties:,}."))
    if replay.first_mismatch is not None:
        parts.append(line(f"The first real mismatch is at step {replay.first_mismatch}."))
    rows = [
        (
            m.step if m.sample is None else f"{m.step} (id {m.id}, sample {m.sample})",
            repr(m.recorded),
            repr(m.chosen),
            ("" if m.gap is None else f"{m.gap:.3g}") + " (near-tie)" * m.near_tie,
        )
        for m in replay.mismatches[:10]
    ]
    return Group(*parts, *[table(("Step", "Recorded", "Chosen now", "Short by"), rows)] * bool(rows))


def vocabulary_view(info: dict[str, Any]) -> RenderableType:
    lengths, common = info["vocab_length"], info["common_tokens"]
    rows = [[a, *(f"{common[a].get(b, lengths[a]):,}" for b in lengths)] for a in lengths]
    summary = f"{info['joint_length']:,} joint entries, matched by {info['match']}."
    return Group(table(("Entries in common", *lengths), rows), Text(), line(summary))


def trace_view(trace: Trace) -> RenderableType:
    parts = [line(f"{trace.model.label} · {phrases.summary(trace)}", "bold")]
    parts += [line(f"Changed: {'; '.join(trace.changes)}")] * bool(trace.changes)
    parts += [line(f"{message.role}: {message.content or ''}") for message in trace.prompt.messages]
    parts += [line(f"prefill: {trace.prompt.prefill}")] * bool(trace.prompt.prefill)
    if trace.reasoning is not None:
        parts += [Text(), line(f"Thinking: {trace.reasoning}", "dim")]
    return Group(*parts, Text(), line(trace.reply), Text(), line(phrases.ending(trace), "dim"))


def listing_text(traces: list[Listed]) -> str:
    """Plain lines, since a table of thousands takes seconds to lay out."""
    width = min(max(len(one.model) for one in traces), 32)

    def cell(text: str, size: int) -> str:
        text = " ".join(text[: 4 * size].split())
        return (text if len(text) <= size else text[: size - 1] + "…").ljust(size)

    cells = (
        (one.id, one.time[:16].replace("T", " "), one.model.ljust(width), cell(one.prompt, 32), "; ".join(one.changes))
        for one in traces
    )
    lines = map("  ".join, cells)
    return "".join(harmless(text.replace("\n", " ").rstrip()) + "\n" for text in lines)
