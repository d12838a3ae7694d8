"""The models that the explorer may load: those named at its start, at any quantization."""

import re
from pathlib import Path
from typing import Any

from cftokens.base.errors import InputError
from cftokens.options.names import DEFAULT_MODEL, QUANTIZATIONS, SERVER, LoadOptions, ModelName, parse_name
from cftokens.options.settings import SERVER_NOISE, Settings
from cftokens.records.trace import ModelInfo, Trace
from cftokens.text.table import TokenTable

_QUANTIZATION = re.compile(rf":({'|'.join(QUANTIZATIONS)})(?=:|$)")


class AllowedModels:
    def __init__(self, models: list[str], options: dict[str, Any]) -> None:
        models = models or [DEFAULT_MODEL]
        self.options, self._load = options, LoadOptions.of(options)
        self._named = [parse_name(model, self._load.vocab_dir) for model in models]
        if any(name.backend == SERVER for name in self._named):
            raise InputError("The explorer takes local models. For a server, use `cftokens counterfactual --html`.")
        #: Each name without its quantization, and the quantization that it was first named with.
        self.models: dict[str, str] = {}
        for model in models:
            self.models.setdefault(*split(model))

    def name(self, model: str, quantization: str) -> str:
        if model not in self.models:
            raise _refusal(model)
        return f"{model}:{quantization}" if bits_of(quantization) else model

    @property
    def couplings(self) -> list[str]:
        has_vocabulary = Path(self._load.vocab_dir, "token2id.json").exists()
        lacking = (SERVER_NOISE,) if has_vocabulary else (SERVER_NOISE, "stream")
        return [name for name in Settings.declared()["coupling"].choices if name not in lacking]

    def table(self, trace: Trace) -> TokenTable | None:
        """The tokens of a trace's model, if it may be loaded."""
        from cftokens.engine.session import session

        if not any(self._is(name, trace.model) for name in self._named):
            return None
        return session.pool.table(trace.model, self._load)[1]

    def check(self, trace: Trace) -> None:
        """Branching from a trace can load its model, its draft and those of its origin."""
        if trace.draft or trace.settings.draft:
            raise InputError("This trace uses a draft, and the explorer loads none. Use `cftokens counterfactual`.")
        if not any(self._is(name, trace.model) for name in self._named):
            raise _refusal(trace.model.label)
        if trace.origin:
            self.check(trace.origin)

    def _is(self, name: ModelName, info: ModelInfo) -> bool:
        from cftokens.engine.session import session

        if info.in_memory or (info.name, info.backend) != (name.name, name.backend):
            return False
        return name.is_folder or info.revision == session.pool.checkpoint(name, self._load).revision


def split(model: str) -> tuple[str, str]:
    """A model's name without its quantization, and that quantization or the empty string."""
    found = _QUANTIZATION.search(model)
    return _QUANTIZATION.sub("", model), found[1] if found else ""


def bits_of(quantization: str) -> int:
    """0 for the empty string, which stands for no quantization."""
    if quantization not in ("", *QUANTIZATIONS):
        raise InputError(f"There is no quantization {quantization!r}. Use {' or '.join(QUANTIZATIONS)}, or none.")
    return int(quantization.removesuffix("bit") or 0)


def _refusal(model: str) -> InputError:
    return InputError(f"{model} is not among the explorer's models. Start it again with that model in --models.")
