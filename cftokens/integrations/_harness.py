"""Generating for an evaluation harness: seeds by sample, and a run file."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from cftokens.backends.pool import ModelLike
from cftokens.backends.protocol import Model
from cftokens.base.files import PathLike
from cftokens.engine.arm import Arm, Request
from cftokens.engine.generation import generate
from cftokens.engine.session import session
from cftokens.engine.worker import Engine
from cftokens.options.chat import ChatOptions
from cftokens.options.names import LoadOptions
from cftokens.options.option_set import OptionSet
from cftokens.options.settings import BATCH_SIZE, Settings
from cftokens.records.record import Record
from cftokens.records.trace import Trace
from cftokens.runs.plan import Plan
from cftokens.runs.provenance import Difference, Provenance
from cftokens.runs.run import Run
from cftokens.runs.seeds import sample_seed
from cftokens.text.prompt import Prompt


class Sample(NamedTuple):
    #: TASK/ID.
    id: str
    repeat: int
    prompt: Prompt
    #: What the task asks for. The model's own options go before these.
    settings: dict[str, Any]
    answer: Any = None


class _OpenPlan(Plan):
    """A harness asks for its rows as it goes, so none is planned. Each gets its position when it is first met."""

    size = 0

    def __init__(self, model: Model, load: LoadOptions) -> None:
        self._model = model
        self._provenance = Provenance(session.pool, load)
        self._positions: dict[tuple[str, int], int] = {}

    def position(self, id: str, repeat: int) -> int:
        return self._positions.setdefault((id, repeat), len(self._positions))

    def position_of(self, row: Record) -> int:
        return self.position(str(row.id), row.sample)

    def provenance_of(self, row: Record) -> Provenance:
        return self._provenance

    def confirm_model(self) -> None:
        self._provenance.confirm(lambda: self._model)

    def requests(self, positions: list[int], is_missing: Callable[[int], bool]) -> Iterator[tuple[int, Request]]:
        return iter(())


class Harness:
    """Rows that the run holds already are not made again. Traces come without their steps: a task can be large."""

    def __init__(self, model: ModelLike, run: PathLike | None, batch_size: Any, options: dict[str, Any]) -> None:
        self._options = OptionSet.parse(options, Settings, ChatOptions)
        self.batch_size = int(batch_size) if str(batch_size).isdecimal() and int(batch_size) else BATCH_SIZE
        setup = session.setup(self._options)
        session.check(model, setup)
        self.model = session.pool.get(model, setup.load)
        self._arms: dict[Settings, Arm] = {}
        self._run = Run(_OpenPlan(self.model, setup.load), run) if run else None
        if self._run:
            self._run.confirm_model()

    def generate(self, samples: Sequence[Sample]) -> list[Trace]:
        """For a harness that has all its samples at once."""
        traces = {}
        missing = []
        for number, sample in enumerate(samples):
            found = self._stored_or_request(sample)
            if isinstance(found, Trace):
                traces[number] = found
            else:
                missing.append((number, found))
        for at, trace in generate((request for _, request in missing), self.batch_size):
            number = missing[at][0]
            traces[number] = self._keep(samples[number], trace)
        return [traces[number] for number in range(len(samples))]

    def answer(self, sample: Sample, engine: Engine) -> Trace:
        """For a harness that asks from many threads. Their samples share the engine's batch."""
        found = engine.call(lambda: self._stored_or_request(sample)).result()
        if isinstance(found, Trace):
            return found
        trace = engine.submit(found).future.result()
        return engine.call(lambda: self._keep(sample, trace)).result()

    def _stored_or_request(self, sample: Sample) -> Trace | Request:
        request = self._request(sample)
        if self._run is None:
            return request
        position = self._run.plan.position(sample.id, sample.repeat)
        if self._run.missing([position]):
            return request
        trace = self._run.file.row(position).whole().calls[-1]
        with self._run.checking():
            is_whole = trace.finish_reason != "length" and len(trace.steps) <= request.limit
            limit = trace.limit if is_whole else request.limit
            if trace.settings != replace(request.arm.settings, seed=request.seed, max_new_tokens=limit):
                raise Difference(f"its row {sample.id} has another seed or other settings")
            if not trace.prompt.asks_the_same(request.prompt):
                raise Difference(f"its row {sample.id} has another prompt")
        return replace(trace, steps=[])

    def _request(self, sample: Sample) -> Request:
        setup = session.setup(self._options.with_usual(**sample.settings))
        if setup.settings not in self._arms:
            self._arms[setup.settings] = session.arm(self.model, setup, rivals=1)
        prompt = self._options.chat.applied_to(sample.prompt)
        request = self._arms[setup.settings].request(prompt, sample_seed(setup.settings.seed, sample.id, sample.repeat))
        return replace(request, id=sample.id, sample=sample.repeat)

    def _keep(self, sample: Sample, trace: Trace) -> Trace:
        if self._run:
            answer = {"answer": sample.answer} if isinstance(sample.answer, str | int | float | list) else {}
            position = self._run.plan.position(sample.id, sample.repeat)
            self._run.append(position, replace(trace, stats=trace.stats | answer))
        return replace(trace, steps=[])
