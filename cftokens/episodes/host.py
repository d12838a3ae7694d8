"""The private server that programs run against. Each episode has an address of its own, and all share one batch."""

import contextlib
import secrets
import signal
import threading
import time
from collections.abc import Iterable, Iterator
from typing import Self

from starlette.requests import Request

from cftokens.base.errors import Interrupted, Note, warn
from cftokens.engine.worker import Engine
from cftokens.episodes.execution import Execution
from cftokens.episodes.responders import Responders
from cftokens.episodes.script import Script
from cftokens.records.episode import Episode
from cftokens.server.api.guard import Guard
from cftokens.server.api.refusals import Refusal
from cftokens.server.api.routes import ApiServer
from cftokens.server.listening import listen
from cftokens.server.loopback import LOOPBACK

_TICK_SECONDS = 0.02
#: A longer gap between two looks is our own delay, such as a slow scorer or Ctrl-Z. The programs may have waited.
_LONGEST_GAP = 1.0


class Host:
    """Use it in a `with` block. However that ends, no program is left running."""

    def __init__(self, responders: Responders, batch_size: int, keeps_files: bool = False) -> None:
        """If it `keeps_files`, a copy of the working folder is not deleted once a program has written to it."""
        self._keeps_files = keeps_files
        self._responders = responders
        self._batch_size = batch_size
        #: By the random part of their address.
        self._executions: dict[str, Execution] = {}

    def __enter__(self) -> Self:
        with contextlib.ExitStack() as stack:
            stack.enter_context(_signals_as_ctrl_c())
            listener = stack.enter_context(listen(0))
            self._port = listener.getsockname()[1]
            self._engine = stack.enter_context(Engine(self._batch_size))
            server = ApiServer(self._execution_for, Guard(), self._engine.close, prefix="/{episode}")
            thread = threading.Thread(target=server.run, args=([listener],), name="cftokens-host", daemon=True)
            thread.start()
            stack.callback(thread.join)
            stack.callback(setattr, server, "should_exit", True)
            stack.callback(self._end_programs)
            self._cleanup = stack.pop_all()
        return self

    def __exit__(self, *_: object) -> None:
        self._cleanup.close()

    def run(self, scripts: Iterable[Script], jobs: int, retries: bool = False) -> Iterator[tuple[int, Episode]]:
        """Each script's number and episode, as it finishes. A script is taken only when there is a place for it.

        If it `retries`, a program that fails is run once more, since a tool may only have been down for a moment.
        """
        waiting = enumerate(scripts)
        numbers: dict[str, int] = {}
        retried: set[int] = set()
        last_look = time.monotonic()
        while True:
            while len(numbers) < jobs and (taken := next(waiting, None)):
                number, script = taken
                numbers[self._start(script, is_alone=jobs == 1)] = number
            if not numbers:
                return
            time.sleep(_TICK_SECONDS)
            now = time.monotonic()
            seconds = min(now - last_look, _LONGEST_GAP)
            complete = [name for name in numbers if self._executions[name].watch(seconds)]
            last_look = now
            for name in complete:
                script, number = self._executions[name].script, numbers.pop(name)
                episode = self._executions[name].episode()
                self._close(self._executions.pop(name))
                script.program.check_unchanged()
                if episode.failure and retries and number not in retried:
                    retried.add(number)
                    numbers[self._start(script, is_alone=jobs == 1)] = number
                else:
                    yield number, episode

    def run_one(self, script: Script) -> Episode:
        """Ctrl-C raises `Interrupted`, whose `result` is the episode so far."""
        try:
            ((_, episode),) = self.run([script], jobs=1)
        except KeyboardInterrupt:
            for execution in self._executions.values():
                execution.interrupt()
                so_far = execution.episode()
                if so_far.calls:
                    raise Interrupted(so_far.calls[-1], so_far) from None
            raise
        return episode

    def _start(self, script: Script, is_alone: bool) -> str:
        name = secrets.token_hex(16)
        base_url = f"http://{LOOPBACK}:{self._port}/{name}/v1"
        execution = Execution(script, base_url, self._engine, self._responders, is_alone)
        self._executions[name] = execution
        execution.process.start(script.program.words, script.prompt)
        return name

    def _close(self, execution: Execution) -> None:
        execution.process.end()
        if self._keeps_files and execution.copy and execution.copy.was_written_to:
            warn(f"The program wrote to its copy of the working folder, which is kept: {execution.copy.path}", Note)
            execution.copy = None
        execution.close()

    def _execution_for(self, request: Request) -> Execution:
        execution = self._executions.get(request.path_params["episode"])
        if execution is None:
            raise Refusal(404, "No episode is under way at this address. Use OPENAI_BASE_URL as it was given.")
        return execution

    def _end_programs(self) -> None:
        with contextlib.ExitStack() as stack:  # a second Ctrl-C must not spare the rest
            for execution in self._executions.values():
                stack.callback(self._close, execution)
        self._executions.clear()


@contextlib.contextmanager
def _signals_as_ctrl_c() -> Iterator[None]:
    """SIGTERM, or a terminal that closes, would end us at once, and leave the programs running."""
    with contextlib.ExitStack() as stack:
        for name in ("SIGTERM", "SIGHUP"):
            number = getattr(signal, name, None)
            is_unhandled = number is not None and signal.getsignal(number) == signal.SIG_DFL
            if number and is_unhandled and threading.current_thread() is threading.main_thread():
                signal.signal(number, signal.default_int_handler)
                stack.callback(signal.signal, number, signal.SIG_DFL)
        yield
