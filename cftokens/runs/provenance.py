"""Which model wrote a run's rows. A run must never mix the outputs of two models."""

import copy
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

from cftokens.backends.pool import ModelPool
from cftokens.backends.protocol import Model, Tokens
from cftokens.base.errors import Error, InputError
from cftokens.engine.rounding import still_writes
from cftokens.options.layers import spell_layers
from cftokens.options.names import SERVER, LoadOptions, ModelName, is_gone
from cftokens.options.steering import Steering
from cftokens.records.record import Record
from cftokens.records.trace import ModelInfo
from cftokens.text.chat_template import encode_prompt
from cftokens.text.prompt import Prompt
from cftokens.text.table import TokenTable

_IDENTITY = (
    "name",
    "backend",
    "noise",
    "quantization",
    "dtype",
    "int8_threshold",
    "int8_outliers",
    "base",
    "vocabulary",
    "backend_options",
    "keep",
    "kv_cache",
    "steering",
)


class Difference(InputError):
    """How the stored rows differ from the job at hand. The run turns this into its refusal to resume."""


class Provenance:
    """It learns from the stored rows, and then holds a model to them."""

    def __init__(self, pool: ModelPool, load: LoadOptions) -> None:
        self._pool = pool
        self._load = load
        #: The model that wrote the rows so far.
        self.info: ModelInfo | None = None
        #: Whether the job's model is known to be that one.
        self.is_confirmed = False
        self.joint_fingerprint: str | None = None
        self._sibling: ModelInfo | None = None
        self._last_checked: ModelInfo | None = None
        #: The longest stored text: its record, and which of its calls it is.
        self._longest: tuple[Record, int] | None = None
        self._most_tokens = -1
        #: For each prompt's id, the prompt and a hash of its token ids.
        self._prompts: dict[str | int, tuple[Prompt, int]] = {}
        self._stopped_at: set[int] = set()
        self._went_past: set[int] = set()
        self._content_hash: str | None = None
        #: Whether a stored row of a local model has no `content_hash`.
        self._lacks_content_hash = False
        #: That of a caller's own object, which is worked out once for the run.
        self._object_hash: str | None = None

    def add(self, record: Record) -> None:
        if self._longest is None:
            record.whole()  # one row is checked in full
        if not record.calls:
            self._add_model(record.model)
        for number, call in enumerate(record.calls):
            if not record.episode and call is not record.calls[-1]:
                continue  # in a counterfactual, the earlier turns are the factual's
            self._add_model(call.model)
            self.joint_fingerprint = self.joint_fingerprint or call.joint_vocabulary
            if call.finish_reason == "stop":
                self._went_past.update(call.token_ids[:-1])
                self._stopped_at.update(call.token_ids[-1:])
            else:
                self._went_past.update(call.token_ids)
            if len(call.token_ids) > self._most_tokens:
                self._longest, self._most_tokens = (record, number), len(call.token_ids)

    def add_prompt(self, id: str | int, prompt: Prompt, token_ids: Tokens) -> None:
        """A prompt must always be given the same token ids."""
        _, known = self._prompts.setdefault(id, (prompt, hash(tuple(token_ids))))
        if known != hash(tuple(token_ids)):
            raise Difference(f"the chat template or the tokenizer has changed how the prompt {id!r} is read")

    def follow(self, other: "Provenance") -> None:
        """A new arm of a stored study computes as the study's other arms of its model did."""
        self._sibling = self._sibling or other.info

    def name(self, text: str) -> ModelName:
        """The model as the rows computed it. If the very same words mean another dtype now, an alias has moved."""
        info = self.info or self._sibling
        return self._pool.name(text, self._load, info, keep_dtype=not info or text != info.unsteered_label)

    def check_name(self, text: str) -> None:
        """Refuse what can be told without loading the weights."""
        info = self.info
        if info is None:
            return
        self._check_fields({"steering": Steering.of(self._load.steer)})
        if text == info.unsteered_label and is_gone(text, info.name, self._load.vocab_dir):
            self.is_confirmed = True  # its rows can still be scored
            return
        name = self.name(text)
        asked = {"name": name.name, "quantization": name.quantization, "dtype": name.dtype}
        self._check_fields({field: value for field, value in asked.items() if value})
        self._check_fields({"backend": name.backend, "keep": name.keep, "kv_cache": name.kv_cache})
        try:
            checkpoint = self._pool.checkpoint(name, self._load)
        except Error:
            if name.is_folder or text != info.unsteered_label:
                raise
            self.is_confirmed = True  # the Hub cannot be reached, and the rows can still be scored
            return
        self._check_tokens(checkpoint.table())
        self._check_revision(replace(info, revision=checkpoint.revision))
        self._check_content(checkpoint.content_hash())
        self.is_confirmed = name.label == info.unsteered_label and self._says_all(name, info)

    def check_for_gate(self, text: str | None) -> None:
        """A gate must know that the rows' model is the one that exists now. `text` is its name, if it has one."""
        if text is not None:
            if self.info and is_gone(text, self.info.name, self._load.vocab_dir):
                raise InputError(
                    f"The model {text} is gone from {self.info.name}, and a gate does not pass on its stored rows."
                    " Put it back, or name its new place."
                )
            self._pool.check_reachable(self.name(text))
            self._pool.checkpoint(self.name(text), self._load)
        if self._lacks_content_hash:
            raise Difference("its rows do not say exactly which weights wrote them")

    def stamped(self, info: ModelInfo) -> ModelInfo:
        """The model as a new row is to name it."""
        return replace(info, content_hash=self._object_hash) if info.in_memory else info

    def checked(self, model: Model) -> Model:
        """The model, as the run knows it: a later Hub commit with the same files goes by the first one."""
        self._check_info(model.info)
        self._check_tokens(model.table)
        if model.info.in_memory:
            self._object_hash = self._object_hash or model.weights_hash()
        self._check_content(self.stamped(model.info).content_hash)
        if self._longest:
            record, number = self._longest
            if not still_writes(model, record.whole().calls[number]):
                raise Difference("the model object no longer gives its rows the same probabilities")
        self.is_confirmed = True
        if self.info and self.info.revision != model.info.revision:
            model = copy.copy(model)
            model.info = replace(model.info, revision=self.info.revision)
        return model

    def confirm(self, load_model: Callable[[], Model]) -> None:
        """Rows that are only reused must be the job's model's too. It is loaded if nothing else can show that."""
        if self.info and not self.is_confirmed:
            self.checked(load_model())

    def _add_model(self, info: ModelInfo) -> None:
        self._check_info(info)
        self._check_content(info.content_hash)
        if info.in_memory or Path(info.name).is_absolute():
            self._lacks_content_hash |= info.content_hash is None

    def _says_all(self, name: ModelName, info: ModelInfo) -> bool:
        """Whether the name alone shows that the model computes as the rows' did."""
        if name.backend == SERVER:  # it is quick to ask
            return False
        if name.backend:  # its dtype and its options show only once it is loaded
            return not (info.backend_options or self._load.backend_options)
        threshold = name.threshold if name.quantization == "8bit" else None
        now = (name.quantization, name.dtype or "float32", threshold)
        return now == (info.quantization, info.dtype, info.int8_threshold) and info.base is None

    def _check_tokens(self, table: TokenTable) -> None:
        self._check_fields({"vocabulary": table.fingerprint})
        if table.is_hidden:
            return
        if self._stopped_at - table.stop_ids or self._went_past & table.stop_ids:
            raise Difference("the model's stop tokens have changed")
        for id, (prompt, _) in self._prompts.items():
            self.add_prompt(id, prompt, encode_prompt(table, prompt))

    def _check_info(self, info: ModelInfo) -> None:
        if info == self._last_checked:
            return
        self.info = self.info or info
        fields = {field: getattr(info, field) for field in _IDENTITY}
        if not info.int8_threshold:  # then nothing is an outlier, by either rule
            del fields["int8_outliers"]
        self._check_fields(fields)
        self._check_revision(info)
        self._last_checked = info

    def _check_revision(self, info: ModelInfo) -> None:
        if self.info and not self._pool.same_weights(self.info, info, self._load):
            self._check_fields({"revision": info.revision})

    def _check_content(self, content_hash: str | None) -> None:
        self._content_hash = self._content_hash or content_hash
        if content_hash not in (None, self._content_hash):
            raise Difference("the model's weights, config or tokenizer have changed")

    def _check_fields(self, fields: dict[str, Any]) -> None:
        for field, value in fields.items():
            known = getattr(self.info, field)
            if known == value:
                continue
            if field == "steering" and str(known) == str(value):
                raise Difference(f"the steering file {value.path} holds other vectors now")
            if field == "keep":
                known, value = spell_layers(known) or None, spell_layers(value) or None
            difference = f"the model's {field.replace('_', ' ')} differs ({known} and {value})"
            if field.startswith("int8"):
                difference += ". A model that is given by name keeps the run's"
            raise Difference(difference)
