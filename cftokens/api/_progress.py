"""What a caller sees of a generation while it runs: its text, a progress bar, a log of proposals."""

import csv
import itertools
import math
from collections.abc import Callable, Iterator
from dataclasses import astuple, fields
from pathlib import Path

from cftokens.base import files
from cftokens.base.errors import Error, InputError
from cftokens.base.progress import progress_bar
from cftokens.engine.arm import Request
from cftokens.engine.batcher import Listener
from cftokens.engine.decoders.power import Proposal
from cftokens.engine.generation import generate_samples
from cftokens.options.settings import Settings
from cftokens.records.trace import Trace


def check_log(settings: Settings, log: files.PathLike | None) -> None:
    if log is None:
        return
    if settings.decoder != "power":
        raise InputError(f"--log cannot go with --decoder {settings.decoder}. Drop it, or use --decoder power.")
    files.check_writable(log)


def generate_with_progress(
    requests: list[Request], on_text: Callable[[str], object] | None, log: files.PathLike | None, progress: bool
) -> Iterator[tuple[int, Trace]]:
    settings = requests[0].arm.settings
    if settings.decoder != "power":
        yield from generate_samples(requests, Listener(on_text))
        return
    if log is not None:
        files.write_atomically(log, ",".join(field.name for field in fields(Proposal)).encode() + b"\r\n")
    moves = math.ceil(requests[0].limit / settings.block_size) * settings.mcmc_steps * len(requests)
    texts: list[str] = []
    made = itertools.count(1)
    with progress_bar("Power sampling", moves, progress) as meter:

        def on_proposal(proposal: Proposal) -> None:
            meter.update(next(made))
            if log is not None:
                _append(log, proposal)

        yield from generate_samples(requests, Listener(texts.append, on_proposal))
    if on_text and texts:  # once the bar is gone
        on_text("".join(texts))


def _append(log: files.PathLike, proposal: Proposal) -> None:
    try:
        with Path(log).open("a", newline="", encoding="utf-8") as file:
            csv.writer(file).writerow(astuple(proposal))
    except OSError as error:
        raise Error(f"Cannot write {log}: {error.strerror}. Free some space or choose another path.") from None
