"""The owner of all that outlives a call: the models in memory, and the noise that was worked out from them."""

from dataclasses import dataclass, replace
from pathlib import Path

from cftokens.backends.limits import check_server_settings, check_settings
from cftokens.backends.pool import ModelLike, ModelPool, is_name
from cftokens.backends.protocol import Model
from cftokens.engine.arm import RIVALS, Arm
from cftokens.engine.drafts.sampled import NGRAM
from cftokens.engine.noise_source import NoiseSource, joint_for
from cftokens.engine.rounding import still_writes
from cftokens.options.names import SERVER, LoadOptions
from cftokens.options.option_set import OptionSet
from cftokens.options.settings import SERVER_NOISE, Settings
from cftokens.options.urls import is_url
from cftokens.records.trace import Trace


@dataclass(frozen=True)
class Setup:
    """A call's options, once they are checked."""

    settings: Settings
    load: LoadOptions
    #: As it was given, which may be an object. The settings hold its name.
    draft: ModelLike = None


class Session:
    def __init__(self) -> None:
        self.pool = ModelPool()
        self.noise = NoiseSource(self.pool)

    def setup(self, options: OptionSet, base: Settings | None = None) -> Setup:
        """The options change `base`, or else the default settings."""
        load = options.load
        draft = name = options.sampling.get("draft")
        if isinstance(draft, str) and draft.startswith(NGRAM):
            name = NGRAM + str(Path(draft.removeprefix(NGRAM)).expanduser().resolve())
        elif draft is not None:
            name = str(draft) if is_name(draft) else self.pool.get(draft, load.without_variant()).info.label
        settings = (base or Settings()).changed(options.sampling | {"draft": name})
        return Setup(settings, replace(load, server_samples=settings.coupling == SERVER_NOISE), draft)

    def check(self, model: ModelLike, setup: Setup, is_observed: bool = False, is_edited: bool = False) -> None:
        """Refuse what the model's backend cannot do, before it is loaded."""
        if is_url(model):
            setup.load.name(model)
        backend = self.pool.backend(model, setup.load)
        check_settings(backend, setup.settings, is_observed)
        if backend == SERVER:
            self.pool.check_server(model, setup.load, setup.settings, is_edited)

    def wrote(self, model: Model, trace: Trace, load: LoadOptions) -> bool:
        """Whether this model, as it is now, is the one that wrote the trace."""
        has_same_name = model.info.name == trace.model.name and not (model.info.in_memory or trace.model.in_memory)
        if has_same_name and not self.pool.same_weights(trace.model, model.info, load):
            return False
        if has_same_name and model.info.backend == SERVER:  # it can only be taken at its word
            return model.info.noise == trace.model.noise
        return model.reads(trace) and still_writes(model, trace, whatever_its_kind=True)

    def arm(self, model: Model, setup: Setup, rivals: int = RIVALS, joint_fingerprint: str | None = None) -> Arm:
        check_settings(model.info.backend, setup.settings)
        check_server_settings(model.info, setup.settings)
        draft = setup.settings.draft and (setup.draft or setup.settings.draft)
        if draft and not (isinstance(draft, str) and (draft == "lookup" or draft.startswith(NGRAM))):
            draft = self.pool.get(draft, setup.load.without_variant(), role="draft")
        return Arm(model, setup.settings, draft, joint_for(setup.settings, setup.load, joint_fingerprint), rivals)


#: The one that the public functions share, so that a model stays loaded from one call to the next.
session = Session()
