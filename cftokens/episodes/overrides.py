"""What the user puts in place of a program's own choices: reading it from the options, and applying it to a call."""

from dataclasses import replace

from cftokens.backends.pool import is_name
from cftokens.base.errors import InputError
from cftokens.base.serialization import to_data
from cftokens.base.spelling import flag
from cftokens.options.option_set import OptionSet
from cftokens.options.settings import Settings, split_options
from cftokens.records.episode import Overrides
from cftokens.records.question import Question
from cftokens.text import constraints
from cftokens.text.prompt import Prompt

NO_OVERRIDES = Overrides(Settings.seed, {"coupling": Settings.coupling, "decoder": Settings.decoder})


def overrides_of(options: OptionSet, base: Overrides = NO_OVERRIDES) -> Overrides:
    """`base`, with the sampling options, the system prompt and the chat options among `options`."""
    chat = options.chat
    for name in ("prefill", "tools", "raw"):
        if getattr(chat, name):
            raise InputError(f"{flag(name)} cannot go with --program, which makes its own requests. Drop it.")
    if "draft" in options.sampling and not is_name(options.sampling["draft"]):
        raise InputError("An episode keeps its draft by name. Give `draft` as a model's name or folder.")

    _, given = split_options(base.settings | {"seed": base.seed}, options.sampling, Settings())
    settings = Settings().changed(given)
    # An empty constraint takes the program's own away, so it has to stay in.
    kept = {name: "" if getattr(settings, name) is None else to_data(getattr(settings, name)) for name in sorted(given)}
    del kept["seed"]
    checked = chat.applied_to(Prompt.of("", base.system, chat_options=base.chat_options))
    system = base.system if chat.system is None else chat.system
    return Overrides(settings.seed, kept, system, checked.chat_options, base.replacements)


def settings_of(overrides: Overrides) -> Settings:
    """Those of a call in which the program chooses nothing."""
    return Settings().changed(overrides.settings | {"seed": overrides.seed})


def overridden(question: Question, overrides: Overrides) -> Question:
    """The question that the model gets."""
    _, options = split_options(question.options, overrides.settings, Settings())
    if question.must_call_tool:  # a constraint describes a reply in words, and there will be none
        options = {name: value for name, value in options.items() if name not in constraints.OPTIONS}
    return replace(question, prompt=overrides.applied_to(question.prompt), options=options)
