"""How a text is sampled: the noise, the filters and the decoder."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from cftokens.base.errors import InputError
from cftokens.base.option import Option, Options, check_text, file_names, option
from cftokens.base.serialization import SPARSE
from cftokens.base.spelling import flag
from cftokens.text import constraints

#: Rows at a time, unless --batch-size says otherwise.
BATCH_SIZE = 32
#: The most tokens in a text, unless --max-new-tokens says otherwise. A chat model ends its reply by itself.
CHAT_LIMIT = 8192
RAW_LIMIT = 512
#: The coupling of a text that a server sampled with its own noise.
SERVER_NOISE = "server"

_sampling, _decoder = partial(option, group="sampling"), partial(option, group="decoder")
_filter = partial(_sampling, never="power", varies=True)
_speculative, _power = partial(_decoder, only="speculative"), partial(_decoder, only="power")

_SEED = (lambda x: 0 <= x < 2**64, "a whole number from 0 to 2^64 - 1")
_TEMPERATURE = (lambda x: x == 0 or x >= 1e-6, "0 (greedy) or a number of 1e-6 or more")
_WHOLE = (lambda x: 0 <= x < 2**31, "a whole number, 0 or more")
_COUNT = (lambda x: 1 <= x < 2**31, "a whole number from 1 to 2^31 - 1")
_MASS = (lambda x: 0 < x <= 1, "above 0 and at most 1")
_SHARE = (lambda x: 0 <= x <= 1, "from 0 to 1")
_FACTOR = (lambda x: 0.01 <= x <= 100, "from 0.01 to 100")
_PENALTY = (lambda x: -2 <= x <= 2, "from -2 to 2")
_DEPTH = (lambda x: 1 <= x <= 1024, "auto, or a whole number from 1 to 1024")
_COUPLINGS, _DECODERS = file_names("sampling/couplings", "step"), file_names("engine/decoders", "plain")
_METRICS = ("power_distribution", "logprobs", "entropy", "likelihood_confidence")


_TOP_LOGPROBS = Option(
    int,
    "Keep each step's K likeliest tokens in the trace.",
    "sampling",
    (lambda x: 0 <= x <= 100, "from 0 to 100"),
    never="power",
)


def _constraint(default: Any, kind: Any, help: str) -> Any:
    return field(default=default, metadata={"option": Option(kind, help, "sampling", varies=True), **SPARSE})


@dataclass(frozen=True)
class Settings(Options):
    """Everything but the model and the prompt that decides a text."""

    seed: int = _sampling(
        42, int, "The same seed gives the same noise, and so the same text.", range=_SEED, varies=True
    )
    temperature: float = _filter(
        0.7, float, "Higher is more random. 0 always takes the likeliest token.", range=_TEMPERATURE
    )
    top_k: int = _filter(0, int, "Keep the likeliest K tokens. 0 keeps all.", range=_WHOLE)
    top_p: float = _filter(1.0, float, "Keep the likeliest tokens whose probabilities add up to this.", range=_MASS)
    min_p: float = _filter(0.0, float, "Keep tokens with this share of the top probability.", range=_SHARE)
    repetition_penalty: float = _filter(1.0, float, "Divides the logits of tokens seen so far.", range=_FACTOR)
    presence_penalty: float = _filter(0.0, float, "Is taken off the logits of tokens written so far.", range=_PENALTY)
    #: None leaves it to `limit_for`. A trace holds the limit that its text had.
    max_new_tokens: int | None = _sampling(
        None,
        int,
        f"The most tokens to generate. By default {CHAT_LIMIT:,} for a chat model, and {RAW_LIMIT} otherwise.",
        range=_COUNT,
        spellings=("--max_length",),
    )
    stop: tuple[str, ...] = _sampling((), list[str], "End at this text, and leave it out. May be repeated.")
    coupling: str = _sampling(
        "step", str, "How steps share noise. For eval, the default is clock.", choices=(*_COUPLINGS, SERVER_NOISE)
    )
    decoder: str = _decoder("plain", str, "How tokens are found.", choices=_DECODERS, varies=True)
    draft: str | None = _speculative(
        None, str, "What guesses tokens ahead: a model, lookup or ngram:FILE.", varies=True
    )
    lookahead: int | str = _speculative(
        "auto", int, "How many tokens the draft guesses at a time.", range=_DEPTH, choices=("auto",)
    )
    accept: str = _speculative("coupled", str, "coupled keeps plain decoding's text.", choices=("coupled", "rejection"))
    alpha: float = _power(4.0, float, "Power sampling: the exponent.", range=(lambda x: 1 <= x <= 1e6, "from 1 to 1e6"))
    block_size: int = _power(192, int, "Power sampling: tokens in each block.", range=_COUNT)
    mcmc_steps: int = _power(8, int, "Power sampling: moves for each block.", range=_WHOLE)
    token_metric: str = _power(_METRICS[0], str, "Power sampling: the target.", choices=_METRICS)
    top_logprobs: int = field(default=0, metadata={"option": _TOP_LOGPROBS, **SPARSE})
    #: The schema itself, as JSON text. `changed` takes a dict, a path or a pydantic class too.
    schema: str | None = _constraint(None, str, "The reply must be JSON that fits the schema in this file.")
    pattern: str | None = _constraint(None, str, "The whole reply must match this regular expression.")
    one_of: tuple[str, ...] = _constraint((), list[str], "The reply must be one of these texts. May be repeated.")
    #: Rules in Lark, of which `call` is the reply. The server makes them for a tool call. No command has this flag.
    grammar: str | None = field(default=None, metadata={"option": Option(str, "", "internal"), **SPARSE})

    def __post_init__(self) -> None:
        for name in self.declared():  # msgspec does not set a field that the file lacks, so `vars` would miss it
            object.__setattr__(self, name, getattr(self, name))
        super().__post_init__()
        stop = tuple(self.stop) if isinstance(self.stop, list | tuple) else (self.stop,)
        if not all(check_text(text, "--stop") for text in stop):
            raise InputError("--stop is empty. Give the text to stop at.")
        object.__setattr__(self, "stop", stop)
        if self.decoder == "power":
            object.__setattr__(self, "temperature", 1 / self.alpha)
        if self.decoder == "speculative" and not self.draft:
            raise InputError("--decoder speculative needs --draft: a model, lookup or ngram:FILE.")
        if self.accept == "rejection" and self.coupling != "step":
            raise InputError(
                f"--accept rejection draws noise of its own, so it cannot go with --coupling {self.coupling}."
                " Drop one of them."
            )
        self._check_constraint()

    def _check_constraint(self) -> None:
        one_of = tuple(self.one_of) if isinstance(self.one_of, list | tuple) else (self.one_of,)
        object.__setattr__(self, "one_of", one_of)
        for text in one_of:
            check_text(text, "--one-of")
        for name in ("schema", "pattern", "grammar"):
            if getattr(self, name) is not None:
                check_text(getattr(self, name), flag(name))
        given = [flag(name) for name in constraints.OPTIONS if getattr(self, name)]
        if len(given) > 1:
            raise InputError(f"{given[0]} and {given[1]} both say what the reply must be. Give one of them.")
        if given and self.decoder == "power":
            raise InputError(
                f"{given[0]} cannot go with --decoder power, because a constraint would change its target distribution."
                " Drop one of them."
            )

    @property
    def constraint(self) -> constraints.Constraint | None:
        for name in constraints.OPTIONS:
            if getattr(self, name):
                return constraints.Constraint(name, getattr(self, name))
        return None

    @property
    def follows_noise(self) -> bool:
        """Whether every token is the winner of its step under the coupling's noise."""
        return self.decoder != "power" and self.accept == "coupled" and self.coupling != SERVER_NOISE

    @property
    def has_penalty(self) -> bool:
        return bool(self.repetition_penalty != 1 or self.presence_penalty)

    @property
    def filters(self) -> bool:
        return bool(self.top_k or self.top_p < 1 or self.min_p)

    def limit_for(self, is_chat: bool) -> int:
        """The most tokens in a text. `is_chat` says whether its prompt goes through a chat template."""
        return self.max_new_tokens or (CHAT_LIMIT if is_chat and self.decoder != "power" else RAW_LIMIT)

    def options(self) -> dict[str, Any]:
        """The options that give these settings. Stored keys are made of this, so it names no unused constraint."""
        used = {
            name: value
            for name, value in vars(self).items()
            if value or name not in (*constraints.OPTIONS, "top_logprobs")
        }
        return _taken(used, self.decoder)

    def changed(self, keywords: Mapping[str, Any]) -> "Settings":
        """These settings, with those among `keywords` applied. None leaves an option as it is."""
        given = self.among(keywords)
        decoder = _decoder_of(given, self.decoder)
        for name in given.keys() - _taken(given, decoder).keys():
            owner = self.declared()[name].only
            advice = f"Drop it, or use --decoder {owner}" if owner else "Drop it: that decoder's options set its target"
            raise InputError(f"{flag(name)} cannot go with --decoder {decoder}. {advice}.")
        given["decoder"] = decoder
        settings = Settings(**_taken(vars(self), decoder) | given | constraints.constraint_options(given))
        if settings.constraint:
            settings.constraint.check()
        return settings


def split_options(
    both: Mapping[str, Any], second: Mapping[str, Any], base: Settings
) -> tuple[dict[str, Any], dict[str, Any]]:
    """The options of two arms. One meant for both goes to each arm whose decoder takes it."""
    before = _decoder_of(both, base.decoder)
    after = _decoder_of(second, before)
    inherited = _taken(both, after)
    first = {name: value for name, value in both.items() if name in _taken(both, before) or name not in inherited}
    if second.keys() & constraints.OPTIONS:  # the second arm's constraint replaces the first's
        inherited = {name: value for name, value in inherited.items() if name not in constraints.OPTIONS}
    return first, {**inherited, **second, "decoder": after}


def _decoder_of(given: Mapping[str, Any], current: str) -> str:
    decoder = given.get("decoder", "speculative" if "draft" in given else current)
    return Settings.declared()["decoder"].checked("decoder", decoder)


def _taken(options: Mapping[str, Any], decoder: str) -> dict[str, Any]:
    return {name: value for name, value in options.items() if Settings.declared()[name].goes_with(decoder)}
