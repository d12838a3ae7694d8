"""Filling one model's run: shared between workers, and resumable at any row."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import TypeVar

from cftokens.backends.pool import ModelLike, is_name
from cftokens.backends.protocol import Model
from cftokens.core.errors import InputError, Note, warn
from cftokens.core.files import PathLike
from cftokens.core.prompt import Prompt
from cftokens.engine.arm import Arm, Request
from cftokens.engine.generation import generate
from cftokens.engine.session import Session, Setup
from cftokens.runs.plan import Plan, Shard, check_count
from cftokens.runs.provenance import Provenance
from cftokens.runs.runfile import RunFile
from cftokens.vocabulary.chat_template import encode_prompt

T = TypeVar("T")
_SHOWN = 600  # characters from each end of a prompt


class Runner:
    """Making one checks the file against the plan, and loads no weights."""

    def __init__(
        self,
        session: Session,
        plan: Plan,
        model: ModelLike,
        setup: Setup,
        output: PathLike,
        batch_size: int,
        prune: bool = False,
    ) -> None:
        self.plan, self.batch_size = plan, check_count(batch_size, "batch_size")
        #: Whether it is the first arm of an evaluation.
        self.is_baseline = False
        self._session, self._model, self._setup = session, model, setup
        session.check(model, setup)
        self._provenance = Provenance(plan, output, session.pool, setup.load)
        self.file = RunFile(output, plan.rows, self._provenance.place)
        if prune and (count := self.file.prune(plan.is_stale)):
            warn(f"{count:,} rows whose prompts have changed or gone were moved to {output}.pruned.")
        self.file.refresh()
        self._is_known = is_name(model) and self._provenance.check_name(str(model))

    def missing(self, shard: Shard) -> list[int]:
        """The numbers of the prompts that lack rows."""
        self.file.refresh()
        numbers = range(len(self.plan.items))
        return [number for number in numbers if not all(map(self.file.has, self.plan.slots(number, shard)))]

    def model(self) -> Model:
        return self._session.pool.get(self._asked(), self._setup.load)

    def arm(self) -> Arm:
        model = self._provenance.check_model(self.model())
        self._is_known = True
        arm = self._session.arm(model, self._setup, 1, self._provenance.joint_fingerprint)
        # On a GPU that pass is cheap, and a second race a step would be a second wait.
        arm.notes_step_picks = self.is_baseline and arm.settings.coupling != "step" and model.columns.keys.is_cpu
        return arm

    def check_prompts(self, shows_first: bool = False) -> None:
        """Name every prompt that the model cannot take. No weights are read."""
        label, table, most = self._session.pool.prompt_limit(self._asked(), self._setup.load)
        lengths = {
            item.id: len(self._named(number, partial(encode_prompt, table)))
            for number, item in enumerate(self.plan.items)
        }
        if long := [f"{id!r} ({length:,})" for id, length in lengths.items() if length > most]:
            raise InputError(
                f"{label} takes prompts of up to {most:,} tokens. These have more: {', '.join(long)}."
                " Shorten or drop them."
            )
        if shows_first:
            first = table.shown(encode_prompt(table, self.plan.prompt(0)))
            first = first if len(first) <= 2 * _SHOWN else f"{first[:_SHOWN]} […] {first[-_SHOWN:]}"
            read = "; ".join([f"{len(lengths):,} prompt{'s' * (len(lengths) > 1)}", *self.plan.notes])
            warn(f"Read {read}. {label} sees the first as {first!r}", Note)

    def requests(self, arm: Arm, numbers: list[int], shard: Shard) -> Iterator[Request]:
        """For the missing rows of these prompts, the longest first. It skips what other workers do meanwhile."""
        for number in sorted(numbers, key=lambda number: -len(self._request(arm, number).prompt_ids)):
            request = self._request(arm, number)
            for slot in self.plan.slots(number, shard):
                if not self.file.has(slot):
                    sample = slot % self.plan.samples
                    yield replace(request, seed=self.plan.seed(number, sample), sample=sample)

    def shares_model(self, other: "Runner") -> bool:
        same = self._model == other._model if is_name(self._model) else self._model is other._model
        return same and self._setup.load == other._setup.load

    def follow(self, other: "Runner") -> None:
        if self.shares_model(other):
            self._provenance.follow(other._provenance)

    def finish(self) -> None:
        """Rows that were only reused must be this model's too."""
        if self.file.done and not self._is_known:
            self.arm()
        self.file.sort()

    def _asked(self) -> ModelLike:
        return self._provenance.name(str(self._model)) if is_name(self._model) else self._model

    def _request(self, arm: Arm, number: int) -> Request:
        item = self.plan.items[number]
        request = replace(self._named(number, arm.request), id=item.id, later=item.later)
        self._provenance.check_prompt(number, request.prompt_ids)
        return request

    def _named(self, number: int, use: Callable[[Prompt], T]) -> T:
        try:
            return use(self.plan.prompt(number))
        except InputError as error:
            raise InputError(f"Prompt {self.plan.items[number].id!r}: {error}") from None


def fill(work: Sequence[tuple[Runner, Arm, list[int]]], shard: Shard) -> Iterator[None]:
    """Generate the missing rows of arms that share a model, in one batch, and yield after each."""
    owners: dict[int, Runner] = {}

    def requests() -> Iterator[Request]:
        pairs = ((runner, one) for runner, arm, numbers in work for one in runner.requests(arm, numbers, shard))
        for number, (runner, request) in enumerate(pairs):
            owners[number] = runner
            yield request

    for number, trace in generate(requests(), work[0][0].batch_size):
        runner = owners.pop(number)
        runner.file.append(runner.plan.slot(trace.id, trace.sample or 0), trace)
        yield
