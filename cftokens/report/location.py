"""The outline of where two models differ."""

from dataclasses import dataclass

from cftokens.attribution.layer_results import LocatedPart, Location
from cftokens.records.changes import quoted
from cftokens.report import phrases
from cftokens.report.outline import Bar, Card, Drawing, Lead, Outline, Part, Quote, Table, Terms

_LISTED = 10
TERMS = {
    "KL": "how far the next token's probabilities move (the KL divergence, in nats a token); 0 is no change",
    "Flips": "the share of steps at which the same random numbers pick another token",
}


@dataclass(frozen=True)
class Grid:
    """The parts in the order of the model, with a row for each layer and a column for each module."""

    modules: list[str]
    layers: dict[int, dict[str, LocatedPart]]


def outline(location: Location) -> Outline:
    parts: list[Part] = [Lead(answer(location)), method(location)]
    if changed(location):
        parts.append(Drawing("location.grid", [location]) if location.by == "module" else "")
        parts.append(_table(location))
    parts += [Terms(TERMS), whole(location)]
    if location.keep:
        parts.append(Card("advice", [advice(location), Quote(location.keep.model)]))
    return Outline("Where two models differ", parts)


def _table(location: Location) -> Table:
    """A page has every layer in its place. Modules, and all parts elsewhere, go by their size."""
    largest = changed(location)
    parts = in_model_order(location) if location.by == "layer" else largest
    rows: list[list[str | Bar]] = []
    for part in parts:
        is_kept = bool(location.keep and location.by == "layer" and part.layer in location.keep.layers)
        bar = Bar(share_of_largest(part, location), is_kept)
        rows.append([name(part) + (" (keep)" if is_kept else ""), bar, kl(part.kl), phrases.share(part.flip_rate)])
    footnote = ""
    if largest[_LISTED:]:
        left_out = phrases.count(len(largest) - _LISTED, "smaller part")
        footnote = f"Not listed: {left_out}. --html and --json give them all."
    listed = [parts.index(part) for part in largest[:_LISTED]]
    return Table(("Part", "", "KL", "Flips"), rows, kind="bars", listed=listed, footnote=footnote)


def name(part: LocatedPart) -> str:
    if part.layer is None:
        return f"the {part.module}"
    if part.module is None:
        return f"layer {part.layer}"
    return f"{part.module} in layer {part.layer}"


def kl(value: float) -> str:
    """Always with the same decimals, so that a column of them is easy to compare."""
    if value == 0:
        return "0"
    return "<0.00001" if value < 0.00001 else f"{value:.5f}"


def changed(location: Location) -> list[LocatedPart]:
    """The parts that make any difference, the largest first."""
    return [part for part in location.parts if part.kl or part.flip_rate]


def answer(location: Location) -> str:
    parts = changed(location)
    first, second = quoted(location.model), quoted(location.to)
    if not parts:
        return f"No part of {second} changes what {first} predicts on these texts."
    if len(parts) == 1:
        return f"{second} differs from {first} only in {name(parts[0])}."
    return f"{second} differs from {first} most in {name(parts[0])}, and then in {name(parts[1])}."


def method(location: Location) -> str:
    texts = phrases.count(location.texts, "text")
    return (
        f"Each part of the second model was put into the first, one at a time, and measured on {texts} that the first"
        f" wrote ({phrases.count(location.tokens, 'token')}). Layers count from 0."
    )


def whole(location: Location) -> str:
    return (
        f"The whole second model has a KL of {kl(location.kl)} and {phrases.share(location.flip_rate)} flips."
        " Parts interact, so their figures need not add up to that."
    )


def advice(location: Location) -> str:
    """It comes before the name of the variant."""
    assert location.keep
    count = len(location.keep.layers)
    layers = "the layer that matters most" if count == 1 else f"the {count} layers that matter most"
    return f"To leave {layers} unquantized, which adds {_size(location.keep.added_bytes)} of weights, try:"


def in_model_order(location: Location) -> list[LocatedPart]:
    def place(part: LocatedPart) -> float:
        if part.layer is not None:
            return part.layer
        return -1 if part.module == "embeddings" else float("inf")

    return sorted(location.parts, key=place)


def grid(location: Location) -> Grid:
    layers: dict[int, dict[str, LocatedPart]] = {}
    for part in in_model_order(location):
        if part.layer is not None:
            layers.setdefault(part.layer, {})[part.module or "whole layer"] = part
    modules = {module for row in layers.values() for module, part in row.items() if part.kl}
    return Grid(sorted(modules), layers)


def share_of_largest(part: LocatedPart, location: Location) -> float:
    return part.kl / (location.parts[0].kl or 1)


def _size(count: int) -> str:
    if count >= 10**9:
        return f"{count / 10**9:.2f} GB"
    if count >= 10**6:
        return f"{count / 10**6:.1f} MB"
    return f"{count / 10**3:.1f} kB"
