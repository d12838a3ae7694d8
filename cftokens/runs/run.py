"""A run: a plan, and the file that holds its rows. Workers can share one, and it resumes at any row."""

import contextlib
import weakref
from collections.abc import Iterable, Iterator, Sequence
from itertools import zip_longest
from typing import Generic, TypeVar

from cftokens.base.errors import InputError, Note, warn
from cftokens.base.files import PathLike
from cftokens.base.progress import progress_bar
from cftokens.records.record import Record
from cftokens.runs.plan import CutOffRow, Made, Plan, StaleRow, Work
from cftokens.runs.provenance import Difference
from cftokens.runs.run_file import RunFile
from cftokens.runs.shards import WHOLE, Shard

P = TypeVar("P", bound=Plan, covariant=True)


class CannotResume(InputError):
    def __init__(self, output: PathLike, difference: Difference) -> None:
        super().__init__(f"Cannot resume {output}: {difference.message}. Undo that change, or choose another output.")
        self.difference = difference


class Run(Generic[P]):
    """Making one checks the stored rows against the plan. It loads no weights, and writes nothing."""

    def __init__(self, plan: P, output: PathLike, prunes: bool = False, is_new: bool = False) -> None:
        """If it `prunes`, rows whose prompts have changed are no reason to refuse. `prune` then sets them aside.

        If it `is_new`, the stored rows are not read. The caller sets them aside before any row is made.
        """
        self.plan = plan
        self._output = output
        self._prunes = prunes
        #: Why some rows are to be set aside.
        self._stale: set[str] = set()
        run = weakref.proxy(self)  # a cycle would keep the plan's model in memory until the next garbage collection
        self.file = RunFile(output, plan.size, lambda row: run._check_row(row))
        if not is_new:
            self.file.peek()
        with self.checking():
            plan.check_without_weights()

    @contextlib.contextmanager
    def checking(self) -> Iterator[None]:
        """Any difference that is found inside becomes the refusal to resume."""
        try:
            yield
        except Difference as difference:
            raise CannotResume(self._output, difference) from None

    def missing(self, positions: Iterable[int] | None = None, shard: Shard = WHOLE) -> list[int]:
        """Those of the positions, or of all, that are this shard's and have no row yet."""
        self.file.refresh()
        return self.missing_when_last_read(positions, shard)

    def missing_when_last_read(self, positions: Iterable[int] | None = None, shard: Shard = WHOLE) -> list[int]:
        wanted = range(self.plan.size) if positions is None else positions
        own = (position for position in wanted if self.plan.worker_of(position, shard.count) == shard.index)
        return [position for position in own if not self.file.has(position)]

    def requests(self, positions: list[int]) -> Iterator[tuple[int, Work]]:
        """The model is loaded and checked at once. Rows that other workers make meanwhile are skipped."""
        with self.checking():
            planned = self.plan.requests(positions, lambda position: not self.file.has(position))

        def checked() -> Iterator[tuple[int, Work]]:
            with self.checking():
                yield from planned

        return checked()

    def append(self, position: int, made: Made) -> None:
        self.file.append(position, self.plan.to_store(position, made))

    def confirm_model(self) -> None:
        with self.checking():
            self.plan.confirm_model()

    def prune(self) -> None:
        if self._stale:
            self.confirm_model()
            count = self.file.prune(self._is_stale)
            warn(f"{count:,} rows {' or '.join(sorted(self._stale))} were moved to {self._output}.pruned.", Note)
            self._stale.clear()

    def finish(self) -> None:
        self.confirm_model()
        self.file.sort()

    def _check_row(self, row: Record) -> int | None:
        """The one check that a stored row may stay beside the rows to come. It returns the row's position."""
        with self.checking():
            if row.sample < 0:
                raise Difference("it holds a trace that is no row of a run")
            try:
                position = self.plan.position_of(row)
            except CutOffRow:
                self._stale.add("that a lower limit had cut off")
                position = None
            except StaleRow:
                if not self._prunes:
                    raise
                self._stale.add("whose prompts have changed or gone")
                position = None
            self.plan.provenance_of(row).add(row)
            return position

    def _is_stale(self, row: Record) -> bool:
        try:
            self.plan.position_of(row)
        except (StaleRow, CutOffRow):
            return True
        return False


def fill(missing: Sequence[tuple[Run[Plan], list[int]]], batch_size: int, label: str, progress: bool) -> int:
    """Make the rows at these positions of each run, and return how many were made. The runs share one batch."""
    missing = [(run, positions) for run, positions in missing if positions]
    runs = [run for run, _ in missing]

    def done() -> int:
        return sum(run.file.done for run in runs)

    made = 0
    total = done() + sum(len(positions) for _, positions in missing)
    with contextlib.ExitStack() as stack:
        meter = None
        for waves in zip_longest(*(run.plan.waves(positions) for run, positions in missing)):
            work = [(run, run.requests(wave)) for run, wave in zip(runs, waves, strict=True) if wave]
            # The bar starts once the model is loaded, so that its forecast leaves the loading out.
            meter = meter or stack.enter_context(progress_bar(label, total, progress, done()))
            for _ in _generate_rows(work, batch_size):
                made += 1
                if made % batch_size:
                    meter.count(done())
                else:
                    meter.update(done())
            del work  # the next wave may need another model first
    return made


def _generate_rows(work: list[tuple[Run[Plan], Iterator[tuple[int, Work]]]], batch_size: int) -> Iterator[None]:
    """Yields after each row that it has stored."""
    destinations: dict[int, tuple[Run[Plan], int]] = {}

    def requests() -> Iterator[Work]:
        planned = ((run, position, request) for run, own in work for position, request in own)
        for number, (run, position, request) in enumerate(planned):
            destinations[number] = run, position
            yield request

    first_run, _ = work[0]
    with contextlib.closing(first_run.plan.make(requests(), batch_size)) as rows:
        for number, made in rows:
            run, position = destinations.pop(number)
            run.append(position, made)
            yield
