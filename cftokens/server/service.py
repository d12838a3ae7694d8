"""Answering the calls of `cftokens serve`. All of this runs on the server's event loop, unless it says otherwise."""

import asyncio
import contextlib
import secrets
from collections.abc import AsyncIterator, Callable
from concurrent.futures import Future
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from cftokens.base import home
from cftokens.base.errors import Error, warn
from cftokens.engine.arm import Request
from cftokens.engine.batcher import Job, Listener
from cftokens.engine.kept_cache import sharing_one_batch
from cftokens.engine.worker import Engine
from cftokens.records.trace import Trace
from cftokens.server.api.answers import Answer, Finished, Piece
from cftokens.server.api.calls import Call
from cftokens.server.api.logprobs import logprobs_of
from cftokens.server.api.refusals import Refusal
from cftokens.server.api.routes import chosen_model
from cftokens.server.api.served_model import ServedModel
from cftokens.text import replies
from cftokens.text.replies import Thought

if TYPE_CHECKING:
    from cftokens.backends.remote.connection import Connection

#: The most texts that may be running or waiting.
MAX_QUEUE = 1024

#: What the engine's thread tells of a choice: a piece of its text, or at last its outcome.
News = tuple[int, str | Future[Trace]]


class ModelService:
    def __init__(
        self,
        engine: Engine,
        models: dict[str, ServedModel],
        seed: int | None,
        stores: bool,
        upstream: "Connection | None" = None,
    ) -> None:
        """`seed` is for requests that have none. Without it, each gets a random one."""
        self.upstream = upstream
        self._engine = engine
        self._models = models
        self._seed = seed
        self._stores = stores
        self._queued = 0
        self._could_store = True

    def model_names(self) -> list[str]:
        return list(self._models)

    def coupling_of(self, name: str) -> str | None:
        return self._models[name].coupling

    def note_refusal(self, refusal: Refusal) -> None:
        if refusal.status == 500:
            warn(f"A request failed. {refusal.message}")

    @contextlib.asynccontextmanager
    async def answering(self, call: Call) -> AsyncIterator[Answer]:
        name = chosen_model(call.model, self.model_names())
        served = self._models[name]
        count = len(call.questions)
        if self._queued + count > MAX_QUEUE:
            raise Refusal(429, f"The server has room for {MAX_QUEUE:,} texts, and is full. Ask again in a while.")

        loop = asyncio.get_running_loop()
        news: asyncio.Queue[News] = asyncio.Queue()
        jobs: list[Job] = []
        self._queued += count
        try:
            requests = await asyncio.wrap_future(self._engine.call(partial(self._requests, served, call)))
            for choice, request in enumerate(requests):
                tell = partial(_tell, loop, news, choice)
                jobs.append(self._submit(call, request, tell))
            paths = home.served_paths(count)
            yield Answer(paths[0].stem, name, self._events(call, served, jobs, news, paths))
        finally:
            self._queued -= count
            for job in jobs:
                self._engine.cancel(job)

    def _requests(self, served: ServedModel, call: Call) -> list[Request]:
        """In the engine's thread. The seeds of a prompt's choices count up."""
        seed = self._seed if call.seed is None else call.seed
        if seed is None:
            seed = secrets.randbits(48)
        requests = []
        for question in call.questions[:: call.n]:
            first = served.request(question, seed % 2**64)
            requests += [replace(first, seed=(seed + number) % 2**64) for number in range(call.n)]
        return requests

    def _submit(self, call: Call, request: Request, tell: Callable[[str | Future[Trace]], None]) -> Job:
        listener = Listener(tell, in_parts=call.is_chat) if call.streams else None
        job = self._engine.submit(request, listener)
        job.future.add_done_callback(tell)
        return job

    async def _events(
        self,
        call: Call,
        served: ServedModel,
        jobs: list[Job],
        news: asyncio.Queue[News],
        paths: list[Path],
    ) -> AsyncIterator[Piece | Finished]:
        unfinished = len(paths)
        reader = sharing_one_batch(served.model)  # so the choices' prompt is read once
        while unfinished:
            choice, told = await news.get()
            if isinstance(told, str):
                ended = jobs[choice].trace
                if ended is not None and ended.tool_calls:
                    continue  # the pieces leave the calls out, but a client that offered no tool gets them as text
                is_reasoning = call.is_chat and isinstance(told, Thought)
                yield Piece(choice, reasoning=str(told)) if is_reasoning else Piece(choice, content=str(told))
                continue
            trace = _with_new_call_ids(told.result())
            await self._store(trace, paths[choice])
            logprobs = None
            top = call.questions[choice].top_logprobs
            if top is not None:
                logprobs = await asyncio.wrap_future(self._engine.call(partial(logprobs_of, reader, trace, top)))
            unfinished -= 1
            yield Finished(choice, trace, logprobs)

    async def _store(self, trace: Trace, path: Path) -> None:
        """Before the client hears that the text has ended, so that its id works at once."""
        if not self._stores:
            return
        try:
            await asyncio.to_thread(trace.save, path)
        except Error as error:
            if self._could_store:  # one warning, and not one for each request
                warn(
                    f"{error.message} The server goes on, and stores no traces until it can."
                    " CFTOKENS_HOME sets their folder."
                )
            self._could_store = False
        else:
            self._could_store = True


def _tell(loop: asyncio.AbstractEventLoop, news: asyncio.Queue[News], choice: int, told: str | Future[Trace]) -> None:
    """In the engine's thread."""
    with contextlib.suppress(RuntimeError):  # the loop has closed, so nobody is listening
        loop.call_soon_threadsafe(news.put_nowait, (choice, told))


def _with_new_call_ids(trace: Trace) -> Trace:
    """An id comes from the seed and the turn's number. A client that sends only its last exchange repeats both."""
    earlier = [call.get("id") for message in trace.prompt.messages for call in message.tool_calls]
    if not earlier:
        return trace
    return replace(
        trace, tool_calls=[call | {"id": replies.call_id(call["id"], *earlier)} for call in trace.tool_calls]
    )
