"""A table with a row for each text, beside the columns of the file that its prompt came from."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from cftokens.base.errors import InputError
from cftokens.datasets.items import Item
from cftokens.datasets.records import as_text


@dataclass(frozen=True)
class TextTable:
    #: Our own columns, each with a cell for each text.
    columns: dict[str, list[Any]]
    #: Each text's prompt.
    items: list[Item]

    def header(self) -> list[str]:
        return [*self.columns, *self._file_columns().values()]

    def rows(self) -> Iterator[list[Any]]:
        keys = self._file_columns()
        for item, *own in zip(self.items, *self.columns.values(), strict=True):
            yield [*own, *(item.fields.get(key) for key in keys)]

    def to_pandas(self) -> Any:
        try:
            import pandas as pd
        except ImportError:
            raise InputError("to_pandas() needs pandas. Run: pip install pandas") from None
        return pd.DataFrame(self.rows(), columns=self.header())

    def _file_columns(self) -> dict[Any, str]:
        """Each with its name in the table. One whose name is taken, such as `score`, becomes `file_score`."""
        keys = dict.fromkeys(key for item in self.items for key in item.fields)
        if all(as_text(item.fields.get("id")) == str(item.id) for item in self.items):
            keys.pop("id", None)
        taken = set(self.columns)
        names = {}
        for key in keys:
            name = str(key)
            while name in taken or (name != str(key) and name in keys):
                name = f"file_{name}"
            taken.add(name)
            names[key] = name
        return names
