"""A run as a table with a row for each text."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from cftokens.base import files
from cftokens.datasets.items import Item
from cftokens.datasets.text_table import TextTable
from cftokens.records.record import Record, read_record
from cftokens.records.stored import is_torn
from cftokens.scoring.scorers import answer_extractor, make_scorer


@dataclass(frozen=True)
class RunTable:
    """It reads the file only when it is asked for the table."""

    path: Path
    #: The prompts, and how many samples of each belong to the run. None takes every row, and knows no file of prompts.
    items: Sequence[Item] | None = None
    samples: int | None = None

    def __call__(self, scorer: str | Callable[..., Any] | None) -> Any:
        known = {str(item.id): item for item in self.items or ()}
        score = None if scorer is None else make_scorer(scorer, list(known.values()))
        extract = answer_extractor(scorer)
        names = ("model", "id", "sample", "score", "text", "extracted_answer", "cut_off")
        columns: dict[str, list[Any]] = {name: [] for name in names}
        items = []
        for row in self._rows():
            if self.items is None:
                item = Item(row.id or 0, row.question, fields={"prompt": row.question})
            elif str(row.id) in known and row.sample < (self.samples or 0):
                item = known[str(row.id)]
            else:
                continue
            items.append(item)
            item = replace(item, reply=row.reply)
            if row.failure:  # its output is not read
                scored, answer = None, None
            else:
                scored = score(row.text, item) if score else None
                answer = extract(row.text, item) if extract else None
            cells = (
                row.model.label,
                row.id,
                row.sample,
                scored,
                row.text,
                answer,
                row.is_cut_off,
            )
            for name, cell in zip(names, cells, strict=True):
                columns[name].append(cell)
        if score:  # a program that failed gets the lowest score
            lowest = min([0.0, *filter(None, columns["score"])])
            columns["score"] = [lowest if scored is None else scored for scored in columns["score"]]
        return TextTable(columns, items).to_pandas()

    def _rows(self) -> Iterator[Record]:
        with files.opened(self.path) as file:
            for number, line in enumerate(file, 1):
                if line.strip() and not is_torn(line):
                    yield read_record(line, f"{self.path}, line {number}")
