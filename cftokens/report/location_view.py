"""Where two models differ, at a terminal."""

from rich.console import Group, RenderableType
from rich.text import Text

from cftokens.attribution.layer_results import Location
from cftokens.report import location_phrases, phrases
from cftokens.report.terminal import line, table

_LISTED = 10
_LONGEST_BAR = 20


def location_view(location: Location) -> RenderableType:
    changed = location_phrases.changed(location)
    lines: list[RenderableType] = [
        line(location_phrases.answer(location), "bold"),
        line(location_phrases.method(location)),
        Text(),
    ]
    rows = []
    for part in changed[:_LISTED]:
        bar = "█" * round(_LONGEST_BAR * location_phrases.share_of_largest(part, location))
        rows.append((location_phrases.name(part), location_phrases.kl(part.kl), phrases.share(part.flip_rate), bar))
    if rows:
        lines += [table(("Part", "KL", "Flips", ""), rows), Text()]
    if changed[_LISTED:]:
        left_out = phrases.count(len(changed) - _LISTED, "smaller part")
        lines.append(line(f"Not listed: {left_out}. --html and --json give them all."))
    lines += [line(f"{term}: {meaning}.") for term, meaning in location_phrases.TERMS.items()]
    lines.append(line(location_phrases.whole(location)))
    if location.keep:
        lines += [Text(), line(location_phrases.advice(location)), line(location.keep.model, "bold")]
    return Group(*lines)
