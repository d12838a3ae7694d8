"""One episode while it is under way. It answers the program's calls, and keeps them.

The server's event loop adds calls, the engine's thread answers them, and the host's thread watches the program.
"""

import asyncio
import contextlib
import datetime
from collections.abc import AsyncIterator
from concurrent.futures import Future
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

from cftokens.base.errors import InputError, Rejected
from cftokens.engine.batcher import Job
from cftokens.engine.worker import Engine
from cftokens.episodes.keys import CallKeys
from cftokens.episodes.masking import Masks
from cftokens.episodes.process import Process
from cftokens.episodes.responders import Responders, edited, with_recorded_as_draft
from cftokens.episodes.script import CallPlan, Script
from cftokens.records.episode import CallKey, CallRequest, Episode
from cftokens.records.question import Question
from cftokens.records.trace import FORMAT, Trace
from cftokens.server.api.answers import Answer, Finished
from cftokens.server.api.calls import Call
from cftokens.server.api.logprobs import logprobs_of
from cftokens.server.api.refusals import Refusal

#: All that a program is told of the model's name, so that it cannot act on that.
_MODEL_NAME = "cftokens"
_REFUSALS_KEPT = 10


@dataclass
class _Reply:
    """One call of the episode. It is written to its end even if the program hangs up, so the record does not vary."""

    key: CallKey
    question: Question
    plan: CallPlan
    trace: Future[Trace] = field(default_factory=Future)
    job: Job | None = None
    #: Whether the program was still there to get it.
    was_sent: bool = False


@dataclass
class _Exchange:
    """One request of the program, with a reply for each choice."""

    questions: list[Question]
    replies: list[_Reply]
    #: Whether the program hung up before the answer came.
    is_abandoned: bool = False


class Execution:
    def __init__(self, script: Script, base_url: str, engine: Engine, responders: Responders, is_alone: bool) -> None:
        """`is_alone` says that no other episode shares the batch."""
        self.script = script
        self.upstream = script.program.upstream
        folder = script.program.folder
        self.copy = folder.copy() if folder else None
        own_folder = self.copy.path if self.copy else None
        self._masks = Masks(own_folder, folder.path if folder else None, script.program.words)
        self.process = Process(base_url, own_folder, self._masks.masked)
        self._engine = engine
        self._responders = responders
        self._is_alone = is_alone
        self._exchanges: list[_Exchange] = []
        self._replies: list[_Reply] = []
        self._unwritten: set[Future[Trace]] = set()
        self._keys = CallKeys(script)
        #: The first few messages, and how many requests got one.
        self._refusals: list[str] = []
        self._refused = 0
        self._wants_too_many = False
        self._own_seconds = 0.0
        self._finish_reason = "exit"
        #: A failure of ours. It is the user's to see, and must not pass for a failure of the program.
        self._error: BaseException | None = None

    # The host's thread.

    def watch(self, seconds: float) -> bool:
        """Take note that some time has passed, and end the program at its limits. True once the episode is complete."""
        if self._error is not None:
            raise self._error
        if self.process.has_ended:
            return not self._is_waiting()
        if not self._is_waiting():
            self._own_seconds += seconds
        if self._wants_too_many:
            self._end("max_calls")
        elif self.process.printed_too_much:
            self._end("max_output")
        elif self.process.exit_status is not None:
            self._end("exit")
        elif self._own_seconds > self.script.program.info.timeout:
            self._end("timeout")
        return self.process.has_ended and not self._is_waiting()

    def interrupt(self) -> None:
        self._end("interrupted")
        for reply in self._replies:
            if reply.job:
                self._engine.cancel(reply.job)

    def close(self) -> None:
        """End the program, and delete its copy of the folder."""
        self.process.close()
        if self.copy:
            self.copy.delete()

    def episode(self) -> Episode:
        script = self.script
        answered = [reply for reply in self._replies if reply.trace.done() and not reply.trace.exception()]
        unsent = tuple(number for number, reply in enumerate(answered) if not reply.was_sent)
        episode = Episode(
            format=FORMAT,
            prompt=script.prompt,
            text=self._keys.luck.text_as_recorded(self.process.output()),
            exit_status=self.process.exit_status or 0,
            finish_reason=self._finish_reason,
            program=script.program.info,
            model=script.usual.model_info,
            overrides=script.usual.overrides,
            requests=tuple(CallRequest(reply.key, reply.question, reply.plan.overrides) for reply in answered),
            calls=tuple(reply.trace.result() for reply in answered),
            refusals=tuple(self._refusals),
            abandoned=unsent if self._finish_reason == "exit" else (),
            recorded_words=tuple(self._keys.luck.pairs),
            changes=script.changes,
            id=script.id,
            sample=script.sample,
        )
        return replace(episode, stderr=self.process.last_errors()) if episode.failure or not answered else episode

    def _end(self, reason: str) -> None:
        self._finish_reason = reason
        self.process.end()

    def _is_waiting(self) -> bool:
        return bool(self._unwritten)

    # The server's event loop.

    def model_names(self) -> list[str]:
        return [_MODEL_NAME]

    def coupling_of(self, name: str) -> None:
        return None

    def note_refusal(self, refusal: Refusal) -> None:
        self._keep_refusal(refusal)
        self._refused += 1
        if self._refused > self.script.program.info.max_calls:
            self._wants_too_many = True

    @contextlib.asynccontextmanager
    async def answering(self, call: Call) -> AsyncIterator[Answer]:
        """A stream gets its text in one piece, so that a recorded reply and a new one look alike to the program."""
        questions = [replace(one, prompt=replace(one.prompt, date=self.script.date)) for one in call.questions]
        questions = list(map(self._masks.question, questions))
        exchange = self._retried(questions) if call.is_retry else None
        if exchange is None:
            if len(self._replies) + len(questions) > self.script.program.info.max_calls:
                self._wants_too_many = True
                await asyncio.Event().wait()  # until the program is ended
            exchange = _Exchange(questions, [self._begin(question) for question in questions])
            self._exchanges.append(exchange)

        exchange.is_abandoned = False
        try:
            finished = [await self._finished(choice, reply) for choice, reply in enumerate(exchange.replies)]
        except asyncio.CancelledError:
            exchange.is_abandoned = True
            raise
        for reply in exchange.replies:
            reply.was_sent = True
            self._keys.note_reply(reply.trace.result(), reply.plan.recorded)
        day = datetime.datetime.fromisoformat(f"{self.script.date}T00:00Z")  # the real time would not repeat
        id = f"chatcmpl-{finished[0].trace.seed:x}"
        yield Answer(id, call.model or _MODEL_NAME, _as_events(finished), int(day.timestamp()))

    def _retried(self, questions: list[Question]) -> _Exchange | None:
        """Of several requests that are alike, a retry is that of one which the program gave up on, or else the last."""
        alike = [exchange for exchange in reversed(self._exchanges) if exchange.questions == questions]
        abandoned = [exchange for exchange in alike if exchange.is_abandoned]
        return next(iter(abandoned or alike), None)

    def _begin(self, question: Question) -> _Reply:
        key, question = self._keys.take(question)
        reply = _Reply(key, question, self.script.plan_for(key))
        reply.trace.set_running_or_notify_cancel()  # so a hang-up cannot cancel it
        self._unwritten.add(reply.trace)
        reply.trace.add_done_callback(self._unwritten.discard)
        self._replies.append(reply)
        if reply.plan.reply is not None and reply.plan.question == question:
            reply.trace.set_result(reply.plan.reply)
        else:
            self._engine.call(partial(self._submit, reply)).add_done_callback(self._note_error)
        return reply

    async def _finished(self, choice: int, reply: _Reply) -> Finished:
        trace = await asyncio.wrap_future(reply.trace)
        sent = self._masks.reply(self._keys.luck.as_live(trace))
        if reply.question.top_logprobs is None:
            return Finished(choice, sent)
        logprobs = self._engine.call(partial(self._logprobs, reply, trace))
        logprobs.add_done_callback(self._note_error)
        return Finished(choice, sent, await asyncio.wrap_future(logprobs))

    # The engine's thread.

    def _submit(self, reply: _Reply) -> None:
        self._responders.served(reply.plan.model)  # a model that does not load is no fault of the request
        try:
            request = self._responders.request(reply.plan, reply.key, reply.question)
        except (InputError, Refusal) as refusal:
            self._keep_refusal(Refusal.of(refusal))  # the program may have hung up, and never hear of it
            reply.trace.set_exception(refusal)
            return
        request = edited(request, reply.plan)
        if self._is_alone:  # in a batch, one row's long guess would lengthen the pass of all the others
            request = with_recorded_as_draft(request, reply.plan)
        reply.job = self._engine.submit(request)
        reply.job.future.add_done_callback(partial(self._deliver, reply))

    def _deliver(self, reply: _Reply, written: Future[Trace]) -> None:
        error = written.exception()
        if isinstance(error, Rejected) and error.status in (400, 413, 422):  # such as a prompt that is too long
            refusal = Refusal(400, error.reason)
            self._keep_refusal(refusal)
            reply.trace.set_exception(refusal)
            return
        self._note_error(written)
        if written.exception() is None:
            reply.trace.set_result(written.result())

    def _logprobs(self, reply: _Reply, trace: Trace) -> list[dict[str, Any]]:
        model = self._responders.served(reply.plan.model).model
        return logprobs_of(model, trace, reply.question.top_logprobs or 0)

    # Any thread.

    def _keep_refusal(self, refusal: Refusal) -> None:
        message = self._masks.masked(refusal.message)
        if len(self._refusals) < _REFUSALS_KEPT and message not in self._refusals:
            self._refusals.append(message)

    def _note_error(self, work: Future[Any]) -> None:
        if not work.cancelled():
            self._error = self._error or work.exception()


async def _as_events(finished: list[Finished]) -> AsyncIterator[Finished]:
    for one in finished:
        yield one
