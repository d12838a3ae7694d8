"""Filling one model's run: shared between workers, and resumable at any row."""

from collections.abc import Iterator
from dataclasses import replace

from cftokens.backends.pool import ModelLike, is_name
from cftokens.core.errors import InputError
from cftokens.core.files import PathLike
from cftokens.engine.arm import Arm, Request
from cftokens.engine.generation import generate
from cftokens.engine.session import Session, Setup
from cftokens.study.plan import Plan, Shard, check_count
from cftokens.study.provenance import Provenance
from cftokens.study.runfile import RunFile


class Runner:
    """Making one checks the file against the plan, and loads no weights."""

    def __init__(
        self, session: Session, plan: Plan, model: ModelLike, setup: Setup, output: PathLike, batch_size: int
    ) -> None:
        self.plan, self.batch_size = plan, check_count(batch_size, "batch_size")
        self._session, self._model, self._setup = session, model, setup
        self._provenance = Provenance(plan, output, session.pool, setup.load)
        self.file = RunFile(output, plan.rows, self._provenance.place)
        self.file.refresh()
        self._is_known = is_name(model) and self._provenance.check_name(str(model))

    def missing(self, shard: Shard) -> list[int]:
        """The numbers of the prompts that lack rows."""
        self.file.refresh()
        numbers = range(len(self.plan.items))
        return [number for number in numbers if not all(map(self.file.has, self.plan.slots(number, shard)))]

    def arm(self) -> Arm:
        asked = self._provenance.name(str(self._model)) if is_name(self._model) else self._model
        model = self._provenance.check_model(self._session.pool.get(asked, self._setup.load))
        self._is_known = True
        return self._session.arm(model, self._setup, 1, self._provenance.joint_fingerprint)

    def fill(self, arm: Arm, numbers: list[int], shard: Shard) -> Iterator[None]:
        """Generate the missing rows of these prompts, the longest first, and yield after each."""
        numbers = sorted(numbers, key=lambda number: -len(self._request(arm, number).prompt_ids))
        for _, trace in generate(self._requests(arm, numbers, shard), self.batch_size):
            self.file.append(self.plan.slot(trace.id, trace.sample or 0), trace)
            yield

    def finish(self) -> None:
        """Rows that were only reused must be this model's too."""
        if self.file.done and not self._is_known:
            self.arm()
        self.file.sort()

    def _requests(self, arm: Arm, numbers: list[int], shard: Shard) -> Iterator[Request]:
        """It looks as it goes, so it skips what other workers have done."""
        for number in numbers:
            request = self._request(arm, number)
            for slot in self.plan.slots(number, shard):
                if not self.file.has(slot):
                    sample = slot % self.plan.samples
                    yield replace(request, seed=self.plan.seed(number, sample), sample=sample)

    def _request(self, arm: Arm, number: int) -> Request:
        id = self.plan.items[number].id
        try:
            request = replace(arm.request(self.plan.prompt(number)), id=id)
        except InputError as error:
            raise InputError(f"Prompt {id!r}: {error}") from None
        self._provenance.check_prompt(number, request.prompt_ids)
        return request
