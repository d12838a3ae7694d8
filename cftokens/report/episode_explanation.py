"""The outline of which call of an episode decided its score."""

from functools import partial

from cftokens.attribution.call_results import EpisodeExplanation, ExplainedCall
from cftokens.records.changes import quoted
from cftokens.report import layout, phrases, terminal_transcripts, transcript
from cftokens.report.episode_phrases import CALLS, output, printed, recorded_words
from cftokens.report.explanation import average_instead
from cftokens.report.outline import (
    AtTerminal,
    Card,
    Cell,
    Drawing,
    Lead,
    Note,
    Outline,
    Part,
    Table,
    Terms,
)
from cftokens.report.transcript import Entry, Turn, written_reply

#: The columns of the table of calls.
TERMS = {
    "Reply changed": "the share of tries in which the model replied differently",
    "Effect": "this episode's score, minus the average score of the tries; below 0, the reply lowered the score",
}
_LISTED = 10


def outline(explanation: EpisodeExplanation) -> Outline:
    turns = transcript.turns(explanation.episode)
    parts: list[Part] = [Lead(answer(explanation)), scored(explanation)]
    if explanation.unrepeatable:
        parts.append(Card("warning", [explanation.unrepeatable]))
    if explanation.calls:
        rows = [_row(call, turns[call.call]) for call in explanation.calls]
        footnote = f"These are the {_LISTED} most decisive calls. --html and --json list all." if rows[_LISTED:] else ""
        header = ("Call", "Reply", "Reply changed", "Effect (95% interval)")
        parts += [Table(header, rows, "", "calls", range(len(rows))[:_LISTED], footnote), Terms(TERMS)]
    rivals = {call.call: rival(call) for call in decisive(explanation)}
    strongest: list[Part] = []
    for number in list(rivals)[:1]:
        strongest.append(AtTerminal(partial(terminal_transcripts.rival, turns[number], rivals[number])))
    parts += [
        Note(f"{CALLS} {method(explanation)}"),
        Drawing("transcript.whole", [explanation.episode, rivals], strongest),
    ]
    return Outline("Which call decided the score", parts)


def _row(call: ExplainedCall, turn: Turn) -> list[str | Cell]:
    """It quotes the reply itself, and not the thinking."""
    number = Cell(str(call.call), link=f"#call-{call.call}")
    reply = Cell(layout.first_words(turn.reply[-1].text, 32), layout.first_words(turn.reply[-1].text, 80))
    effect = f"{phrases.effect(call.effect)} ({phrases.effect_interval(call.ci)})"
    return [number, reply, phrases.share(call.changed), effect]


def decisive(explanation: EpisodeExplanation) -> list[ExplainedCall]:
    """The calls at which another reply changed the score, the most decisive first."""
    return [call for call in explanation.calls if call.rival_reply is not None and explanation.culprit is not None]


def answer(explanation: EpisodeExplanation) -> str:
    if explanation.episode.calls and not explanation.calls:
        return "The tries were stopped before any call had had all of them, so nothing is known yet."
    if explanation.unrepeatable:
        return "No call can be named, since the program does not repeat: the effects below may come from that."
    if not any(call.changed for call in explanation.calls):
        return "No other reply turned up at any call, so nothing is known of what decided the score."
    top = explanation.calls[0]
    if not top.effect:
        return "None of the other replies that were tried moved the average score."
    if explanation.culprit is None:
        return "No call can be named: where the score moved most, later calls got other random numbers too."
    sentence = f"Call {top.call} did most to decide the score: with other random numbers there,"
    sentence += f" {average_instead(explanation.score, top.effect)}"
    if top.ci is None or top.ci[0] <= 0 <= top.ci[1]:
        sentence += ". That may be chance, and more --samples would tell"
    return f"{sentence}."


def scored(explanation: EpisodeExplanation) -> str:
    sentence = (
        f"The program printed {output(explanation.episode.text)} and got a score of"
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
        " The calls before it kept their replies, and those after it kept their random numbers"
        f"{'' if all(call.kept_noise for call in explanation.calls) else ', where they could be matched'}."
        f" The program ran {phrases.count(explanation.executions, 'time')}: once as recorded,"
        " and once for each different new reply."
    )
    if explanation.recorded_words:
        sentence += f" {recorded_words(explanation.recorded_words)} One that first came after the new reply was live."
    unfinished = len(explanation.episode.calls) - len(explanation.calls)
    if unfinished:
        sentence += f" It was stopped early, so the table lacks {phrases.count(unfinished, 'call')}."
    return sentence


def rival(call: ExplainedCall) -> list[Entry]:
    """The other reply that moved the score most, and what the program then printed."""
    return [*written_reply(call.rival_reply or ""), printed(call.rival_text or "")]
