"""What every result can do."""

from collections.abc import Callable
from typing import Any, ClassVar

from cftokens.base.serialization import to_data


class Result:
    def to_dict(self) -> dict[str, Any]:
        """What --json prints."""
        return to_data(self)

    def to_stored(self) -> dict[str, Any]:
        """What its file holds."""
        return self.to_dict()


class Viewable(Result):
    """A result that a notebook can show. Views lie above results, so the package hands this class its own."""

    view: ClassVar[Callable[[Any], str]]

    def _repr_html_(self) -> str:
        return Viewable.view(self)
