"""Which steps of a text decided its score?"""

from collections.abc import Callable
from dataclasses import replace
from typing import Any, Unpack

from cftokens.api._session import session
from cftokens.api.keywords import LoadKeywords
from cftokens.attribution.tokens import Attribution
from cftokens.backends.pool import ModelLike, paired
from cftokens.core.errors import InputError, Interrupted
from cftokens.core.explanation import Explanation
from cftokens.core.names import LoadOptions
from cftokens.core.options import check_count
from cftokens.core.progress import show_progress
from cftokens.core.stored import TraceLike, as_trace
from cftokens.core.trace import Trace
from cftokens.datasets.items import Item
from cftokens.engine.rounding import still_writes
from cftokens.engine.session import Setup
from cftokens.scoring.scorers import looks_for_answer, make_scorer

SAMPLES = 8
_MOST_SAMPLES = 10_000


def explain(
    trace: TraceLike,
    model: ModelLike = None,
    tokenizer: Any = None,
    *,
    scorer: str | Callable[..., Any],
    answer: Any = None,
    samples: int = SAMPLES,
    budget: int | None = None,
    progress: bool | Callable[[int, int], object] = False,
    **options: Unpack[LoadKeywords],
) -> Explanation:
    """Try up to `samples` other tokens at the steps that were most in doubt, and go on with the trace's own noise.

    `model` is needed only where the trace cannot name its own. Ctrl-C raises `Interrupted`, with a `result`.
    """
    trace, load, model = as_trace(trace), LoadOptions.of(options), paired(model, tokenizer)
    _check(trace)
    if check_count(samples, "samples") > _MOST_SAMPLES:
        raise InputError(f"--samples can be {_MOST_SAMPLES:,} at most. Lower it.")
    budget = budget if budget is None else check_count(budget, "budget")
    if answer is None and looks_for_answer(scorer):
        raise InputError(f"The scorer {scorer} needs the right answer. Give it with --answer.")
    item = Item(trace.id or 0, trace.prompt.changed(system="").text, answer)
    score = make_scorer(scorer, [item])

    session.pool.register(model, load)
    noise, writer = session.noise.of(trace, load), session.pool.again(trace.model, model, load)
    arm = session.arm(writer, Setup(trace.settings.changed({"decoder": "plain"}), load), 0, trace.joint_vocabulary)
    if not (writer.reads(trace) and still_writes(arm.model, trace, whatever_its_kind=model is not None)):
        raise InputError(f"{writer.info.label}, as it is now, did not write this trace. Give the model that did.")
    work = Attribution(trace, arm, noise, lambda one: score(one.text, replace(item, reply=one.reply)), samples)
    budget = budget or work.usual_budget
    scorer_name = scorer if isinstance(scorer, str) else getattr(scorer, "__name__", type(scorer).__name__)

    def result() -> Explanation:
        return replace(work.result(), scorer=scorer_name, answer=None if answer is None else str(answer))

    try:
        if callable(progress):
            for spent in work.spend(budget):
                progress(spent, budget)
        else:
            show_progress("Tokens", budget, work.spend(budget), progress)
    except KeyboardInterrupt:
        raise Interrupted(trace, result()) from None
    return result()


def _check(trace: Trace) -> None:
    settings = trace.settings
    if not (settings.follows_noise and settings.temperature):
        how = (
            "power sampling"
            if settings.decoder == "power"
            else "rejection"
            if settings.temperature
            else "greedy decoding"
        )
        raise InputError(
            f"This text came from {how}, and no Gumbel race, so it has no later noise to hold fixed."
            " Explain one that was sampled plainly, at a temperature above 0."
        )
    if trace.finish_reason == "interrupted":
        raise InputError("This text was interrupted, so its score is no final one. Finish it with `counterfactual`.")
