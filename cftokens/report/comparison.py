"""The outline of a comparison of two texts."""

from collections.abc import Sequence
from functools import partial

from cftokens.options.settings import SERVER_NOISE
from cftokens.records.changes import changes_of, have_same_edit
from cftokens.records.comparison import Comparison, Side, is_unfinished
from cftokens.records.trace import Rival, Trace
from cftokens.report import phrases, terminal_tokens
from cftokens.report.outline import AtTerminal, Changed, Drawing, Heading, Lead, Note, Outline, Part, Table

_NOISE = "the random numbers that pick the tokens"


def outline(*comparisons: Comparison) -> Outline:
    if len(comparisons) == 1:
        return Outline("Counterfactual", _parts(comparisons[0]))
    parts: list[Part] = [Lead(answer_for_several(comparisons)), Drawing("tokens.contents", [comparisons])]
    for number, comparison in enumerate(comparisons, 1):
        title = f"Comparison {number} of {len(comparisons)}. Seed {comparison.factual.seed}"
        parts += [Heading(title, f"comparison-{number}"), *_parts(comparison)]
    return Outline("Counterfactual", parts)


def _parts(comparison: Comparison) -> list[Part]:
    parts: list[Part] = [
        Lead(answer(comparison)),
        Changed(changed(comparison)),
        Note(f"{noise(comparison)} {distance(comparison) or ''}".strip(), "noise"),
        Drawing("tokens.two_texts", [comparison], [AtTerminal(partial(terminal_tokens.two_texts, comparison))]),
    ]
    if differs(comparison) and has_races(comparison):
        parts += [Heading("The first difference"), Note(f"{phrases.STEPS} {race_note(comparison)}", "race")]
        parts.append(Drawing("tokens.races", [comparison], [_races(comparison)]))
    return parts


def answer(comparison: Comparison) -> str:
    """Whether the texts differ, and where."""
    if comparison.rivals is None:
        return "The texts are identical."
    traces = comparison.factual, comparison.counterfactual
    if comparison.goes_on:
        if min(traces, key=lambda trace: len(trace.text)).observed:
            return "Nothing differs within the observed text, and the other text goes on from its end."
        return "Nothing differs so far: one text goes on from where the other was interrupted."

    if not (has_races(comparison) or comparison.first_divergence):
        return "The texts differ from their first character."
    if not has_races(comparison):
        return f"The texts first differ after {phrases.count(comparison.first_divergence or 0, 'character')}."
    first, second = comparison.rivals
    step = f"step {first.step}"
    if second.step != first.step:
        step += f" (step {second.step} of the second text)"
    if first.own is None:
        return f"The texts agree until {step}, where the first text ends and the second goes on."
    if second.own is None:
        return f"The texts agree until {step}, where the second text ends and the first goes on."
    old, new = chosen(traces[0], first), chosen(traces[1], second)
    if _was_overruled(traces[1], second, first):
        return f"The constraint overruled the model at {step}, where {old} became {new}."
    return f"The texts first differ at {step}, where {old} became {new}."


def answer_for_several(comparisons: Sequence[Comparison]) -> str:
    differing = sum(differs(comparison) for comparison in comparisons)
    distinct = len({comparison.counterfactual.text for comparison in comparisons})
    return (
        f"The text changed in {differing:,} of {len(comparisons):,} comparisons,"
        f" which gave {phrases.count(distinct, 'distinct second text')}."
    )


def differs(comparison: Comparison) -> bool:
    return comparison.rivals is not None and not comparison.goes_on


def place(comparison: Comparison) -> str:
    """Of the first difference, for a table."""
    if not (comparison.rivals and differs(comparison)):
        return "none"
    return f"step {comparison.rivals[0].step}" if has_races(comparison) else f"character {comparison.first_divergence}"


def has_races(comparison: Comparison) -> bool:
    """A server's whole reply has none to show."""
    return not (comparison.factual.model.hides_tokens or comparison.counterfactual.model.hides_tokens)


def chosen(trace: Trace, side: Side) -> str:
    """The token that a text has at the first difference."""
    step = trace.steps[side.step]
    is_stop = side.step == len(trace.steps) - 1 and trace.finish_reason.startswith("stop")
    if is_stop and not step.text:
        return "the end of the text"
    return phrases.token(step)


def why_unrecorded(trace: Trace, side: Side, other_side: Side) -> str:
    """Why a text's race at the first difference has no figures for the other text's token."""
    if _was_overruled(trace, side, other_side):
        return "ruled out by the constraint"
    return f"not among the {len(trace.steps[side.step].rivals) + 1} tokens recorded here"


def _was_overruled(trace: Trace, side: Side, other_side: Side) -> bool:
    """Whether this text would have had the other text's token at the first difference, but for its constraint."""
    wanted, other = trace.steps[side.step].overruled, other_side.own
    if wanted is None or other is None:
        return False
    if other.text:
        return wanted.text == other.text
    return wanted.token_id == other.token_id  # a stop token has no text


def changed(comparison: Comparison) -> str:
    return "; ".join(changes_of(comparison.factual, comparison.counterfactual)) or "nothing"


def distance(comparison: Comparison) -> str | None:
    """None where the figure would count what one text adds after the other's unfinished end."""
    if not differs(comparison) or is_unfinished(comparison.factual) or is_unfinished(comparison.counterfactual):
        return None
    return f"In all, {phrases.share(comparison.edit_distance)} of the characters differ (the edit distance)."


def noise(comparison: Comparison) -> str:
    """Whether a difference between two texts can be put down to what was changed."""
    a, b = comparison.factual, comparison.counterfactual
    if SERVER_NOISE in (a.settings.coupling, b.settings.coupling):
        return "The noise was not shared: a server sampled with its own, so chance alone can make the texts differ."
    if not (a.settings.temperature and b.settings.temperature):
        return f"No noise in common: a text at temperature 0 does not use noise, {_NOISE}."
    if _source(a) != _source(b):
        return f"Different noise: {_NOISE} were not the same, so chance alone can make the texts differ."
    if not (a.settings.follows_noise and b.settings.follows_noise):
        return "Same seed: but power sampling and rejection use it in their own way, so chance can play a part."
    if not has_races(comparison):
        return "Same seed: the server uses our noise, so the texts share it as far as their tokens line up."
    if out_of_line(comparison):
        return (
            "Same seed, with steps out of line: the tokenizers split the text differently before this point,"
            f" so {_NOISE} were not the same here."
        )
    return f"Same noise: both texts were sampled with the same random numbers, so {_cause(comparison)}."


def _cause(comparison: Comparison) -> str:
    if changes_of(comparison.factual, comparison.counterfactual):
        return "any difference comes from the change"
    return "chance plays no part"


def out_of_line(comparison: Comparison) -> bool:
    """Whether the texts part in races with different noise, since their tokenizers took different steps there."""
    a, b = comparison.factual, comparison.counterfactual
    if comparison.rivals is None or not have_same_edit(a, b):  # an edit moves the noise on purpose
        return False
    first, second = comparison.rivals
    if first.own is None or second.own is None:
        return False
    x, y = a.steps[first.step], b.steps[second.step]
    if x.forced or y.forced:
        return False
    if a.settings.coupling == "clock":
        return _sampled_before(a, first.step) != _sampled_before(b, second.step)
    return x.index != y.index


def race_note(comparison: Comparison) -> str:
    """What the table of the first difference shows."""
    a, b = comparison.factual, comparison.counterfactual
    assert comparison.rivals
    steps = [trace.steps[side.step] for trace, side in zip((a, b), comparison.rivals, strict=True) if side.own]
    if any(step.forced for step in steps):
        return f"{phrases.RACE} A forced token was put there by an edit, and uses no noise."
    if not have_same_edit(a, b):
        return f"{phrases.RACE} After an edit, a text goes on with the noise that followed the old words."
    return phrases.RACE


def _sampled_before(trace: Trace, step: int) -> list[str]:
    return [earlier.text for earlier in trace.steps[:step] if not earlier.forced]


def _source(trace: Trace) -> tuple:
    """What a trace's noise comes from."""
    root = trace
    while root.origin and not root.observed:
        root = root.origin
    observation = root.observed and (root.model.name, root.prompt_token_ids, root.token_ids, root.settings.temperature)
    return (
        trace.seed,
        trace.settings.coupling,
        observation,
        trace.joint_vocabulary and (trace.joint_vocabulary, trace.model.device),
    )


def _races(comparison: Comparison) -> Table:
    assert comparison.rivals
    a, b = comparison.factual, comparison.counterfactual
    first, second = comparison.rivals
    rows = [*_race("Factual", a, first, b, second), *_race("Counterfactual", b, second, a, first)]
    return Table(("Text", "Token", "Probability", "Noise", "Total", ""), rows)


def _race(role: str, trace: Trace, side: Side, other: Trace, other_side: Side) -> list[tuple[str, ...]]:
    """The token that a text chose, and then how the other text's token fared against it."""
    if side.own is None:
        return [(role, "", "", "", "", "the text had ended")]
    step = trace.steps[side.step]
    outcome = "forced" if step.forced else "picked"
    rows: list[tuple[str, ...]] = [(role, chosen(trace, side), *_figures(side.own), outcome)]
    if other_side.own is None:
        return rows
    name = chosen(other, other_side)
    if side.other:
        rows.append(("", name, *_figures(side.other), ""))
    else:
        rows.append(("", name, "", "", "", why_unrecorded(trace, side, other_side)))
    return rows


def _figures(token: Rival) -> tuple[str, str, str]:
    probability = "ruled out" if token.logprob is None else phrases.probability(token.logprob)
    return probability, phrases.signed(token.noise), phrases.total(token)
