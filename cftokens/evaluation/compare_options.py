"""The options of `compare` that are about scores."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from cftokens.base.files import PathLike
from cftokens.base.option import Options, check_path, check_text, option
from cftokens.base.spelling import flag
from cftokens.evaluation.gates import GateOptions
from cftokens.evaluation.intervals import Interval


def _as_in_eval(name: str) -> Any:
    return field(default=getattr(GateOptions, name), metadata={"option": GateOptions.declared()[name]})


@dataclass(frozen=True)
class CompareOptions(Options):
    max_drop: float | None = _as_in_eval("max_drop")
    fixed_prompts: bool = _as_in_eval("fixed_prompts")
    score_range: Interval | None = _as_in_eval("score_range")  # noqa: RUF009
    cluster: str | None = _as_in_eval("cluster")
    score_column: str | None = option(None, str, "Which of a log's or a table's scores to use.")
    by: str | None = option(None, str, "Repeat the figures for each value of this column.")
    markdown: PathLike | None = option(None, Path, "Also write a summary for a pull request.")

    def __post_init__(self) -> None:
        super().__post_init__()
        for name in ("score_column", "by"):
            if getattr(self, name) is not None:
                check_text(getattr(self, name), flag(name))
        if self.markdown is not None:
            check_path(self.markdown, "markdown")

    @property
    def gates(self) -> GateOptions:
        return GateOptions(**GateOptions.among(vars(self)))
