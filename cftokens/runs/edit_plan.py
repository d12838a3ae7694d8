"""The plan of a run that holds the counterfactual of every row of another."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from itertools import groupby
from typing import Any

from cftokens.base.errors import InputError
from cftokens.base.files import PathLike
from cftokens.base.keys import key_of
from cftokens.base.serialization import to_data
from cftokens.engine.arm import Request
from cftokens.engine.conversation import turn_seed
from cftokens.engine.counterfactuals import Rewrite
from cftokens.engine.edits import NoMatch
from cftokens.options.edits import EditOptions
from cftokens.options.steering import Steering
from cftokens.records.record import Record
from cftokens.records.stored import located_rows, row_at
from cftokens.records.trace import ModelInfo, Trace
from cftokens.runs.plan import Plan
from cftokens.runs.provenance import Difference, Provenance
from cftokens.runs.seeds import sample_seed

_ROWS_A_WAVE = 512  # their noise is worked out together, which may need the factual's model


@dataclass(frozen=True)
class _Factual:
    """What is remembered of a row of the source."""

    id: str | int | None
    sample: int | None
    #: Where its line starts.
    offset: int
    #: Which arm made it. A source that was joined from several runs has several.
    arm: int
    #: The keys that its counterfactual's stats hold.
    counterfactual_of: str
    factual_noise: str


class EditPlan(Plan):
    """Rows that the edit does not match are left out. The others keep their order."""

    def __init__(self, source: PathLike, rewrite: Rewrite) -> None:
        self._source = source
        self._rewrite = rewrite
        self._factuals: list[_Factual] = []
        self._positions: dict[tuple[str, int | None], int] = {}
        self._arms: dict[tuple, int] = {}
        self._asked: tuple | None = None
        #: For each arm: the model of its factuals, and the provenance of its counterfactuals.
        self._factual_models: list[ModelInfo] = []
        self._provenances: list[Provenance] = []
        self._load = rewrite.change.options.load

        unmatched: dict[tuple[str, int | None], str] = {}
        for offset, factual in located_rows(source):
            self._asked = self._asked or _described(rewrite, factual)
            name = str(factual.id), factual.sample
            try:
                rewrite.check_match(factual)
            except NoMatch as error:
                unmatched[name] = error.message
                continue
            if name not in self._positions:
                self._positions[name] = len(self._factuals)
                self._factuals.append(self._remembered(factual, offset))
        if not self._factuals:
            raise InputError(f"The edit matches no row of {source}. In the first, {next(iter(unmatched.values()))}")
        self.size = len(self._factuals)
        self.left_out = len(unmatched)

    def position_of(self, row: Record) -> int:
        position = self._positions.get((str(row.id), row.sample))
        if position is not None and not row.episode:
            factual = self._factuals[position]
            stats = row.calls[-1].stats
            if (
                stats.factual_noise in (None, factual.factual_noise)
                and stats.counterfactual_of == factual.counterfactual_of
            ):
                return position
        raise Difference("it was made from another run, or with other changes")

    def provenance_of(self, row: Record) -> Provenance:
        return self._provenances[self._factuals[self.position_of(row)].arm]

    def confirm_model(self) -> None:
        pool = self._rewrite.session.pool
        for info, provenance in zip(self._factual_models, self._provenances, strict=True):
            provenance.confirm(partial(pool.again, info, self._rewrite.change.model, self._load, keep_dtype=False))

    def check_without_weights(self) -> None:
        """The rows' keys cover a named model. They do not show every change to an object, or to local weights."""
        for provenance in self._provenances:
            info = provenance.info
            provenance.is_confirmed = not (info and (info.in_memory or info.content_hash))

    def waves(self, positions: list[int]) -> list[list[int]]:
        waves = []
        for _, group in groupby(positions, lambda position: self._factuals[position].arm):
            of_one_arm = list(group)
            waves += [of_one_arm[at : at + _ROWS_A_WAVE] for at in range(0, len(of_one_arm), _ROWS_A_WAVE)]
        return waves

    def requests(self, positions: list[int], is_missing: Callable[[int], bool]) -> Iterator[tuple[int, Request]]:
        factuals = [row_at(self._source, self._factuals[position].offset) for position in positions]
        requests = self._rewrite.requests(factuals, list(map(self._seed, factuals)), rivals=1)
        self._provenances[self._factuals[positions[0]].arm].checked(requests[0].arm.model)
        return (pair for pair in zip(positions, requests, strict=True) if is_missing(pair[0]))

    def to_store(self, position: int, trace: Trace) -> Trace:
        factual = self._factuals[position]
        keys = {"counterfactual_of": factual.counterfactual_of, "factual_noise": factual.factual_noise}
        model = self._provenances[factual.arm].stamped(trace.model)
        return replace(trace, model=model, id=factual.id, sample=factual.sample, stats=trace.stats | keys)

    def _remembered(self, factual: Trace, offset: int) -> _Factual:
        arm = factual.model, factual.draft, replace(factual.settings, seed=0)
        if arm not in self._arms:
            self._arms[arm] = len(self._arms)
            self._rewrite.setup(factual)  # it refuses a change that this arm cannot take
            self._factual_models.append(factual.model)
            self._provenances.append(Provenance(self._rewrite.session.pool, self._load))
        made_by = (
            to_data(factual.model),
            factual.settings.options(),
            factual.prompt_token_ids or to_data(factual.prompt),
        )
        text_key = key_of(self._asked, made_by, factual.text if factual.model.hides_tokens else factual.token_ids)
        return _Factual(factual.id, factual.sample, offset, self._arms[arm], text_key, key_of(_noise_facts(factual)))

    def _seed(self, factual: Trace) -> int:
        """With a new base seed, it is the seed that a run with that base gives this row."""
        base = self._rewrite.change.options.sampling.get("seed")
        if base is None:
            return factual.seed
        return turn_seed(sample_seed(base, factual.id or 0, factual.sample or 0), len(factual.earlier))


def _described(rewrite: Rewrite, factual: Trace) -> tuple:
    """The change, in a form that is the same whenever the change is."""
    change, setup = rewrite.change, rewrite.setup(factual)
    options = change.options
    model = change.model is not None and rewrite.session.pool.identity(change.model, setup.load)
    prompt = to_data(options.chat.prompt(change.prompt or "")) | {"date": None}
    loading: list[Any] = [setup.load.quantize, setup.load.dtype, setup.load.int8_threshold]
    if setup.load.steer is not None:
        steering = Steering.of(setup.load.steer)
        loading.append(steering and steering.identity)
    settings = setup.settings.options() | {"seed": options.sampling.get("seed")}
    return (
        model,
        (sorted(options.given(options.chat)), prompt),
        loading,
        settings,
        EditOptions.among(vars(options.edit)),
    )


def _noise_facts(trace: Trace) -> list[Any]:
    """Two rows with the same tokens can still differ in these, as when one was edited into that text."""
    origin = None if trace.origin is None else [trace.origin.token_ids, _noise_facts(trace.origin)]
    return [trace.start, trace.forced, trace.observed, origin]
