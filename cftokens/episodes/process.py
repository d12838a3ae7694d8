"""A program while it runs: its input, its output, and the ending of all that it started."""

import contextlib
import os
import signal
import subprocess
import tempfile
from collections.abc import Callable
from pathlib import Path

import psutil

from cftokens.base.errors import InputError
from cftokens.server.loopback import LOOPBACK

#: Of standard output, and likewise of standard error.
MAX_OUTPUT_BYTES = 16 * 1024 * 1024
_LAST_LINES = 12
_LAST_CHARACTERS = 2000


class Process:
    """Its streams are files. A pipe could fill up, or be held open by a child that outlives the program."""

    def __init__(self, base_url: str, folder: Path | None, masked: Callable[[str], str]) -> None:
        """It runs in `folder`, or else in ours. What it prints goes through `masked`."""
        self._folder = folder
        self._masked = masked
        self._base_url = base_url
        self._files = contextlib.ExitStack()
        self._stdin, self._stdout, self._stderr = (
            self._files.enter_context(tempfile.TemporaryFile())  # noqa: SIM115
            for _ in range(3)
        )
        self._older_pids = set(psutil.pids())
        self._popen: subprocess.Popen[bytes] | None = None
        #: Set once `end` has been called.
        self.has_ended = False

    def start(self, command: tuple[str, ...], prompt: str) -> None:
        """It gets a session of its own. So Ctrl-C reaches us alone, and is not taken for a crash of the program."""
        self._stdin.write(prompt.encode())
        self._stdin.seek(0)
        try:
            self._popen = subprocess.Popen(
                command,
                stdin=self._stdin,
                stdout=self._stdout,
                stderr=self._stderr,
                cwd=self._folder,
                env=self._environment(),
                start_new_session=True,
            )
        except OSError as error:
            raise InputError(f"--program: cannot start {command[0]} ({error.strerror}). Check the command.") from None
        self._stdin.close()  # or the most jobs would need more open files than a process may have

    @property
    def exit_status(self) -> int | None:
        """None while it runs."""
        return self._popen.poll() if self._popen else None

    @property
    def printed_too_much(self) -> bool:
        return any(os.fstat(file.fileno()).st_size > MAX_OUTPUT_BYTES for file in (self._stdout, self._stderr))

    def end(self) -> None:
        """Kill the program if it still runs, and whatever it has started."""
        if self.has_ended:
            return
        try:
            descendants = self._descendants()
        finally:  # even after a second Ctrl-C
            if self._popen and hasattr(os, "killpg"):
                with contextlib.suppress(ProcessLookupError, PermissionError):
                    os.killpg(self._popen.pid, signal.SIGKILL)
        for process in descendants + self._with_our_address():
            with contextlib.suppress(psutil.Error):
                process.kill()
        if self._popen:
            self._popen.wait()
        self.has_ended = True

    def output(self) -> str:
        self._stdout.seek(0)
        text = self._masked(self._stdout.read(MAX_OUTPUT_BYTES).decode(errors="replace"))
        return text[:_LAST_CHARACTERS] if self.printed_too_much else text

    def last_errors(self) -> str:
        """It is masked before it is cut, since half of a secret would not be found."""
        self._stderr.seek(max(self._stderr.seek(0, os.SEEK_END) - MAX_OUTPUT_BYTES, 0))
        text = self._masked(self._stderr.read().decode(errors="replace")).replace(self._base_url, "$OPENAI_BASE_URL")
        return "\n".join(text[-_LAST_CHARACTERS:].strip().splitlines()[-_LAST_LINES:])

    def close(self) -> None:
        self.end()
        self._files.close()

    def _descendants(self) -> list[psutil.Process]:
        """A tool's server is often started outside the program's group, and with an environment of its own."""
        if self._popen is None or self._popen.poll() is not None:
            return []
        with contextlib.suppress(psutil.Error):
            return psutil.Process(self._popen.pid).children(recursive=True)
        return []

    def _with_our_address(self) -> list[psutil.Process]:
        """A child that has left the group and lost its parent still has this episode's address in its environment."""
        found = []
        for pid in set(psutil.pids()) - self._older_pids:
            with contextlib.suppress(psutil.Error):
                process = psutil.Process(pid)
                if process.environ().get("OPENAI_BASE_URL") == self._base_url:
                    found.append(process)
        return found

    def _environment(self) -> dict[str, str]:
        """The user's real key is kept from the program. The random path of the address does a key's job."""
        ours = {"OPENAI_BASE_URL": self._base_url, "OPENAI_API_KEY": "cftokens"}
        ours["OPENAI_API_BASE"] = self._base_url  # some frameworks read this older name first
        root = self._base_url.removesuffix("/v1")
        ours |= {"ANTHROPIC_BASE_URL": root, "ANTHROPIC_API_BASE": root, "ANTHROPIC_API_KEY": "cftokens"}
        ours["OPENAI_AGENTS_DISABLE_TRACING"] = "1"  # or any key makes that SDK send the prompts to OpenAI
        # DSPy keeps replies on disk by default, and would answer a second execution without asking us.
        ours["DSPY_CACHEDIR"] = self._files.enter_context(tempfile.TemporaryDirectory(ignore_cleanup_errors=True))
        if self._folder:
            ours["PWD"] = str(self._folder)
        without_proxy = os.environ.get("no_proxy") or os.environ.get("NO_PROXY")
        if without_proxy != "*":
            ours["no_proxy"] = ours["NO_PROXY"] = f"{without_proxy},{LOOPBACK}" if without_proxy else LOOPBACK
        return {name: value for name, value in os.environ.items() if name != "ANTHROPIC_AUTH_TOKEN"} | ours
