"""The sentences that describe episodes, at a terminal and on a page."""

import shlex

from cftokens.attribution.call_results import EpisodeExplanation, ExplainedCall
from cftokens.records.changes import quoted
from cftokens.records.episode import Episode
from cftokens.records.episode_changes import episode_changes
from cftokens.records.episode_comparison import EpisodeComparison
from cftokens.report import layout, phrases
from cftokens.report.explanation_phrases import average_instead
from cftokens.report.transcript import Entry, Turn, TurnPair, written_reply

CALLS = "A call is one request of the program to the model, and calls count from 0."
#: The columns of the table of calls.
TERMS = {
    "Reply changed": "the share of tries in which the model replied differently",
    "Effect": "this episode's score, minus the average score of the tries; below 0, the reply lowered the score",
}
#: An output that is longer is not quoted in a sentence.
_QUOTED_LENGTH = 80


def answer(episode: Episode) -> str:
    models = " and ".join(dict.fromkeys(trace.model.label for trace in episode.calls))
    calls = f"{phrases.count(len(episode.calls), 'call')} to {models}" if episode.calls else "no call"
    if episode.failure:
        return f"The program made {calls}, and {episode.failure}."
    return f"The program printed {_output(episode.text)} and made {calls}."


def program(episode: Episode) -> str:
    return shlex.join(episode.program.command)


def heading(turn: Turn) -> str:
    """Most calls go on from the one before, so only the others say where they belong."""
    if turn.follows is None and turn.number:
        return f"Call {turn.number}, a new conversation"
    if turn.follows is not None and turn.follows != turn.number - 1:
        return f"Call {turn.number}, which goes on from call {turn.follows}"
    return f"Call {turn.number}"


def facts(turn: Turn) -> str:
    trace = turn.trace
    parts = [trace.model.label, phrases.count(len(trace.steps), "token")]
    if trace.forced:
        parts.append("edited")
    if trace.finish_reason != "stop":
        parts.append(phrases.how_it_ended(trace))
    return " · ".join(parts)


def ending(episode: Episode) -> list[Entry]:
    """What the program printed, and whatever went wrong."""
    entries = [_printed(episode.text)]
    if episode.failure:
        entries.append(Entry("Failure", f"The program {episode.failure}."))
    entries += [Entry("Refused request", message) for message in dict.fromkeys(episode.refusals)]
    if episode.stderr:
        entries.append(Entry("Standard error", episode.stderr.rstrip()))
    return entries


def comparison_answer(comparison: EpisodeComparison) -> str:
    a, b = comparison.factual, comparison.counterfactual
    ending = _how_endings_differ(a, b)
    if comparison.first_call is not None:
        rest = f"and {ending}" if ending else "but the program printed the same"
        return f"The episodes first differ at call {comparison.first_call}, {rest}."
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
    if a.calls and b.calls and not both:
        return "Different noise: the calls begin with other user messages, so they got other random numbers."
    if any((first.seed, first.settings.coupling) != (second.seed, second.settings.coupling) for first, second in both):
        return "Different noise: some calls got other random numbers, so chance alone can make them differ."
    if not all(first.settings.temperature and second.settings.temperature for first, second in both):
        return "Same seed: but a call at temperature 0 uses no random numbers."
    if not all(first.settings.follows_noise and second.settings.follows_noise for first, second in both):
        return "Same seed: but power sampling and rejection use it in their own way, so chance can play a part."
    return "Same noise: each call that both episodes made was sampled with the same random numbers."


def pair_heading(pair: TurnPair) -> str:
    first, second = pair.factual, pair.counterfactual
    if first and second:
        number = "" if first.number == second.number else f" (call {second.number} of the counterfactual)"
        return heading(first) + number + ("" if pair.replies_differ else ": the same reply")
    if first:
        return f"Call {first.number}, which only the factual made"
    assert second
    return f"Call {second.number} of the counterfactual, which the factual did not make"


def alike(pairs: list[TurnPair]) -> str:
    """For the calls before the first difference."""
    if len(pairs) == 1:
        return "Call 0 is the same in both."
    return f"Calls 0 {'and' if len(pairs) == 2 else 'to'} {len(pairs) - 1} are the same in both."


def decisive(explanation: EpisodeExplanation) -> list[ExplainedCall]:
    """The calls at which another reply changed the score, the most decisive first."""
    return [call for call in explanation.calls if call.rival_reply is not None]


def explanation_answer(explanation: EpisodeExplanation) -> str:
    if explanation.episode.calls and not explanation.calls:
        return "The tries were stopped before any call had had all of them, so nothing is known yet."
    if not any(call.changed for call in explanation.calls):
        return "No other reply turned up at any call, so nothing is known of what decided the score."
    top = explanation.calls[0]
    if not top.effect:
        return "None of the other replies that were tried moved the average score."
    sentence = f"Call {top.call} did most to decide the score: with other random numbers there,"
    sentence += f" {average_instead(explanation.score, top.effect)}"
    if top.ci is None or top.ci[0] <= 0 <= top.ci[1]:
        sentence += ", though so few tries cannot rule out that it had no effect"
    return f"{sentence}."


def scored(explanation: EpisodeExplanation) -> str:
    sentence = (
        f"The program printed {_output(explanation.episode.text)} and got a score of"
        f" {phrases.number(explanation.score)} from the scorer {quoted(explanation.scorer)}"
    )
    if explanation.episode.failure:
        sentence = f"The program {explanation.episode.failure}, and an episode that fails scores 0"
    if explanation.answer is None:
        return f"{sentence}."
    return f"{sentence}. The right answer is {quoted(explanation.answer)}."


def method(explanation: EpisodeExplanation) -> str:
    sentence = (
        f"Each call in the table was tried {phrases.count(explanation.samples, 'time')} with new random numbers."
        " The calls before it kept their replies, and those after it kept their random numbers."
        f" The program ran {phrases.count(explanation.executions, 'time')}: once as recorded,"
        " and once for each different new reply."
    )
    unfinished = len(explanation.episode.calls) - len(explanation.calls)
    if unfinished:
        sentence += f" It was stopped early, so the table lacks {phrases.count(unfinished, 'call')}."
    return sentence


def rival(call: ExplainedCall) -> list[Entry]:
    """The other reply that moved the score most, and what the program then printed."""
    return [*written_reply(call.rival_reply or ""), _printed(call.rival_text or "")]


def effect(call: ExplainedCall) -> str:
    return f"{phrases.effect(call.effect)} ({phrases.effect_interval(call.ci)})"


def first_words(turn: Turn, length: int) -> str:
    """Of the reply itself, and not of the thinking."""
    return layout.first_words(turn.reply[-1].text, length)


def _printed(text: str) -> Entry:
    return Entry("Output", text.rstrip("\n") or "(nothing)")


def _output(text: str) -> str:
    text = text.strip()
    if not text:
        return "nothing"
    return quoted(text) if len(text) <= _QUOTED_LENGTH else phrases.count(len(text), "character")


def _how_endings_differ(a: Episode, b: Episode) -> str | None:
    if b.failure and b.failure != a.failure:
        return f"after the change the program {b.failure}"
    if a.failure and not b.failure:
        return "after the change the program no longer fails"
    if a.text != b.text:
        return "the program printed something else"
    return None
