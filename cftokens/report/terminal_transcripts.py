"""The calls of episodes at a terminal: of one, or of two side by side."""

from collections.abc import Sequence

from rich.console import Group, RenderableType
from rich.padding import Padding
from rich.table import Table
from rich.text import Text

from cftokens.records.episode import Episode
from cftokens.records.episode_comparison import EpisodeComparison
from cftokens.report import episode_phrases, transcript
from cftokens.report.terminal import harmless, line
from cftokens.report.terminal_tokens import MARKS, marked_words
from cftokens.report.transcript import Entry, Marked, Turn

#: The most characters that are shown of a message, or of a stretch that both sides have.
_LONGEST = 600
_COLUMN_WIDTH = 48


def whole(episode: Episode) -> RenderableType:
    parts: list[RenderableType] = [line(f"Program: {episode_phrases.program(episode)} · seed {episode.seed}")]
    for turn in transcript.turns(episode):
        heading = line(episode_phrases.heading(turn), "bold") + line(f" ({episode_phrases.facts(turn)})", "not bold")
        parts += [Text(), heading, _indented(_entries(turn.inputs), "dim"), _indented(_entries(turn.reply))]
    parts.append(Text())
    parts += [line(f"{label}: ", "bold") + line(text, "not bold") for label, text in episode_phrases.ending(episode)]
    return Group(*parts)


def side_by_side(comparison: EpisodeComparison, styled: bool) -> RenderableType:
    """Without styles, differences are marked as in a word diff."""
    a, b = comparison.factual, comparison.counterfactual
    alike, rest = transcript.turn_pairs(comparison)
    if not rest and episode_phrases.ending(a) == episode_phrases.ending(b):
        return _entries(episode_phrases.ending(b))
    parts: list[RenderableType] = [line(episode_phrases.alike(alike)), Text()] if alike and rest else []
    headings = line("Factual, the original", "bold"), line("Counterfactual, after the change", "bold")
    parts.append(_columns(*headings))
    for pair in rest:
        parts += [Text(), line(episode_phrases.pair_heading(pair), "bold")]
        if pair.shared_inputs:  # the last is what the model replies to
            parts.append(_indented(_entries(pair.shared_inputs[-1:]), "dim"))
        parts.append(_side_by_side(pair.sides(), styled))
    endings = transcript.compared(episode_phrases.ending(a), episode_phrases.ending(b))
    parts += [Text(), line("In the end", "bold"), _side_by_side(endings, styled)]
    return Group(*parts, Text(), line(f"{marked_words(styled)} are on one side only. {episode_phrases.CALLS}"))


def rival(turn: Turn, other: Sequence[Entry], _styled: bool) -> RenderableType:
    """A call's reply, and another that it could have had."""
    reply = [entry for entry in turn.reply if entry.label != transcript.THINKING]
    return Group(
        line(f"At call {turn.number} the model wrote:", "bold"),
        _indented(_entries(reply)),
        line("With other random numbers:", "bold"),
        _indented(_entries(other)),
    )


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
    first, second = (_marked(side, marks, styled) for side, marks in zip(sides, MARKS, strict=True))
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
