"""Finding stored traces."""

from itertools import islice

from cftokens.base import home
from cftokens.base.errors import InputError
from cftokens.records.listing import Listed


def traces(search: str = "", limit: int | None = None) -> list[Listed]:
    """Those of the runs folder, newest first, that hold every word of `search`. `Trace.load` takes the `id` of one."""
    if limit is not None and not (isinstance(limit, int) and limit > 0):
        raise InputError(f"--limit must be a whole number, 1 or more, not {limit!r}.")
    readable = filter(None, map(Listed.of, home.stored()))
    return list(islice((one for one in readable if one.matches(search)), limit))
