"""The built-in scorers, for use in one's own."""

from collections.abc import Callable, Mapping
from typing import Any

from cftokens.base.errors import InputError
from cftokens.datasets.items import item_of_record
from cftokens.scoring.scorers import BUILT_IN, is_built_in, make_scorer


def scorer(name: str) -> Callable[[str, Mapping[str, Any]], float]:
    """A built-in scorer as f(text, record), where the record holds the `answer`. It gives 0 if the text holds none."""
    if not is_built_in(name):
        raise InputError(f"There is no built-in scorer called {name!r}. Use {BUILT_IN}a function of your own.")

    def scored(text: str, record: Mapping[str, Any]) -> float:
        return make_scorer(name, [])(text, item_of_record(record, text))

    scored.__name__ = scored.__qualname__ = name
    return scored
