"""Generating for an evaluation harness: seeds by sample, and a run file."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from cftokens.api._session import session
from cftokens.backends.pool import ModelLike
from cftokens.core.errors import InputError
from cftokens.core.files import PathLike
from cftokens.core.prompt import ChatOptions, Prompt
from cftokens.core.settings import Settings
from cftokens.core.trace import Trace, parse
from cftokens.engine.arm import Arm, Request
from cftokens.engine.generation import generate
from cftokens.runs.plan import BATCH_SIZE, sample_seed
from cftokens.runs.runfile import RunFile


class Sample(NamedTuple):
    #: TASK/ID.
    id: str
    repeat: int
    prompt: Prompt
    #: What the task asks for. The model's own options go before these.
    settings: dict[str, Any]
    answer: Any = None


class Harness:
    def __init__(self, model: ModelLike, run: PathLike | None, batch_size: Any, options: dict[str, Any]) -> None:
        self._options, self._run = options, run
        self._batch_size = int(batch_size) if str(batch_size).isdecimal() and int(batch_size) else BATCH_SIZE
        self._slots: dict[tuple[str, int], int] = {}
        self._file = RunFile(run, 0, self._place) if run else None
        setup = session.setup(options, ChatOptions)
        session.check(model, setup)
        self.model, self._arms = session.pool.get(model, setup.load), dict[Settings, Arm]()

    def generate(self, samples: Sequence[Sample]) -> list[Trace]:
        """Rows that the run holds already are not made again."""
        if self._file:
            self._file.refresh()
        requests = list(map(self._request, samples))
        traces = {number: trace for number, request in enumerate(requests) if (trace := self._stored(request))}
        missing = [number for number in range(len(samples)) if number not in traces]
        for at, trace in generate((requests[number] for number in missing), self._batch_size):
            sample = samples[missing[at]]
            answer = {"answer": sample.answer} if isinstance(sample.answer, str | int | float | list) else {}
            traces[missing[at]] = replace(trace, steps=[])  # a harness has no use for them, and a task can be large
            if self._file:
                self._file.append(self._slot(sample.id, sample.repeat), replace(trace, stats=trace.stats | answer))
        return [traces[number] for number in range(len(samples))]

    def _request(self, sample: Sample) -> Request:
        setup = session.setup(sample.settings | self._options, ChatOptions)
        if setup.settings not in self._arms:
            self._arms[setup.settings] = session.arm(self.model, setup, rivals=1)
        prompt = sample.prompt.changed(**ChatOptions.among(self._options))
        request = self._arms[setup.settings].request(prompt, sample_seed(setup.settings.seed, sample.id, sample.repeat))
        return replace(request, id=sample.id, sample=sample.repeat)

    def _stored(self, request: Request) -> Trace | None:
        slot = self._slot(str(request.id), request.sample or 0)
        if not (self._file and self._file.has(slot)):
            return None
        trace = parse(self._file.row(slot), str(self._run))
        alike = {
            "model": trace.model == self.model.info,
            "seed or settings": trace.settings == replace(request.arm.settings, seed=request.seed),
            "prompt": trace.prompt.asks_the_same(request.prompt),
        }
        for part in (part for part, is_same in alike.items() if not is_same):
            raise InputError(
                f"Cannot resume {self._run}: its row {request.id} has another {part}. Give another run=FILE."
            )
        return replace(trace, steps=[])

    def _slot(self, id: str, repeat: int) -> int:
        return self._slots.setdefault((id, repeat), len(self._slots))

    def _place(self, row: Any, where: str) -> int:
        trace = parse(row, where)
        if (trace.model.name, trace.model.label) != (self.model.info.name, self.model.info.label):
            raise InputError(f"Cannot resume {self._run}: it holds rows of {trace.model.label}. Give another run=FILE.")
        return self._slot(str(trace.id), trace.sample or 0)
