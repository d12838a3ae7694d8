"""Episodes at a terminal: one as a transcript, two side by side, and which call decided a score."""

from collections.abc import Sequence

from rich.console import Group, RenderableType
from rich.padding import Padding
from rich.table import Table
from rich.text import Text

from cftokens.attribution.call_results import EpisodeExplanation, ExplainedCall
from cftokens.records.episode import Episode
from cftokens.records.episode_comparison import EpisodeComparison
from cftokens.report import episode_phrases, phrases, transcript
from cftokens.report.terminal import harmless, line, table
from cftokens.report.transcript import Entry, Marked, Turn

#: For each side: the colour of what the other side lacks, and the brackets that mark it where there is no colour.
_MARKS = (("red", "[-", "-]"), ("green", "{+", "+}"))
#: The most characters that are shown of a message, or of a stretch that both sides have.
_LONGEST = 600
_COLUMN_WIDTH = 48
_LISTED = 10


def episode_view(episode: Episode) -> RenderableType:
    parts: list[RenderableType] = [
        line(episode_phrases.answer(episode), "bold"),
        line(f"Program: {episode_phrases.program(episode)} · seed {episode.seed}"),
    ]
    if episode.changes:
        parts.append(line(f"What was changed: {'; '.join(episode.changes)}"))
    for turn in transcript.turns(episode):
        heading = line(episode_phrases.heading(turn), "bold") + line(f" ({episode_phrases.facts(turn)})", "not bold")
        parts += [Text(), heading, _indented(_entries(turn.inputs), "dim"), _indented(_entries(turn.reply))]
    parts.append(Text())
    parts += [line(f"{label}: ", "bold") + line(text, "not bold") for label, text in episode_phrases.ending(episode)]
    return Group(*parts)


def episodes_view(comparison: EpisodeComparison, styled: bool) -> RenderableType:
    """Without styles, differences are marked as in a word diff."""
    a, b = comparison.factual, comparison.counterfactual
    alike, rest = transcript.turn_pairs(comparison)
    parts: list[RenderableType] = [
        line(episode_phrases.comparison_answer(comparison), "bold"),
        line(f"What was changed: {episode_phrases.changed(comparison)}"),
        line(comparison.unrepeatable or episode_phrases.noise(comparison)),
    ]
    if not rest and episode_phrases.ending(a) == episode_phrases.ending(b):
        return Group(*parts, Text(), _entries(episode_phrases.ending(b)))
    if alike and rest:
        parts.append(line(episode_phrases.alike(alike)))
    headings = line("Factual, the original", "bold"), line("Counterfactual, after the change", "bold")
    parts += [Text(), _columns(*headings)]
    for pair in rest:
        parts += [Text(), line(episode_phrases.pair_heading(pair), "bold")]
        if pair.shared_inputs:  # the last is what the model replies to
            parts.append(_indented(_entries(pair.shared_inputs[-1:]), "dim"))
        parts.append(_side_by_side(pair.sides(), styled))
    endings = transcript.compared(episode_phrases.ending(a), episode_phrases.ending(b))
    parts += [Text(), line("In the end", "bold"), _side_by_side(endings, styled)]
    marks = "Underlined words" if styled else "Words in [-these-] or {+these+} brackets"
    return Group(*parts, Text(), line(f"{marks} are on one side only. {episode_phrases.CALLS}"))


def calls_view(explanation: EpisodeExplanation) -> RenderableType:
    turns = transcript.turns(explanation.episode)
    parts: list[RenderableType] = [
        line(episode_phrases.explanation_answer(explanation), "bold"),
        line(episode_phrases.scored(explanation)),
    ]
    if explanation.unrepeatable:
        parts.append(line(explanation.unrepeatable))
    for top in episode_phrases.decisive(explanation)[:1]:
        parts += [Text(), line(f"At call {top.call} the model wrote:", "bold"), _reply(turns[top.call])]
        parts += [line("With other random numbers:", "bold"), _indented(_entries(episode_phrases.rival(top)))]
    rows = [_row(call, turns[call.call]) for call in explanation.calls[:_LISTED]]
    if rows:
        parts += [Text(), table(("Call", "Reply", "Reply changed", "Effect (95% interval)"), rows), Text()]
        parts += [line(f"{term}: {meaning}.") for term, meaning in episode_phrases.TERMS.items()]
    if explanation.calls[_LISTED:]:
        parts.append(line(f"These are the {_LISTED} most decisive calls. --html and --json list all."))
    return Group(*parts, line(episode_phrases.CALLS), line(episode_phrases.method(explanation)))


def _row(call: ExplainedCall, turn: Turn) -> tuple[object, ...]:
    return call.call, episode_phrases.first_words(turn, 32), phrases.share(call.changed), episode_phrases.effect(call)


def _reply(turn: Turn) -> RenderableType:
    return _indented(_entries([entry for entry in turn.reply if entry.label != transcript.THINKING]))


def _entries(entries: Sequence[Entry]) -> Text:
    return line("\n".join(f"{label}: {_shortened(text)}" for label, text in entries))


def _shortened(text: str) -> str:
    if len(text) <= _LONGEST:
        return text
    kept = _LONGEST // 3
    return f"{text[:kept]} [… {len(text) - 2 * kept:,} more characters, which --html shows …] {text[-kept:]}"


def _indented(text: Text, style: str = "") -> RenderableType:
    return Padding(text, (0, 0, 0, 2), style=style, expand=False) if text else Group()


def _side_by_side(sides: tuple[list[Marked], list[Marked]], styled: bool) -> Table:
    first, second = (_marked(side, marks, styled) for side, marks in zip(sides, _MARKS, strict=True))
    return _columns(first, second)


def _columns(first: Text, second: Text) -> Table:
    columns = Table.grid(padding=(0, 0, 0, 2), pad_edge=True)
    columns.add_column(width=_COLUMN_WIDTH, overflow="fold")
    columns.add_column(width=_COLUMN_WIDTH, overflow="fold")
    columns.add_row(first, second)
    return columns


def _marked(entries: list[Marked], marks: tuple[str, str, str], styled: bool) -> Text:
    colour, opening, closing = marks
    lines = []
    for label, stretches in entries:
        text = line(f"{label}: ")
        for stretch, is_shared in stretches:
            piece = harmless(_shortened(stretch))
            if is_shared or not piece:
                text.append(piece)
            elif styled:
                text.append(piece, f"underline {colour}")
            else:
                text.append(opening + piece + closing)
        lines.append(text)
    return Text("\n").join(lines) if lines else line("(no such call)", "dim")
