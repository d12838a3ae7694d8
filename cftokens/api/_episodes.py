"""What `counterfactual` and `explain` do with an episode. Both run its program again."""

from collections.abc import Callable, Iterator
from contextlib import closing
from dataclasses import replace
from typing import Any

from cftokens.attribution.call_results import EpisodeExplanation
from cftokens.backends.pool import ModelLike
from cftokens.backends.protocol import Model
from cftokens.base import files
from cftokens.base.errors import InputError, Interrupted, warn
from cftokens.base.progress import show_progress
from cftokens.datasets.items import Item
from cftokens.engine.arm import RIVALS
from cftokens.engine.change import Change
from cftokens.engine.session import session
from cftokens.episodes.notices import no_call_message, warn_of_unanswered
from cftokens.episodes.repeatability import unrepeatable
from cftokens.episodes.rerun import Rerun
from cftokens.episodes.script import Script
from cftokens.options.names import LoadOptions
from cftokens.options.option_set import OptionSet
from cftokens.options.settings import BATCH_SIZE
from cftokens.records.episode import Episode
from cftokens.records.episode_comparison import EpisodeComparison
from cftokens.scoring.scorers import make_scorer

Progress = bool | Callable[[int, int], object]


def episode_counterfactual(
    factual: Episode, change: Change, output: files.PathLike | None, batch_size: int
) -> EpisodeComparison:
    change.options.program.refuse_jobs()
    if output is not None:
        files.check_writable(output)
    rerun = Rerun(session, factual, change)

    from cftokens.episodes.host import Host  # `Rerun` has looked for the server's packages
    from cftokens.episodes.responders import Responders

    script = rerun.script()
    responders = Responders(session, change.options.load, RIVALS)
    with closing(script.program), Host(responders, batch_size, keeps_files=True) as host:
        episode = host.run_one(script)
    if output is not None:
        episode.save(output)
    warn_of_unanswered(episode)
    if not episode.calls and not episode.refusals:
        warn(no_call_message(episode))
    rerun.warn_of_unused_edit(episode)
    difference = unrepeatable(factual, episode) if script.is_repeat else None
    if difference:
        warn(difference)
    return EpisodeComparison(factual, episode, difference)


def explain_episode(
    episode: Episode,
    model: ModelLike,
    scorer: str | Callable[..., Any],
    answer: Any,
    samples: int,
    progress: Progress,
    options: OptionSet,
) -> EpisodeExplanation:
    load, jobs = options.load, options.program.at_once
    if any(trace.model.noise == "own" for trace in episode.calls):
        raise InputError(
            "A server sampled this episode's calls with its own noise, so the other calls cannot be held fixed while"
            " one varies. Record it on a local model, on llama-server or on `cftokens serve`."
        )
    rerun = Rerun(session, episode, Change(None, None, options))
    if not any(trace.settings.temperature for trace in episode.calls):
        raise InputError(
            "Every call of this episode was greedy, so there is no noise to draw afresh."
            " Record it with a --temperature above 0."
        )
    score = _scoring(episode, scorer, answer)

    from cftokens.attribution.calls import CallAttribution  # `Rerun` has looked for the server's packages
    from cftokens.episodes.host import Host
    from cftokens.episodes.responders import Responders

    session.pool.register(model, load)
    script = _answered_by(rerun.script(), episode, session.pool.again(episode.model, model, load), load)
    work = CallAttribution(episode, script, score, samples)
    responders = Responders(session, load, rivals=1)

    def result() -> EpisodeExplanation:
        name = scorer if isinstance(scorer, str) else getattr(scorer, "__name__", type(scorer).__name__)
        answer_text = None if answer is None else str(answer)
        return EpisodeExplanation(
            work.score,
            work.calls(),
            name,
            answer_text,
            samples,
            work.executions,
            episode,
            work.unrepeatable,
            work.recorded_words,
        )

    try:
        _follow("Tries", work.planned_draws, work.draw(responders, BATCH_SIZE), progress)
        with closing(script.program), Host(responders, BATCH_SIZE) as host:
            _follow("Executions", work.planned_executions, work.execute(host, jobs), progress)
    except KeyboardInterrupt:
        raise Interrupted(episode.calls[-1], result()) from None
    return result()


def _scoring(episode: Episode, scorer: str | Callable[..., Any], answer: Any) -> Callable[[Episode], float | None]:
    """No scorer sees the output of a program that failed."""
    item = Item(episode.id or 0, episode.prompt, answer)
    score = make_scorer(scorer, [item])
    return lambda one: None if one.failure else score(one.text, replace(item, reply=one.text))


def _answered_by(script: Script, episode: Episode, writer: Model, load: LoadOptions) -> Script:
    """`writer` takes the place of the episode's model, once it is known to be that model."""
    own = [trace for trace in episode.calls if trace.model == episode.model]
    longest = max(own, key=lambda trace: len(trace.steps), default=None)
    if longest and not session.wrote(writer, longest, load):
        raise InputError(f"{writer.info.label}, as it is now, did not write this episode. Give the model that did.")
    plans = dict(script.plans)
    for key, plan in plans.items():
        if plan.model_info == episode.model:
            plans[key] = replace(plan, model=writer)
    return replace(script, usual=replace(script.usual, model=writer), plans=plans)


def _follow(label: str, total: int, counts: Iterator[int], progress: Progress) -> None:
    if not callable(progress):
        show_progress(label, total, counts, progress)
        return
    for done in counts:
        progress(done, total)
