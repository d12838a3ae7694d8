"""Reading a run."""

from collections.abc import Iterator
from typing import cast

from cftokens.base.files import PathLike
from cftokens.records.stored import read_rows
from cftokens.records.trace import Trace


def read_run(path: PathLike) -> Iterator[Trace]:
    """The traces of a run, one at a time. A torn last line is passed over.

    A run that was made with a program gives an `Episode` for each row instead. Tell your type checker so with `cast`.
    """
    return cast(Iterator[Trace], read_rows(path))
