"""The options that say how a file of prompts is to be read."""

import re
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from cftokens.base.errors import InputError
from cftokens.base.option import Options, check_text, option

PLACEHOLDER = re.compile(r"\{\{|\}\}|\{([^{}]+)\}")
_COUNT = (lambda x: x >= 1, "a whole number, 1 or more")
_SHOTS = (lambda x: 0 <= x <= 1000, "from 0 to 1000")


@dataclass(frozen=True)
class FileOptions(Options):
    limit: int | None = option(None, int, "Take only the first N prompts.", range=_COUNT)
    prompt_column: str | None = option(None, str, "The column that holds the prompt.")
    template: str | None = option(None, str, 'Build the prompt from columns, as in "Q: {question}".', varies=True)
    id_column: str | None = option(None, str, "The column that holds the id.")
    answer_column: str | None = option(None, str, "The column that holds the answer.")
    choices_column: str | None = option(None, str, "The column that lists the options, or A,B,C: one for each.")
    columns: str | list[str] | None = option(None, str, "A,B,C: the columns of a table that has no header.")
    shots: int | None = option(None, int, "Put N worked examples before each prompt.", range=_SHOTS, varies=True)
    shots_from: Any = option(None, Path, "Take the worked examples from this file.")

    def __post_init__(self) -> None:
        super().__post_init__()
        if not isinstance(self.columns, Iterable | None):
            raise InputError(f"--columns takes names, such as question,answer, and not {self.columns!r}.")
        if self.template is not None:
            check_text(self.template, "--template")
        if self.template is not None and self.prompt_column is not None:
            raise InputError("--prompt-column and --template both say what the prompt is. Give one of them.")
        if self.template is not None and not self.placeholders:
            raise InputError('--template names no column. Put one in braces, as in "Q: {question}".')

    @property
    def placeholders(self) -> list[str]:
        return [name for name in PLACEHOLDER.findall(self.template or "") if name]

    @property
    def header(self) -> list[str] | None:
        names = self.columns.split(",") if isinstance(self.columns, str) else self.columns
        return names and [str(name).strip() for name in names]
