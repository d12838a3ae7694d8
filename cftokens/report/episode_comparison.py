"""The outline of a comparison of two episodes."""

from functools import partial

from cftokens.options.settings import SERVER_NOISE
from cftokens.records.episode import Episode
from cftokens.records.episode_changes import episode_changes
from cftokens.records.episode_comparison import EpisodeComparison
from cftokens.report import terminal_transcripts
from cftokens.report.episode_phrases import recorded_words
from cftokens.report.outline import (
    AtTerminal,
    Card,
    Changed,
    Drawing,
    Lead,
    Note,
    Outline,
    Part,
)
from cftokens.text.numbered_words import without_numbers

_LISTED = 12


def outline(comparison: EpisodeComparison) -> Outline:
    calls = AtTerminal(partial(terminal_transcripts.side_by_side, comparison))
    parts: list[Part] = [
        Lead(answer(comparison)),
        Changed(changed(comparison)),
        Card("warning", [comparison.unrepeatable]) if comparison.unrepeatable else Note(noise(comparison), "noise"),
        Note(recorded_words(comparison.counterfactual.recorded_words), "noise"),
        Drawing("transcript.side_by_side", [comparison], [calls]),
    ]
    return Outline("Counterfactual episode", parts)


def answer(comparison: EpisodeComparison) -> str:
    a, b = comparison.factual, comparison.counterfactual
    ending = _how_endings_differ(a, b)
    if comparison.first_call is not None:
        rest = f"and {ending}" if ending else "but the program printed the same"
        return f"The episodes first differ at call {comparison.first_call}, {rest}."
    if a.text != b.text and a.failure == b.failure and without_numbers(a.text) == without_numbers(b.text):
        return "Every reply is the same in both episodes, and what the program printed differs only in its numbers."
    if ending:
        return f"Every reply is the same in both episodes, but {ending}."
    return "Every reply is the same in both episodes, and so is what the program printed."


def changed(comparison: EpisodeComparison) -> str:
    a, b = comparison.factual, comparison.counterfactual
    return "; ".join(b.changes or episode_changes(a, b)) or "nothing"


def noise(comparison: EpisodeComparison) -> str:
    """Whether a difference between two episodes can be put down to what was changed."""
    a, b = comparison.factual, comparison.counterfactual
    both = [(a.calls[i], b.calls[j]) for i, j in comparison.pairs if i is not None and j is not None]
    if any(call.settings.coupling == SERVER_NOISE for call in (*a.calls, *b.calls)):
        return "The noise was not shared: a server sampled with its own, so chance alone can make new replies differ."
    if a.calls and b.calls and not both:
        return "Different noise: the calls begin with other user messages, so they got other random numbers."
    if any((first.seed, first.settings.coupling) != (second.seed, second.settings.coupling) for first, second in both):
        return "Different noise: some calls got other random numbers, so chance alone can make them differ."
    if not all(first.settings.temperature and second.settings.temperature for first, second in both):
        return "Same seed: but a call at temperature 0 uses no random numbers."
    if not all(first.settings.follows_noise and second.settings.follows_noise for first, second in both):
        return "Same seed: but power sampling and rejection use it in their own way, so chance can play a part."
    fresh = sorted(set(range(len(b.calls))) - set(comparison.kept_noise))
    if fresh:
        return (
            f"Partly the same noise: in the counterfactual, {_calls(comparison.kept_noise)} kept the factual's random"
            f" numbers. There was no match for {_calls(fresh)}, which got new ones, so chance plays a part there."
        )
    return "Same noise: each call that both episodes made was sampled with the same random numbers."


def _calls(numbers: list[int]) -> str:
    more = f" and {len(numbers) - _LISTED:,} more" if numbers[_LISTED:] else ""
    return f"call{'s' * (len(numbers) > 1)} {', '.join(map(str, numbers[:_LISTED]))}{more}"


def _how_endings_differ(a: Episode, b: Episode) -> str | None:
    if b.failure and b.failure != a.failure:
        return f"after the change the program {b.failure}"
    if a.failure and not b.failure:
        return "after the change the program no longer fails"
    if a.text != b.text:
        return "the program printed something else"
    return None
