"""The outline of an episode."""

from cftokens.records.episode import Episode
from cftokens.report import phrases, terminal_transcripts
from cftokens.report.episode_phrases import output
from cftokens.report.outline import AtTerminal, Changed, Drawing, Lead, Outline


def outline(episode: Episode) -> Outline:
    calls = AtTerminal(lambda _: terminal_transcripts.whole(episode))
    changes = Changed("; ".join(episode.changes)) if episode.changes else ""
    return Outline("Episode", [Lead(answer(episode)), changes, Drawing("transcript.whole", [episode], [calls])])


def answer(episode: Episode) -> str:
    models = " and ".join(dict.fromkeys(trace.model.label for trace in episode.calls))
    calls = f"{phrases.count(len(episode.calls), 'call')} to {models}" if episode.calls else "no call"
    if episode.failure:
        return f"The program made {calls}, and {episode.failure}."
    return f"The program printed {output(episode.text)} and made {calls}."
