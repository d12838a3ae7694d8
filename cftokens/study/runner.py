"""Generating for many prompts: in batches, shared between workers, and resumable at any row."""

import gc
import time
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from itertools import islice
from typing import Any, Unpack

import torch

from cftokens.backends.pool import ModelLike, resolve, would_load
from cftokens.backends.transformers.network import OutOfMemory
from cftokens.core.errors import InputError, warn
from cftokens.core.files import PathLike
from cftokens.core.names import DEFAULT_MODEL, Machine, parse_name
from cftokens.core.serialization import to_data
from cftokens.core.settings import Options
from cftokens.core.trace import ModelInfo, Trace
from cftokens.engine.arm import Request, World
from cftokens.engine.options import read_options
from cftokens.engine.rounding import still_writes
from cftokens.report.progress import Meter, progress_bar
from cftokens.study.plan import Plan, Shard, check_count
from cftokens.study.prompts import read_prompts
from cftokens.study.runfile import RunFile

BATCH_SIZE = 32
_IDENTITY = ("name", "quantization", "dtype", "int8_threshold", "revision", "vocabulary")


class RunOptions(Options, total=False):
    system: str | None
    raw: bool | None
    prompt_column: str | None
    template: str | None
    id_column: str | None
    answer_column: str | None


@dataclass(frozen=True)
class RunSummary:
    path: str
    #: How many rows the whole job has, how many the file holds, and how many this call made.
    total: int
    rows: int
    generated: int
    seconds: float

    def to_dict(self) -> dict[str, Any]:
        return to_data(self)


def run(
    prompts: PathLike | Iterable[Any],
    model: ModelLike = DEFAULT_MODEL,
    tokenizer: Any = None,
    *,
    output: PathLike,
    samples: int = 1,
    batch_size: int = BATCH_SIZE,
    shard: str | None = None,
    progress: bool = False,
    **options: Unpack[RunOptions],
) -> RunSummary:
    """Append to `output` a trace for each prompt and sample that it lacks.

    A row's seed comes from the base seed, the prompt's id and the sample number, and from nothing else.
    """
    started, share = time.perf_counter(), Shard.of(shard)
    plan, machine, draft = make_plan(prompts, samples, options)
    job = Job(plan, model if tokenizer is None else (model, tokenizer), machine, draft, output, batch_size)
    generated = job.fill(share, progress)
    return RunSummary(str(output), plan.rows, job.file.done, generated, round(time.perf_counter() - started, 3))


def make_plan(prompts: PathLike | Iterable[Any], samples: int, options: Any) -> tuple[Plan, Machine, Any]:
    rest = dict(options)
    columns = {name: rest.pop(name, None) for name in ("prompt_column", "template", "id_column", "answer_column")}
    system, raw = rest.pop("system", None), rest.pop("raw", None)
    settings, machine, draft = read_options(rest)
    return Plan(read_prompts(prompts, **columns), samples, settings, system, raw), machine, draft


class Job:
    """One model's run. Making one checks the file against the plan, and loads nothing."""

    def __init__(
        self, plan: Plan, model: ModelLike, machine: Machine, draft: Any, output: PathLike, batch_size: int
    ) -> None:
        self._plan, self._model, self._machine, self._draft, self._output = plan, model, machine, draft, output
        self._batch_size = check_count(batch_size, "batch_size")
        if plan.settings.decoder == "power":  # its rows run one at a time
            self._batch_size = 1
        self._name = parse_name(model, machine.vocab_dir) if isinstance(model, str) else None
        self._info: ModelInfo | None = None  # of the model that wrote the rows so far
        self._example: Trace | None = None  # the longest of them
        self.file = RunFile(output, plan.rows, self._place)
        self.file.refresh()
        if self._name and self._info:
            self._check_model(vars(self._name), ("name", "quantization") if self._name.quantization else ("name",))

    def fill(self, shard: Shard, progress: bool) -> int:
        """Generate the rows of `shard` that are missing, and return how many those were."""
        self.file.refresh()
        numbers = [number for number in range(len(self._plan.items)) if any(self._missing([number], shard))]
        generated = 0
        if numbers or (self._info and not (self._name and would_load(self._name, self._info, self._machine))):
            world = self._world()
            numbers.sort(key=lambda number: -len(self._request(world, number).prompt_ids))  # the least padding
            label, shown = world.model.info.label, progress and bool(numbers)
            with progress_bar(label, self._plan.rows, shown, self.file.done) as meter:
                generated = self._generate(world, lambda: self._missing(numbers, shard), meter)
        self.file.sort()
        return generated

    def _missing(self, numbers: list[int], shard: Shard) -> Iterator[tuple[int, int]]:
        """Prompt and sample numbers. It looks as it goes, so it skips what other workers have done."""
        slots = (slot for number in numbers for slot in self._plan.slots(number, shard))
        return (divmod(slot, self._plan.samples) for slot in slots if not self.file.has(slot))

    def _generate(self, world: World, missing: Callable[[], Iterator[tuple[int, int]]], meter: Meter) -> int:
        plan, waiting, generated = self._plan, missing(), 0
        while batch := list(islice(waiting, self._batch_size)):
            asked = {number: self._request(world, number) for number in dict(batch)}
            requests = [replace(asked[number], seed=plan.seed(number, sample)) for number, sample in batch]
            try:
                for at, trace in world.generate(requests):
                    number, sample = batch[at]
                    row = replace(trace, id=plan.items[number].id, sample=sample)
                    self.file.append(number * plan.samples + sample, row)
                    generated += 1
                    meter.count(self.file.done)
                meter.update(self.file.done)
                continue
            except OutOfMemory:
                if len(batch) == 1:
                    raise
            self._batch_size, waiting = len(batch) // 2, missing()
            warn(f"Out of memory: going on with batches of {self._batch_size}.")
            gc.collect()
            torch.cuda.empty_cache()
        return generated

    def _world(self) -> World:
        model = resolve(self._model, self._machine)
        self._check_model(vars(model.info), _IDENTITY)
        if self._example and not still_writes(model, self._example):
            raise self._refusal("the model object no longer gives its rows the same probabilities")
        joint = self._example.joint_vocabulary if self._example else None
        return World(model, self._plan.settings, self._machine, self._draft, rivals=1, joint_fingerprint=joint)

    def _request(self, world: World, number: int) -> Request:
        try:
            return world.request(self._plan.prompt(number))
        except InputError as error:
            raise InputError(f"Prompt {self._plan.items[number].id!r}: {error}") from None

    def _place(self, row: Trace) -> int | None:
        if difference := self._plan.difference(row):
            raise self._refusal(difference)
        self._check_model(vars(row.model), _IDENTITY)
        self._plan.date = self._plan.date or row.prompt.date
        self._example = max(self._example or row, row, key=lambda trace: len(trace.steps))
        return self._plan.slot(row)

    def _check_model(self, model: dict[str, Any], names: Iterable[str]) -> None:
        self._info = self._info or ModelInfo(**model)
        for name in names:
            if (known := getattr(self._info, name)) != model[name]:
                raise self._refusal(f"the model's {name.replace('_', ' ')} differs ({known} and {model[name]})")

    def _refusal(self, difference: str) -> InputError:
        return InputError(f"Cannot resume {self._output}: {difference}. Undo that change, or choose another output.")
