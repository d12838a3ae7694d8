"""The plan of a run whose rows are one model's answers to a file of prompts."""

from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import cached_property, partial
from typing import TypeVar

from cftokens.backends.pool import ModelLike, is_name
from cftokens.backends.protocol import Model
from cftokens.base.errors import Error, InputError, Note, warn
from cftokens.base.option import check_count
from cftokens.base.spelling import flag
from cftokens.datasets.items import filled_prefill, prefill_columns
from cftokens.datasets.prompts import Prompts
from cftokens.datasets.records import column_key
from cftokens.datasets.unused import UnusedColumn, refuse_doubtful
from cftokens.engine.arm import Arm, Request
from cftokens.engine.session import Session
from cftokens.options.names import SERVER
from cftokens.options.option_set import OptionSet
from cftokens.options.settings import SERVER_NOISE, Settings
from cftokens.records.record import Record, StoredCall
from cftokens.runs.limits import check_limit
from cftokens.runs.plan import Made, Plan, StaleRow, Work
from cftokens.runs.provenance import Difference, Provenance
from cftokens.runs.seeds import sample_seed
from cftokens.text import constraints
from cftokens.text.chat_template import encode_prompt, shown_prompt, uses_template
from cftokens.text.prompt import Prompt, tools_of
from cftokens.text.table import TokenTable

T = TypeVar("T")

_MOST_ROWS = 10**8
_SHOWN = 600  # characters from each end of a prompt


class PromptPlan(Plan):
    """Prompts have numbers, from 0. Sample `s` of prompt `n` has the position `n * samples + s`."""

    def __init__(self, session: Session, model: ModelLike, items: Prompts, samples: int, options: OptionSet) -> None:
        """Prompts past the options' limit are known, but not wanted now."""
        self._session = session
        self._model = model
        self._setup = session.setup(options)
        session.check(model, self._setup)
        self.settings = self._setup.settings
        self.items = items[: options.file.limit]
        self.notes = items.notes
        self.samples = check_count(samples, "samples")
        self.size = len(self.items) * self.samples
        if self.size > _MOST_ROWS:
            raise InputError(f"That makes {self.size:,} rows, and a run holds {_MOST_ROWS:,}. Lower --samples.")
        self.provenance = Provenance(session.pool, self._setup.load)
        #: Whether it is the first arm of an evaluation.
        self.is_baseline = False
        #: The day of the first row, which a run that goes on tomorrow keeps.
        self.date: str | None = None

        self._all_items = items
        self._numbers = {str(item.id): number for number, item in enumerate(items)}
        self._chat = options.given(options.chat)
        if "tools" in self._chat:
            self._chat["tools"] = tools_of(self._chat["tools"])
        if not (options.file.template or options.file.prompt_column):
            refuse_doubtful(self.unused_columns)
        self._prompts: dict[int, Prompt] = {}
        self._today = self._undated_prompt(0).date
        self._records_have_system = any("system" in item.chat or item.messages[0]["role"] == "system" for item in items)
        self._records_have_tools = any("tools" in item.chat for item in items)

    @property
    def label(self) -> str:
        """What the user calls the model."""
        return str(self._model) if is_name(self._model) else self._load_model().info.label

    @property
    def is_on_server(self) -> bool:
        return self._session.pool.backend(self._model, self._setup.load) == SERVER

    @property
    def what_was_read(self) -> str:
        count = "1 prompt" if len(self.items) == 1 else f"{len(self.items):,} prompts"
        return "; ".join([count, *self.notes])

    @property
    def unused_columns(self) -> list[UnusedColumn]:
        in_prefill = prefill_columns(self._chat.get("prefill") or "")
        return [column for column in self._all_items.unused if column_key(column.name) not in in_prefill]

    @cached_property
    def is_chat(self) -> bool | None:
        """Whether the prompts go through a chat template. None if the model is gone, and only its rows are left."""
        try:
            _, table = self._session.pool.table(self._model, self._setup.load)
        except Error:
            return None
        return uses_template(table, self.prompt(0))

    @property
    def limit(self) -> int:
        """The most tokens in a text."""
        return self.settings.max_new_tokens or self.settings.limit_for(self.is_chat is not False)

    def position(self, number: int, sample: int) -> int:
        return number * self.samples + sample

    def prompt(self, number: int) -> Prompt:
        return replace(self._undated_prompt(number), date=self.date or self._today)

    def seed(self, number: int, sample: int) -> int:
        return sample_seed(self.settings.seed, self._all_items[number].id, sample)

    def worker_of(self, position: int, workers: int) -> int:
        """A prompt's samples stay together, to share its prefill, unless there are too few prompts."""
        if len(self.items) < workers:
            return position % workers
        return position // self.samples % workers

    def shares_model(self, other: "PromptPlan") -> bool:
        same = self._model == other._model if is_name(self._model) else self._model is other._model
        return same and self._setup.load == other._setup.load

    def asks_like(self, other: "PromptPlan") -> bool:
        """Whether two plans have the same prompts and settings, apart from the seed."""
        if self.settings != replace(other.settings, seed=self.settings.seed):
            return False
        for number, (item, other_item) in enumerate(zip(self.items, other.items, strict=True)):
            if self.prompt(number) != other.prompt(number) or item.later != other_item.later:
                return False
        return True

    def arm(self) -> Arm:
        """The model is loaded, and checked against the stored rows."""
        model = self.provenance.checked(self._load_model())
        arm = self._session.arm(model, self._setup, rivals=1, joint_fingerprint=self.provenance.joint_fingerprint)
        # On a GPU that pass is cheap, and a second race a step would be a second wait.
        arm.notes_step_picks = self.is_baseline and arm.settings.coupling != "step" and model.columns.keys.is_cpu
        return arm

    def requests(self, positions: list[int], is_missing: Callable[[int], bool]) -> Iterator[tuple[int, Work]]:
        """The longest prompts come first."""
        by_prompt = defaultdict(list)
        for position in positions:
            by_prompt[position // self.samples].append(position)

        def planned(arm: Arm, held: Model) -> Iterator[tuple[int, Request]]:
            """While the model is held, other arms get the very same one, and so share its batch."""
            for number in sorted(by_prompt, key=lambda number: -len(self._request(arm, number).prompt_ids)):
                request = self._request(arm, number)
                for position in filter(is_missing, by_prompt[number]):
                    sample = position % self.samples
                    yield position, replace(request, seed=self.seed(number, sample), sample=sample)

        held = self._load_model()
        return planned(self.arm(), held)

    def check_prompts(self, shows_first: bool = False) -> None:
        """Name every prompt that the model cannot take. No weights are read."""
        label, table, most = self._session.pool.prompt_limit(self._model_as_stored(), self._setup.load)
        too_long = []
        for number, item in enumerate(self.items):
            length = len(self._naming_prompt(number, partial(encode_prompt, table)))
            if length > most:
                too_long.append(f"{item.id!r} ({length:,})")
        if too_long:
            raise InputError(
                f"{label} takes prompts of up to {most:,} tokens. These have more: {', '.join(too_long)}."
                " Shorten or drop them."
            )
        if shows_first:
            first = shown_prompt(table, self.prompt(0))
            if len(first) > 2 * _SHOWN:
                first = f"{first[:_SHOWN]} […] {first[-_SHOWN:]}"
            warn(f"Read {self.what_was_read}. {label} sees the first as {first!r}", Note)

    def first_prompt(self) -> str:
        """As the model will see it, special tokens included. No weights are read."""
        return shown_prompt(self.table(), self.prompt(0))

    def table(self) -> TokenTable:
        """The model's tokens. No weights are read."""
        _, table, _ = self._session.pool.prompt_limit(self._model_as_stored(), self._setup.load)
        return table

    def provenance_of(self, row: Record) -> Provenance:
        return self.provenance

    def confirm_model(self) -> None:
        self.provenance.confirm(self._load_model)

    def check_without_weights(self) -> None:
        if is_name(self._model):
            self.provenance.check_name(str(self._model))

    def check_for_gate(self) -> None:
        """Raise a `Difference` unless the stored rows are known to be those that this arm would make now."""
        self.provenance.check_for_gate(str(self._model) if is_name(self._model) else None)

    def position_of(self, row: Record) -> int | None:
        if row.episode:
            raise Difference("it was made with --program")
        first = row.calls[0]
        _check_settings(first.settings, self.settings)
        self.date = self.date or first.prompt.date
        number = self._number_of(row)
        self._check_prompt(row, number)
        if first.seed != self.seed(number, row.sample):
            raise Difference("it was made with another --seed")
        if number >= len(self.items):
            return None
        if first.prompt.date == self.date:  # a shard of another day may have been told another date
            self.provenance.add_prompt(self.items[number].id, self.prompt(number), first.prompt_token_ids)
        if row.sample >= self.samples:
            return None
        for turn in row.calls:
            self._check_limit(turn, self.settings)
        return self.position(number, row.sample)

    def to_store(self, position: int, trace: Made, /) -> Made:
        return replace(trace, model=self.provenance.stamped(trace.model))

    def warn_of_failures(self, name: str) -> None:
        """Only a program can fail. `name` is what the run is called."""

    def _check_limit(self, text: StoredCall, settings: Settings) -> None:
        """`settings` are those that the text would have now."""
        if settings.max_new_tokens or self.is_chat is not None:
            check_limit(text, settings.limit_for(not text.prompt.raw and bool(self.is_chat)))

    def _number_of(self, row: Record) -> int:
        number = self._numbers.get(str(row.id))
        if number is None:
            raise StaleRow(f"it has a prompt with the id {row.id!r}, which the prompts now lack")
        return number

    def _check_prompt(self, row: Record, number: int) -> None:
        """A change that comes from the row's own record makes the row stale. One from an option spoils the run."""
        first, *later = row.calls
        then, now = first.prompt, self._undated_prompt(number)
        changed = f"the prompt with the id {row.id!r} has changed"
        from_record = {
            "system": self._records_have_system and "system" not in self._chat,
            "tools": self._records_have_tools and "tools" not in self._chat,
            "prefill": now.prefill != self._chat.get("prefill", ""),
        }
        for name in ("raw", "prefill", "tools", "chat_options", "system"):
            if (getattr(then, name) or None) == (getattr(now, name) or None):
                continue
            if from_record.get(name):
                raise StaleRow(changed)
            raise Difference(f"it was made with another {flag(name)}")
        later_messages = tuple(turn.prompt.messages[-1].content for turn in later)
        if then.messages != now.messages or later_messages != self._all_items[number].later:
            raise StaleRow(changed)

    def _undated_prompt(self, number: int) -> Prompt:
        if number not in self._prompts:
            item = self._all_items[number]
            chat = item.chat | self._chat
            if chat.get("prefill"):
                chat["prefill"] = filled_prefill(chat["prefill"], item)
            self._prompts[number] = Prompt.of(item.messages, **chat)
        return self._prompts[number]

    def _model_as_stored(self) -> ModelLike:
        return self.provenance.name(str(self._model)) if is_name(self._model) else self._model

    def _load_model(self) -> Model:
        return self._session.pool.get(self._model_as_stored(), self._setup.load)

    def _request(self, arm: Arm, number: int) -> Request:
        item = self.items[number]
        request = self._naming_prompt(number, arm.request)
        self.provenance.add_prompt(item.id, request.prompt, request.prompt_ids)
        return replace(request, id=item.id, later=item.later)

    def _naming_prompt(self, number: int, use: Callable[[Prompt], T]) -> T:
        try:
            return use(self.prompt(number))
        except InputError as error:
            raise InputError(f"Prompt {self.items[number].id!r}: {error.message}") from None


def _check_settings(stored: Settings, planned: Settings) -> None:
    # These two come first, because they change other settings in turn.
    for name in ("decoder", "alpha", *vars(planned)):
        old, new = getattr(stored, name), getattr(planned, name)
        if name in constraints.OPTIONS and old != new:  # its value may be very long
            raise Difference(f"it was made with another {flag(name)}" if old else f"it was made without {flag(name)}")
        if name == "coupling" and {old, new} == {"step", SERVER_NOISE}:  # the model says which of them it has
            continue
        if name not in ("seed", "max_new_tokens") and old != new:
            raise Difference(f"it was made with {flag(name)} {old}, not {new}")
