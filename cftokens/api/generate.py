"""Sampling a text."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any, Unpack

from cftokens.api._progress import check_log, generate_with_progress
from cftokens.api.keywords import GenerateKeywords
from cftokens.backends.pool import ModelLike, paired
from cftokens.base.files import PathLike
from cftokens.base.outputs import refuse_replacing
from cftokens.engine.noise_source import joint_for
from cftokens.engine.session import session
from cftokens.options.chat import ChatOptions
from cftokens.options.names import DEFAULT_MODEL
from cftokens.options.option_set import OptionSet
from cftokens.options.settings import Settings
from cftokens.records.trace import Trace
from cftokens.text.prompt import Prompt, PromptLike


def generate(
    prompt: PromptLike | Prompt,
    model: ModelLike = DEFAULT_MODEL,
    tokenizer: Any = None,
    *,
    system: str | None = None,
    raw: bool | None = None,
    on_text: Callable[[str], object] | None = None,
    log: PathLike | None = None,
    progress: bool = False,
    **options: Unpack[GenerateKeywords],
) -> Trace:
    """Sample a text from `model`, exactly, with noise that depends on the seed alone.

    `on_text` gets the text piece by piece. Ctrl-C raises `Interrupted`, which holds the trace so far.
    """
    given = OptionSet.parse({**options, "system": system, "raw": raw}, Settings, ChatOptions)
    refuse_replacing([log], [model, options])
    ((_, trace),) = generate_each(
        given.chat.prompt(prompt), paired(model, tokenizer), [None], given, on_text, log, progress
    )
    return trace


def generate_each(
    prompt: Prompt,
    model: ModelLike,
    seeds: Sequence[int | None],
    options: OptionSet,
    on_text: Callable[[str], object] | None = None,
    log: PathLike | None = None,
    progress: bool = False,
) -> Iterator[tuple[int, Trace]]:
    """A text for each seed, from one batch: its number and its trace, as it finishes."""
    setup = session.setup(options)
    check_log(setup.settings, log)
    session.check(model, setup)
    joint_for(setup.settings, setup.load)
    arm = session.arm(session.pool.get(model, setup.load), setup)
    return generate_with_progress([arm.request(prompt, seed) for seed in seeds], on_text, log, progress)
