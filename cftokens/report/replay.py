"""The outline of a replay."""

from cftokens.engine.replay_result import Mismatch, Replay
from cftokens.records.changes import quoted
from cftokens.report import phrases
from cftokens.report.outline import Lead, Outline, Part, Table

_LISTED = 10
_OBSERVED = "An observed text's random numbers were drawn to fit it, so they cannot show who wrote it."


def outline(replay: Replay, is_episode: bool = False) -> Outline:
    if replay.unchecked and not replay.tokens:
        return Outline("Replay", [Lead(f"The text is unchecked. {_OBSERVED}")])
    if not replay.tokens:
        return Outline(
            "Replay", [Lead("Nothing was checked: every token was forced by an edit, and none was sampled.")]
        )
    agreeing = round(replay.agreement * replay.tokens)
    parts: list[Part] = [
        Lead(_answer(replay, is_episode)),
        f"With the same random numbers, it picked {agreeing:,} of {phrases.count(replay.tokens, 'token')} again.",
    ]
    if replay.traces > 1:
        noun = "calls" if is_episode else "traces"
        parts.append(f"{replay.traces_differing:,} of {replay.traces:,} {noun} differ.")
    if replay.unchecked:
        parts.append(f"Left unchecked: {phrases.count(replay.unchecked, 'text')}. {_OBSERVED}")
    if replay.near_ties:
        ties = phrases.count(replay.near_ties, "step")
        is_the_cause = replay.first_mismatch is not None and agreeing + replay.near_ties == replay.tokens
        verdict = "But rounding does not swap so many." if is_the_cause else "Such a near-tie is allowed."
        parts.append(f"At {ties}, two tokens were so close that rounding can swap them. {verdict}")
    if replay.mismatches:
        rows = [_row(mismatch) for mismatch in replay.mismatches[:_LISTED]]
        parts.append(Table(("Step", "Recorded", "Picked now", "Behind by"), rows))
        parts.append(f"{phrases.STEPS} {phrases.RACE}")
        parts.append("“Behind by” is how far the recorded token's total now falls short of the highest.")
    if len(replay.mismatches) > _LISTED:
        parts.append(f"These are the first {_LISTED}. --json lists more.")
    return Outline("Replay", parts)


def _answer(replay: Replay, is_episode: bool) -> str:
    texts = "text" if replay.traces == 1 else "texts"
    if is_episode:
        texts = "episode's reply" if replay.traces == 1 else "episode's replies"
    if replay.first_mismatch is None:
        return f"The model reproduced the {texts}."
    place = f"step {replay.first_mismatch}"
    first = next((mismatch for mismatch in replay.mismatches if not mismatch.near_tie), None)
    if first and first.call is not None:
        place += f" of call {first.call}"
    return f"The model did not reproduce the {texts}: it first picks another token at {place}."


def _row(mismatch: Mismatch) -> tuple[str, ...]:
    step = str(mismatch.step)
    if mismatch.call is not None:
        step += f" of call {mismatch.call}"
    if mismatch.sample is not None:
        step += f" (id {mismatch.id}, sample {mismatch.sample})"
    gap = phrases.UNKNOWN if mismatch.gap is None else phrases.number(mismatch.gap, 3)
    if mismatch.near_tie:
        gap += " (near-tie)"
    return step, quoted(mismatch.recorded), quoted(mismatch.chosen), gap
