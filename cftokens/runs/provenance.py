"""Where a run's rows came from. A study must never mix the outputs of two models, or of two prompts."""

import copy
from dataclasses import replace
from typing import Any

from cftokens.backends.pool import ModelPool
from cftokens.backends.protocol import Model, Tokens
from cftokens.core.errors import InputError
from cftokens.core.files import PathLike
from cftokens.core.names import LoadOptions, ModelName, is_gone
from cftokens.core.trace import ModelInfo, Trace, parse
from cftokens.engine.rounding import still_writes
from cftokens.runs.plan import Plan
from cftokens.vocabulary.chat_template import encode_prompt
from cftokens.vocabulary.table import TokenTable

_IDENTITY = (
    "name",
    "backend",
    "quantization",
    "dtype",
    "int8_threshold",
    "int8_outliers",
    "base",
    "vocabulary",
    "backend_options",
)


class Provenance:
    def __init__(self, plan: Plan, output: PathLike, pool: ModelPool, load: LoadOptions) -> None:
        self._plan, self._output, self._pool, self._load = plan, output, pool, load
        self._info: ModelInfo | None = None  # of the model that wrote the rows so far
        self._sibling: ModelInfo | None = None
        self._shared: tuple | None = None  # what all the rows have in common, as the last one that was checked has it
        self._longest: Any = None
        self._prompt_hashes: dict[int, int] = {}
        self._stopped_at: set[int] = set()
        self._went_past: set[int] = set()
        self.joint_fingerprint: str | None = None

    def place(self, row: Any, where: str) -> int | None:
        """A stored row's slot, or None if it is not wanted now. It is JSON data, since a long run has many."""
        try:
            if _shared(row) == self._shared:
                return self._slot(row)
        except (KeyError, TypeError, IndexError):
            pass  # `parse` will say what is wrong
        self._check_shared(trace := parse(row, where))
        self._shared = _shared(row)
        return self._slot(trace.to_dict())

    def name(self, text: str) -> ModelName:
        """The model as the rows computed it. If the very same words mean another dtype now, an alias has moved."""
        info = self._info or self._sibling
        return self._pool.name(text, self._load, info, keep_dtype=not info or text != info.label)

    def follow(self, other: "Provenance") -> None:
        """A new arm of a stored study computes as the study's other arms of its model did."""
        self._sibling = self._sibling or other._info

    def check_name(self, text: str) -> bool:
        """Refuse what can be told without the weights or the network. True if the name is surely the rows' model."""
        info = self._info
        if info is None:
            return False
        if text == info.label and is_gone(text, info.name, self._load.vocab_dir):
            return True  # its rows can still be scored
        name = self.name(text)
        asked = {"name": name.name, "quantization": name.quantization, "dtype": name.dtype}
        self._check_fields({field: value for field, value in asked.items() if value})
        self._check_fields({"backend": name.backend})
        revision = name.revision or info.revision
        if name.is_folder:
            checkpoint = self._pool.checkpoint(name, self._load)
            self._check_tokens(checkpoint.table())
            revision = checkpoint.revision
        if name.backend:  # its dtype and its options show only once it is loaded
            is_plain = not (info.backend_options or self._load.backend_options)
            return is_plain and (name.label, revision) == (info.label, info.revision)
        threshold = name.threshold if name.quantization == "8bit" else None
        now = (name.label, revision, name.quantization, name.dtype or "float32", threshold, None)
        return now == (info.label, info.revision, info.quantization, info.dtype, info.int8_threshold, info.base)

    def check_model(self, model: Model) -> Model:
        """The model, as the run knows it: a later Hub commit with the same files goes by the first one."""
        self._check_info(model.info)
        self._check_tokens(model.table)
        if self._longest and not still_writes(model, parse(self._longest, str(self._output))):
            raise self._refusal("the model object no longer gives its rows the same probabilities")
        if self._info and self._info.revision != model.info.revision:
            model = copy.copy(model)
            model.info = replace(model.info, revision=self._info.revision)
        return model

    def check_prompt(self, number: int, ids: Tokens) -> None:
        if self._prompt_hashes.setdefault(number, hash(tuple(ids))) != hash(tuple(ids)):
            id = self._plan.items[number].id
            raise self._refusal(f"the chat template or the tokenizer has changed how the prompt {id!r} is read")

    def _check_shared(self, trace: Trace) -> None:
        if trace.sample is None or trace.sample < 0:
            raise self._refusal("it holds a trace that is no row of a run")
        if difference := self._plan.settings_difference(trace.settings):
            raise self._refusal(difference)
        self._check_info(trace.model)
        self._plan.date = self._plan.date or trace.prompt.date
        self.joint_fingerprint = self.joint_fingerprint or trace.joint_vocabulary

    def _slot(self, row: Any) -> int | None:
        if difference := self._plan.row_difference(row):
            raise self._refusal(difference)
        number, first = self._plan.number(row["id"]), (*row.get("earlier", ()), row)[0]
        if number >= len(self._plan.items):
            return None
        if row["prompt"]["date"] == self._plan.date:  # a shard of another day may have been told another date
            self.check_prompt(number, first["prompt_token_ids"])
        tokens = row["token_ids"]
        self._went_past.update(tokens[:-1])
        (self._stopped_at if row["finish_reason"] == "stop" else self._went_past).update(tokens[-1:])
        if not self._longest or len(tokens) > len(self._longest["token_ids"]):
            self._longest = row
        return self._plan.slot(row["id"], row["sample"]) if row["sample"] < self._plan.samples else None

    def _check_tokens(self, table: TokenTable) -> None:
        self._check_fields({"vocabulary": table.fingerprint})
        if self._stopped_at - table.stop_ids or self._went_past & table.stop_ids:
            raise self._refusal("the model's stop tokens have changed")
        for number in list(self._prompt_hashes):
            self.check_prompt(number, encode_prompt(table, self._plan.prompt(number)))

    def _check_info(self, info: ModelInfo) -> None:
        self._info = self._info or info
        fields = {field: getattr(info, field) for field in _IDENTITY}
        if not info.int8_threshold:  # then nothing is an outlier, by either rule
            del fields["int8_outliers"]
        self._check_fields(fields)
        if not self._pool.same_weights(self._info, info, self._load):
            self._check_fields({"revision": info.revision})

    def _check_fields(self, fields: dict[str, Any]) -> None:
        for field, value in fields.items():
            if (known := getattr(self._info, field)) != value:
                hint = ". A model that is given by name keeps the run's" * field.startswith("int8")
                raise self._refusal(f"the model's {field.replace('_', ' ')} differs ({known} and {value}){hint}")

    def _refusal(self, difference: str) -> InputError:
        return InputError(f"Cannot resume {self._output}: {difference}. Undo that change, or choose another output.")


def _shared(row: Any) -> tuple:
    return row["format"], row["noise_version"], row["model"], row["settings"] | {"seed": 0}
