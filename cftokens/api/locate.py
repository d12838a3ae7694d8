"""Which layers of a second model make it differ from a first?"""

from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import Any, Unpack

from cftokens.api.keywords import PromptFileKeywords
from cftokens.attribution.layer_results import Location
from cftokens.attribution.layers import LayerAttribution, Written
from cftokens.backends.pool import ModelLike, is_name
from cftokens.backends.transformers.alike import check_shapes
from cftokens.backends.transformers.loading import Checkpoint
from cftokens.backends.transformers.swapping import ModelPair
from cftokens.base.errors import InputError, Interrupted
from cftokens.base.files import PathLike
from cftokens.base.option import check_count
from cftokens.base.progress import show_progress
from cftokens.datasets.prompts import read_prompts
from cftokens.engine.generation import generate
from cftokens.engine.session import session
from cftokens.options.chat import ChatOptions
from cftokens.options.names import LoadOptions
from cftokens.options.option_set import OptionSet
from cftokens.options.prompt_file import FileOptions
from cftokens.options.settings import BATCH_SIZE, Settings
from cftokens.runs.prompt_plan import PromptPlan


def locate(
    prompts: PathLike | Iterable[Any],
    model: ModelLike,
    to: ModelLike = None,
    *,
    by: str = "layer",
    to_steer: PathLike | None = None,
    samples: int = 1,
    batch_size: int = BATCH_SIZE,
    progress: bool = False,
    **options: Unpack[PromptFileKeywords],
) -> Location:
    """Put each part of the model `to` into `model` in turn, and measure what that changes on `model`'s own texts.

    A part is a whole layer, or with `by="module"`, one module of a layer. Both models are in memory together.
    Ctrl-C raises `Interrupted`, with a `result` for the texts that were done.
    """
    if by not in ("layer", "module"):
        raise InputError(f"--by must be layer or module, not {by!r}.")
    if to is None and to_steer is None:
        raise InputError("There is no second model to compare with. Give --to, as in --to smol:4bit, or --to-steer.")
    check_count(batch_size, "batch_size")
    given = OptionSet.parse(options, Settings, ChatOptions, FileOptions)
    load = session.setup(given).load
    second_load = load if to_steer is None else replace(load, steer=to_steer)
    to = model if to is None else to
    _check_without_weights(model, load, to, second_load)
    plan = PromptPlan(session, model, read_prompts(prompts, given.file), samples, given)
    plan.check_prompts(shows_first=bool(plan.notes))

    pair = ModelPair(session.pool.get(model, load), session.pool.get(to, second_load, role=None))
    work = LayerAttribution(pair, plan.settings, by)
    texts = plan.samples * sum(1 + len(item.later) for item in plan.items)
    counts = (done for some in _texts(plan, batch_size) for done in work.measure(some))
    try:
        show_progress("Parts × texts", len(work.parts) * texts, counts, progress)
    except KeyboardInterrupt:
        raise Interrupted(None, work.result()) from None
    result = work.result()
    assert result
    return result


def _check_without_weights(first: ModelLike, load: LoadOptions, second: ModelLike, second_load: LoadOptions) -> None:
    checkpoints = []
    for model, own_load in ((first, load), (second, second_load)):
        backend = session.pool.backend(model, own_load)
        if backend:
            raise InputError(
                f"The backend {backend} cannot do `locate`, which swaps modules between two models."
                " Give two models that run on transformers."
            )
        if is_name(model):
            name = own_load.name(str(model))
            session.pool.check_edits(name, own_load)
            checkpoint = session.pool.checkpoint(name, own_load)
            assert isinstance(checkpoint, Checkpoint)
            checkpoint.layers_and_width()  # it refuses a model with an encoder
            checkpoints.append(checkpoint)
    if len(checkpoints) == 2:
        check_shapes((str(first), str(second)), checkpoints[0].config(), checkpoints[1].config())


def _texts(plan: PromptPlan, batch_size: int) -> Iterator[list[Written]]:
    """The texts that `run` would write, a batch at a time. Each turn of a conversation is one text."""
    for first in range(0, plan.size, batch_size):
        positions = list(range(first, min(first + batch_size, plan.size)))
        requests = [request for _, request in sorted(plan.requests(positions, lambda _: True))]
        written: dict[int, list[Written]] = {}
        for number, trace in generate(requests, batch_size):
            turns = trace.calls
            written[number] = [Written(one.prompt, one.prompt_token_ids, one.token_ids, one.seed) for one in turns]
        yield [text for number in sorted(written) for text in written[number]]
