"""Which steps of a text decided its score, and which parts of its prompt decided the text?"""

from collections.abc import Callable
from dataclasses import replace
from typing import Any, Literal, Unpack, overload

from cftokens.api._episodes import Progress, explain_episode
from cftokens.api.keywords import ExplainKeywords, LoadKeywords
from cftokens.attribution.call_results import EpisodeExplanation
from cftokens.attribution.prompt import PromptAttribution, check_has_parts
from cftokens.attribution.prompt_results import PromptExplanation
from cftokens.attribution.token_results import Explanation
from cftokens.attribution.tokens import Attribution
from cftokens.backends.pool import ModelLike, paired
from cftokens.base.errors import InputError, Interrupted
from cftokens.base.option import check_count
from cftokens.base.progress import show_progress
from cftokens.datasets.items import Item
from cftokens.engine.session import Setup, session
from cftokens.options.option_set import OptionSet
from cftokens.options.program import Command, ProgramOptions, refuse_without_episodes
from cftokens.records.episode import Episode
from cftokens.records.stored import EpisodeLike, TraceLike, as_stored
from cftokens.records.trace import Trace
from cftokens.scoring.scorers import looks_for_answer, make_scorer

SAMPLES = 8
_MOST_SAMPLES = 10_000

Scorer = str | Callable[..., Any]


@overload
def explain(
    trace: EpisodeLike,
    model: ModelLike = None,
    tokenizer: Any = None,
    *,
    program: Command,
    scorer: Scorer,
    answer: Any = None,
    samples: int = SAMPLES,
    progress: Progress = False,
    **options: Unpack[ExplainKeywords],
) -> EpisodeExplanation: ...


@overload
def explain(
    trace: TraceLike,
    model: ModelLike = None,
    tokenizer: Any = None,
    *,
    of: Literal["tokens"] = "tokens",
    scorer: Scorer,
    answer: Any = None,
    samples: int = SAMPLES,
    budget: int | None = None,
    progress: Progress = False,
    **options: Unpack[LoadKeywords],
) -> Explanation: ...


@overload
def explain(
    trace: TraceLike,
    model: ModelLike = None,
    tokenizer: Any = None,
    *,
    of: Literal["prompt"],
    scorer: Scorer | None = None,
    answer: Any = None,
    budget: int | None = None,
    progress: Progress = False,
    **options: Unpack[LoadKeywords],
) -> PromptExplanation: ...


def explain(
    trace: TraceLike | Episode,
    model: ModelLike = None,
    tokenizer: Any = None,
    *,
    of: str = "tokens",
    program: Command | None = None,
    scorer: Scorer | None = None,
    answer: Any = None,
    samples: int = SAMPLES,
    budget: int | None = None,
    progress: Progress = False,
    **options: Unpack[ExplainKeywords],
) -> Explanation | PromptExplanation | EpisodeExplanation:
    """Try up to `samples` other tokens at the steps that were most in doubt, and go on with the trace's own noise.

    With `of="prompt"`, take each sentence out of the prompt instead, and write the text again with that noise.
    For an episode, draw each call afresh `samples` times, and run `program` on from there, its tools included.
    `model` is needed only where the trace cannot name its own. Ctrl-C raises `Interrupted`, with a `result`.
    """
    trace = as_stored(trace)
    model = paired(model, tokenizer)
    given = OptionSet.parse({**options, "program": program}, ProgramOptions)
    if isinstance(trace, Episode):
        if of != "tokens" or budget is not None:
            raise InputError("--of and --budget are for one text. Drop them, or name a call, as in episode.json#0.")
        if scorer is None:
            raise InputError("Calls are ranked by what they did to a score. Give a --scorer.")
        _check_options(of, scorer, answer, samples)
        return explain_episode(trace, model, scorer, answer, samples, progress, given)

    refuse_without_episodes(given.names)
    load = given.load
    _check_options(of, scorer, answer, samples)
    _check_trace(trace, of)
    budget = budget if budget is None else check_count(budget, "budget")
    score = None if scorer is None else _scoring(trace, scorer, answer)

    session.pool.register(model, load)
    noise = session.noise.of(trace, load)
    writer = session.pool.again(trace.model, model, load)
    settings = trace.settings.changed({"decoder": "plain"})
    arm = session.arm(writer, Setup(settings, load), 0, trace.joint_vocabulary)
    if not session.wrote(arm.model, trace, load):
        raise InputError(f"{writer.info.label}, as it is now, did not write this trace. Give the model that did.")

    work: Attribution | PromptAttribution
    if of == "prompt":
        work = PromptAttribution(trace, arm, noise, score, budget)
        label, total, counts = "Parts, scored and written", 2 * len(work.parts), work.work()
    else:
        assert score
        work = Attribution(trace, arm, noise, score, samples)
        total = budget or work.usual_budget
        label, counts = "Tokens", work.spend(total)

    def result() -> Explanation | PromptExplanation:
        if scorer is None:
            return work.result()
        name = scorer if isinstance(scorer, str) else getattr(scorer, "__name__", type(scorer).__name__)
        return replace(work.result(), scorer=name, answer=None if answer is None else str(answer))

    try:
        if callable(progress):
            for done in counts:
                progress(done, total)
        else:
            show_progress(label, total, counts, progress)
    except KeyboardInterrupt:
        raise Interrupted(trace, result()) from None
    return result()


def _scoring(trace: Trace, scorer: Scorer, answer: Any) -> Callable[[Trace], float]:
    item = Item(trace.id or 0, trace.prompt.changed(system="").text, answer)
    score = make_scorer(scorer, [item])
    return lambda one: score(one.text, replace(item, reply=one.reply))


def _check_options(of: str, scorer: Scorer | None, answer: Any, samples: int) -> None:
    if of not in ("tokens", "prompt"):
        raise InputError(f"--of must be tokens or prompt, not {of!r}.")
    if of == "tokens" and scorer is None:
        raise InputError("Tokens are ranked by what they did to a score. Give a --scorer, or use --of prompt.")
    if of == "prompt" and samples != SAMPLES:
        raise InputError("--samples counts the other tokens to try at a step, and --of prompt tries none. Drop it.")
    if check_count(samples, "samples") > _MOST_SAMPLES:
        raise InputError(f"--samples can be {_MOST_SAMPLES:,} at most. Lower it.")
    if scorer is None and answer is not None:
        raise InputError("--answer is for a scorer to read. Add a --scorer, such as contains, or drop it.")
    if scorer is not None and answer is None and looks_for_answer(scorer):
        raise InputError(f"The scorer {scorer} needs the right answer. Give it with --answer.")


def _check_trace(trace: Trace, of: str) -> None:
    settings = trace.settings
    if trace.model.hides_tokens:
        raise InputError(
            f"This text is a whole reply of {trace.model.label}, so it has no tokens or noise to hold fixed."
            " Explain one of a local model, or of llama-server with our noise."
        )
    if not settings.follows_noise:
        how = "power sampling" if settings.decoder == "power" else "rejection"
        raise InputError(
            f"This text came from {how}, and no Gumbel race, so it has no noise to hold fixed."
            " Explain one that was sampled plainly."
        )
    if of == "tokens" and not settings.temperature:
        raise InputError(
            "This text came from greedy decoding, so no step could have gone otherwise."
            " Explain one with a temperature above 0, or use --of prompt."
        )
    if trace.finish_reason == "interrupted":
        raise InputError("This text was interrupted, so its score is no final one. Finish it with `counterfactual`.")
    if of == "prompt":
        check_has_parts(trace)
