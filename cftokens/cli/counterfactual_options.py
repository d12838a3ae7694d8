"""What the counterfactual command was given. A text, a run and an episode each make their own use of it."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from cftokens.base.errors import InputError
from cftokens.cli.options import Given
from cftokens.options.edits import EditOptions
from cftokens.options.names import DEFAULT_MODEL, DEFAULT_VOCAB_DIR, parse_name, with_variant
from cftokens.options.urls import is_url
from cftokens.records.trace import Trace


@dataclass(frozen=True, kw_only=True)
class Asked:
    """Making one refuses the options that can never go together."""

    # Where the factual comes from.
    prompt: Any
    trace: str | None
    observed: str | None
    complete: bool
    samples: int
    # The models, as they were typed.
    first: str | None
    to: str | None
    variant: Given
    # For both arms. `settings` are those of sampling and of the decoder.
    chat: Given
    settings: Given
    loading: Given
    program: Given
    # For the second arm alone. The names in `second` begin with to_.
    second: Given
    edit: Given
    calls: Given
    # How the work is done, and where its results go.
    batch_size: int
    shard: str | None
    output: Path | None
    html: Path | None
    log: Path | None
    json: bool

    def __post_init__(self) -> None:
        if self.trace and self.prompt is not None:
            raise InputError("--trace holds the factual's prompt. Use --to-prompt to change it.")
        if self.trace and ((self.first and not is_url(self.first)) or (self.variant and not self.to)):
            raise InputError("--trace holds the factual's model. Use --to to change it.")
        if self.trace and self.observed is not None:
            raise InputError("--observed and --trace both give the factual. Use one of them.")
        if self.trace and self.samples > 1:
            raise InputError("--samples draws new factuals, so it cannot go with --trace. Give a prompt.")
        if self.complete and self.observed is None:
            raise InputError("--complete describes an observed text. Give --observed, or drop it.")
        if self.samples > 1 and (self.output or self.log):
            raise InputError("-o and --log take one trace, so they cannot go with --samples. Use --json.")
        EditOptions(**self.edit)

    @property
    def changes(self) -> Given:
        """The --to- options, by the names that the library knows."""
        return {name.removeprefix("to_"): value for name, value in self.second.items()}

    def first_model(self, stored: Trace | None = None) -> Any:
        """`stored` is the trace that the prompt is taken from, if there is one."""
        if stored and not (self.first or self.variant):
            return stored.model
        name = self.first or (stored.model.name if stored else DEFAULT_MODEL)
        return with_variant(name, self.variant.get("quantize"), self.variant.get("dtype"))

    def second_model(self) -> str | None:
        """--quantize and --dtype set both arms, unless --to says otherwise."""
        if not self.to:
            return None
        own = parse_name(self.to, self.loading.get("vocab_dir", DEFAULT_VOCAB_DIR))
        quantize = None if own.quantization else self.variant.get("quantize")
        dtype = None if own.dtype else self.variant.get("dtype")
        return with_variant(self.to, quantize, dtype)
