"""The sentences that describe a comparison of two texts, at a terminal and on a page."""

from collections.abc import Sequence

from cftokens.records.changes import changes_of, have_same_edit
from cftokens.records.comparison import Comparison, Side, is_unfinished
from cftokens.records.trace import Trace
from cftokens.report import phrases

_NOISE = "the random numbers that pick the tokens"


def answer(comparison: Comparison) -> str:
    """Whether the texts differ, and where."""
    if comparison.rivals is None:
        return "The texts are identical."
    traces = comparison.factual, comparison.counterfactual
    if comparison.goes_on:
        if min(traces, key=lambda trace: len(trace.text)).observed:
            return "Nothing differs within the observed text, and the other text goes on from its end."
        return "Nothing differs so far: one text goes on from where the other was interrupted."

    first, second = comparison.rivals
    place = f"step {first.step}"
    if second.step != first.step:
        place += f" (step {second.step} of the second text)"
    if first.own is None:
        return f"The texts agree until {place}, where the first text ends and the second goes on."
    if second.own is None:
        return f"The texts agree until {place}, where the second text ends and the first goes on."
    old, new = chosen(traces[0], first), chosen(traces[1], second)
    if _was_overruled(traces[1], second, first):
        return f"The constraint overruled the model at {place}, where {old} became {new}."
    return f"The texts first differ at {place}, where {old} became {new}."


def answer_for_several(comparisons: Sequence[Comparison]) -> str:
    differing = sum(differs(comparison) for comparison in comparisons)
    distinct = len({comparison.counterfactual.text for comparison in comparisons})
    return (
        f"The text changed in {differing:,} of {len(comparisons):,} comparisons,"
        f" which gave {phrases.count(distinct, 'distinct second text')}."
    )


def differs(comparison: Comparison) -> bool:
    return comparison.rivals is not None and not comparison.goes_on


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
    if not (a.settings.temperature and b.settings.temperature):
        return f"No noise in common: a text at temperature 0 does not use noise, {_NOISE}."
    if _source(a) != _source(b):
        return f"Different noise: {_NOISE} were not the same, so chance alone can make the texts differ."
    if not (a.settings.follows_noise and b.settings.follows_noise):
        return "Same seed: but power sampling and rejection use it in their own way, so chance can play a part."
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
