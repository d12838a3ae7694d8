"""Continuous batching: rows join and leave between two passes. Those that wait are in the batcher's queue."""

import importlib
from collections.abc import Iterator
from concurrent.futures import FIRST_COMPLETED, wait

import torch

from cftokens.backends.out_of_memory import explaining_memory
from cftokens.backends.protocol import LoopRequest, Model, ReplyRequest
from cftokens.engine.processors.batch import ProcessedBatch, adjusting
from cftokens.engine.row import Row
from cftokens.engine.teacher_forcing import forced_text

#: While it waits for a server, the engine looks after its other work this often.
_WAIT_SECONDS = 0.05


class Scheduler:
    def __init__(self, batch_size: int) -> None:
        self.batch_size = batch_size
        self._groups: dict[tuple[Model, str], _Group | _OwnLoopGroup | _ReplyGroup] = {}

    @property
    def running(self) -> list[Row]:
        return [row for group in self._groups.values() for row in group.rows]

    def has_place(self, model: Model, decoder: str) -> bool:
        """Whether a row of this model and this decoder could join now."""
        group = self._groups.get((model, decoder))
        return sum(len(one.rows) for one in self._groups.values()) < self.batch_size and (not group or group.is_open)

    @torch.inference_mode()
    @explaining_memory()
    def admit(self, row: Row) -> None:
        key = row.model, row.decoder
        if key not in self._groups:
            self._groups[key] = _group_for(*key)
        self._groups[key].rows.append(row)
        if row.model.info.hides_tokens:
            request = ReplyRequest(row.prompt, row.sampler.settings, row.coupling.seed, row.limit, row.parameters)
            row.reply = row.model.reply(request)

    def cancel(self, row: Row) -> None:
        """The row keeps the tokens that it has."""
        self._remove([row])

    @torch.inference_mode()
    @explaining_memory()
    def step(self) -> list[Row]:
        """Take every row a round further. Returns the rows that finished."""
        finished = [row for group in self._groups.values() for row in group.step()]
        self._remove(finished)
        return finished

    def _remove(self, rows: list[Row]) -> None:
        if not rows:
            return
        for key, group in list(self._groups.items()):
            group.rows[:] = (row for row in group.rows if row not in rows)
            if not group.rows:
                del self._groups[key]


class _Group:
    """The rows of one model and one decoder, which share their passes."""

    def __init__(self, model: Model, decoder: str) -> None:
        module = importlib.import_module(f"cftokens.engine.decoders.{decoder}")
        self.rows: list[Row] = []
        #: Those of the rows that the decoder has. The others wait for their prompt to be read.
        self._decoding: list[Row] = []
        self._model = model
        self._batch = ProcessedBatch(model, lambda row: row.processors)
        self._has_begun = False
        self._one_at_a_time = getattr(module, "ONE_AT_A_TIME", False)
        self._rounds: Iterator[list[Row]] = module.decode(self._batch, self._decoding)

    @property
    def is_open(self) -> bool:
        """If not, the next rows wait until all of these have ended."""
        return not self._one_at_a_time and (self._model.takes_rows or not self._has_begun)

    def step(self) -> list[Row]:
        self._has_begun = True
        self._decoding[:] = self._ready_rows()
        newcomers = [row for row in self._decoding if row.forced and not row.steps]
        self._force(newcomers)
        return [row for row in newcomers if row.finish_reason] or next(self._rounds)

    def _ready_rows(self) -> list[Row]:
        """While some rows are under way, a long prompt is read one chunk a round, so that they do not stall."""
        chunk, under_way = self._model.prompt_chunk, set(self._decoding)
        if not chunk or under_way.isdisjoint(self.rows):
            return self.rows
        ready, has_read = [], False
        for row in self.rows:
            if (
                row in under_way
                or len(row.prompt_ids) <= chunk
                or (not has_read and self._batch.read_ahead(row.prompt_ids, chunk))
            ):
                ready.append(row)
            else:
                has_read = True
        return ready

    def _force(self, rows: list[Row]) -> None:
        texts = {row: forced_text(self._model, row.prompt_ids, [token for token, _ in row.forced]) for row in rows}
        for row, block in self._batch.read(texts, stepwise=not self._model.keeps_tokens):
            tokens, indices = zip(*row.forced[len(row.steps) : len(row.steps) + len(block)], strict=True)
            for step in row.sampler.force(block, tokens, indices):
                row.push(step)


class _OwnLoopGroup:
    """The rows of a backend that owns its loop."""

    is_open = True

    def __init__(self, model: Model) -> None:
        self.rows: list[Row] = []
        self._loop, self._given = model.own_loop(), dict[Row, int]()

    def step(self) -> list[Row]:
        self._given = {row: self._given.get(row, 0) for row in self.rows}
        for row, step in self._loop.steps({row: _loop_request(row) for row in self.rows}):
            self._given[row] += 1
            if self._given[row] > len(row.steps) and not row.finish_reason:  # a row may come with its first steps
                row.push(step)
        return [row for row in self.rows if row.finish_reason]


class _ReplyGroup:
    """The rows of a server that gives whole replies. A request that fails ends its row alone."""

    is_open = True

    def __init__(self) -> None:
        self.rows: list[Row] = []

    def step(self) -> list[Row]:
        replies = {row.reply: row for row in self.rows if row.reply}
        done, _ = wait(replies, _WAIT_SECONDS, FIRST_COMPLETED)
        # A failure may end the whole command, so the rows that can be kept come first.
        return [replies[reply] for reply in sorted(done, key=lambda reply: reply.exception() is not None)]


def _group_for(model: Model, decoder: str) -> _Group | _OwnLoopGroup | _ReplyGroup:
    if model.info.hides_tokens:
        return _ReplyGroup()
    return _OwnLoopGroup(model) if model.own_loop_rows else _Group(model, decoder)


def _loop_request(row: Row) -> LoopRequest:
    sampler = row.sampler
    return LoopRequest(
        row.prompt_ids,
        sampler.settings,
        row.coupling.seed,
        row.limit,
        row.forced,
        row.start,
        sampler.rivals,
        adjust=adjusting(row.model, row.processors),
    )
