"""Generations in a queue. The engine is not thread-safe, so one thread runs them all in turn."""

import asyncio
import logging
import threading
import uuid
import warnings
from collections.abc import AsyncIterator, Callable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

from cftokens.base.errors import Error, Notice, brief
from cftokens.explore.messages import in_the_pages_words
from cftokens.text.replies import Thought

#: Its type is accepted or waiting, then started, then text many times, and at last done, cancelled or error.
Event = dict[str, Any]
#: Takes a listener for text, and returns what the last event says: the `branch` that it made, or some `html`.
Work = Callable[[Callable[[str], None]], Event]


class Job:
    def __init__(self, work: Work, executor: ThreadPoolExecutor) -> None:
        self._loop, self._cancelled = asyncio.get_running_loop(), threading.Event()
        self._events: asyncio.Queue[Event | None] = asyncio.Queue()
        self.future = executor.submit(self._run, work)
        self.future.add_done_callback(self._finish)

    def cancel(self) -> None:
        self._cancelled.set()
        self.future.cancel()

    async def events(self) -> AsyncIterator[Event]:
        while event := await self._events.get():
            yield event

    def _run(self, work: Work) -> Event:
        self._tell({"type": "started"})
        try:
            with warnings.catch_warnings(record=True) as caught:
                warnings.simplefilter("always", Notice)
                done = {"type": "done", **work(self._on_text)}
            told = list(dict.fromkeys(str(one.message) for one in caught if issubclass(one.category, Notice)))
            return done | {"warnings": told} if told else done
        except KeyboardInterrupt:
            return {"type": "cancelled"}
        except Error as error:
            return {"type": "error", "message": in_the_pages_words(error)}
        except Exception as error:
            logging.getLogger(__name__).exception("A generation failed.")
            return {"type": "error", "message": f"The generation failed: {brief(error)}. The terminal has the details."}

    def _on_text(self, text: str) -> None:
        self._tell({"type": "text", "text": text} | ({"part": "thought"} if isinstance(text, Thought) else {}))
        if self._cancelled.is_set():
            raise KeyboardInterrupt

    def _finish(self, future: Future[Event]) -> None:
        self._tell({"type": "cancelled"} if future.cancelled() else future.result())
        self._tell(None)

    def _tell(self, event: Event | None) -> None:
        if not self._loop.is_closed():  # a job can outlive the server
            self._loop.call_soon_threadsafe(self._events.put_nowait, event)


class Jobs:
    def __init__(self) -> None:
        self._executor = ThreadPoolExecutor(max_workers=1)
        self._unfinished: dict[str, Job] = {}

    async def run(self, work: Work) -> AsyncIterator[Event]:
        """The events of a new job. Only its owner learns its id, and it is cancelled if its owner goes away."""
        id = uuid.uuid4().hex
        behind_another = any(not job.future.done() for job in list(self._unfinished.values()))
        job = self._unfinished[id] = Job(work, self._executor)
        job.future.add_done_callback(lambda _: self._unfinished.pop(id))
        try:
            yield {"type": "waiting" if behind_another else "accepted", "job": id}
            async for event in job.events():
                yield event
        finally:
            job.cancel()

    def cancel(self, id: str) -> None:
        if job := self._unfinished.get(id):
            job.cancel()

    def cancel_all(self) -> None:
        for id in reversed(list(self._unfinished)):  # or the next would start as one ends
            self.cancel(id)
