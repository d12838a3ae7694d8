"""Scores that another program has made: lm-eval's sample files, Inspect's logs, and tables."""

import json
import math
import re
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from cftokens.base import files
from cftokens.base.errors import InputError, brief
from cftokens.datasets.prompt_files import PromptFile
from cftokens.datasets.records import Record, as_text, column_key, quoted
from cftokens.datasets.tables import NoHeader
from cftokens.options.prompt_file import FileOptions

LM_EVAL, INSPECT, TABLE = "an lm-eval sample file", "an Inspect log", "a table of scores"

#: Inspect's grades, and the words for a truth value.
_WORDS = {"c": 1, "i": 0, "p": 0.5, "n": 0, "true": 1, "false": 0, "yes": 1, "no": 0}
_NO_SCORE = ("", "nan", "na", "n/a", "#n/a", "none", "null")
_DECIMAL_COMMA = re.compile(r"-?(?:0,\d+|\d+,(?:\d{1,2}|\d{4,}))")
_LM_EVAL_OPENING = re.compile(rb'\W*"doc_id"')
_LM_EVAL_OWN = ("doc_id", "doc", "target", "arguments", "resps", "filtered_resps", "filter", "metrics")


class ScoredRow(NamedTuple):
    id: str
    sample: int
    #: By the name of each score. It is empty if the row ended in an error.
    scores: Mapping[str, Any]
    #: For people to read, and then all that the model was asked, if the log says.
    prompt: str = ""
    asked: Any = None
    text: str | None = None
    fields: Mapping[str, Any] = {}
    #: What else must be the same in both logs, such as the right answer.
    checked: Any = None


@dataclass
class ScoreLog:
    name: str
    kind: str
    rows: list[ScoredRow]
    #: The ids and samples that the log was to have, if it says.
    planned: list[tuple[str, int]] = field(default_factory=list)
    is_greedy: bool = False

    def scores(self, column: str) -> list[float | None]:
        """One for each row."""
        return [_number(row.scores.get(column), self.name, row.id) for row in self.rows]

    @property
    def columns(self) -> list[str]:
        return list(dict.fromkeys(name for row in self.rows for name in row.scores))


def read_log(path: files.PathLike, column: str | None, options: FileOptions) -> ScoreLog:
    name = str(path)
    with files.opened(path) as file:
        opening = file.read(2**16)
    if Path(path).suffix.lower() == ".eval":
        return _inspect_log(name, _read_with_inspect(path))
    if _LM_EVAL_OPENING.match(opening):
        return _lm_eval_log(name)
    if re.match(rb'\W*"version"', opening) and b'"eval"' in opening:
        return _inspect_log(name, _json_of(files.read_text(path), name))
    if re.match(rb'\W*"results"', opening):
        raise InputError(f"{name} holds only lm-eval's totals. Run it with log_samples, and give its samples_ file.")
    return _table(name, column, options)


def score_column(logs: Iterable[ScoreLog], wanted: str | None) -> str:
    """A name of lm-eval's is METRIC,FILTER, and either part will do where it leaves no doubt."""
    first, second = logs
    columns = first.columns or second.columns
    if wanted is None:
        fitting = columns
    else:
        fitting = [name for name in columns if name == wanted]
        fitting = fitting or [name for name in columns if column_key(wanted) in column_key(name).split(",")]
    if not columns:
        raise InputError(f"{first.name} has no {wanted or 'score'!r}. Name the score to use with --score-column.")
    if len(fitting) != 1:
        cause = f"has no score {wanted!r}" if not fitting else "has several scores"
        raise InputError(f"{first.name} {cause}. Choose one of {quoted(fitting or columns)} with --score-column.")
    if second.columns and fitting[0] not in second.columns:
        raise InputError(f"{second.name} lacks the score {fitting[0]!r} of {first.name}. Compare logs of one task.")
    return fitting[0]


def _lm_eval_log(name: str) -> ScoreLog:
    """It has a line for each document and filter."""
    rows: dict[str, ScoredRow] = {}
    with files.opened(name) as file:
        for number, line in enumerate(file, 1):
            if not line.strip():
                continue
            sample = _json_of(line, f"{name}, line {number}")
            try:
                new = _lm_eval_row(sample)
            except (KeyError, TypeError, AttributeError, IndexError) as error:
                raise InputError(
                    f"{name}, line {number} is no sample of lm-eval ({brief(error)}). Remove it."
                ) from None
            known = rows.setdefault(new.id, new)
            if known is not new and (known.scores.keys() & new.scores.keys() or known.asked != new.asked):
                raise InputError(f"{name}, line {number}: the doc_id {new.id} comes twice. Give the log of one task.")
            rows[new.id] = known if known is new else known._replace(scores={**known.scores, **new.scores})
    return ScoreLog(name, LM_EVAL, list(rows.values()))


def _lm_eval_row(sample: dict[str, Any]) -> ScoredRow:
    metrics = sample.get("metrics") or [key for key in sample if key not in _LM_EVAL_OWN and not key.endswith("_hash")]
    ending = "" if sample.get("filter", "none") == "none" else f",{sample['filter']}"
    arguments = sample["arguments"]
    requests = [one.values() for one in arguments.values()] if isinstance(arguments, dict) else arguments
    # A request is a prompt, and then an option to score or else the settings of sampling.
    asked = [part for request in requests for part in request if isinstance(part, str)]
    replies = sample["resps"][0]
    text = replies[0] if isinstance(replies[0], str) else None
    doc = sample["doc"] if isinstance(sample["doc"], dict) else {}
    scores = {metric + ending: sample.get(metric) for metric in metrics}
    return ScoredRow(str(sample["doc_id"]), 0, scores, asked[0], asked, text, doc, (sample["target"], doc))


def _read_with_inspect(path: files.PathLike) -> dict[str, Any]:
    try:
        from inspect_ai.log import read_eval_log
    except ImportError:
        raise InputError(
            f'{path} needs the reader of Inspect. In the folder of cftokens, run: pip install ".[inspect]"'
        ) from None
    try:
        log = read_eval_log(str(Path(path).resolve()), exclude_fields={"messages", "events", "store"})
    except Exception as error:  # it raises anything at all
        raise InputError(f"Inspect cannot read {path} ({brief(error)}). Give a log that it wrote.") from None
    return log.model_dump(mode="json", exclude_none=True)


def _inspect_log(name: str, log: Any) -> ScoreLog:
    try:
        rows = list(map(_inspect_row, log.get("samples") or ()))
        about = log["eval"]
        epochs = range(about["config"].get("epochs") or 1)
        planned = [(str(id), epoch) for id in about["dataset"].get("sample_ids") or () for epoch in epochs]
        is_greedy = log.get("plan", {}).get("config", {}).get("temperature") == 0
    except (KeyError, TypeError, AttributeError) as error:
        raise InputError(f"{name} is no whole log of Inspect ({brief(error)}). Give one that it wrote.") from None
    if not rows:
        raise InputError(f"{name} holds no samples. Let Inspect finish, and keep its logging of samples on.")
    return ScoreLog(name, INSPECT, rows, planned, is_greedy)


def _inspect_row(sample: dict[str, Any]) -> ScoredRow:
    scores: dict[str, Any] = {}
    if not (sample.get("error") or sample.get("invalidation")):
        for scorer, score in (sample.get("scores") or {}).items():
            value = score.get("value")
            scores |= (
                {f"{scorer},{key}": part for key, part in value.items()} if isinstance(value, dict) else {scorer: value}
            )
    given = sample["input"]
    messages = [("user", given)] if isinstance(given, str) else [(one["role"], one["content"]) for one in given]
    prompt = given if isinstance(given, str) else "\n".join(f"{role}: {content}" for role, content in messages)
    asked = messages, sample.get("choices")
    text = (sample.get("output") or {}).get("completion") or ""
    return ScoredRow(
        str(sample["id"]),
        sample["epoch"] - 1,
        scores,
        prompt,
        asked,
        text,
        sample.get("metadata") or {},
        sample.get("target"),
    )


def _table(name: str, column: str | None, options: FileOptions) -> ScoreLog:
    id_column, score = options.id_column or "id", column or "score"
    records = PromptFile.read(name).records({column_key(id_column), column_key(score)}, options.header)
    try:
        rows = list(_table_rows(records, id_column, score, options))
    except NoHeader:
        raise InputError(
            f"{name} has no column {id_column!r} or {score!r}. Name them with --id-column and --score-column, or for a"
            " table without a header, as in --columns id,score."
        ) from None
    if not rows:
        raise InputError(f"{name} has no rows. Give a table with the columns id and score.")
    return ScoreLog(name, TABLE, rows)


def _table_rows(records: Iterable[Record], id_column: str, score: str, options: FileOptions) -> Iterator[ScoredRow]:
    places: dict[tuple[str, int], str] = {}
    for record in records:
        if not (isinstance(record.value, dict) and record.columns(column_key(id_column))):
            raise record.error(
                f"this is not a trace, a run or a harness's log, and has no column {id_column!r}. Give one of those, or"
                " a table with the columns id and score."
            )
        id = re.sub(r"^(-?\d+)\.0$", r"\1", as_text(record.cell(id_column)).strip())
        sample = as_text(record.cell("sample") or record.cell("epoch") or 0).strip().removesuffix(".0")
        if not (id and sample.isdecimal() and len(sample) < 10):
            raise record.error(
                "a row needs an id, and any `sample` must be a whole number. Mend the row, or remove it."
            )
        first = places.setdefault((id, int(sample)), record.position)
        if first is not record.position:
            raise record.error(f"the id {id!r} is already used at {first}. Tell repeats apart in a column `sample`.")
        has_failed = column_key(as_text(record.cell("error"))) not in ("0", "false", "no", *_NO_SCORE)
        scores = {} if has_failed or not record.columns(column_key(score)) else {score: record.cell(score)}
        prompt = _first_cell(record, options.prompt_column or "prompt", "question")
        text = _first_cell(record, "response", "text", "reply")
        yield ScoredRow(id, int(sample), scores, prompt or "", prompt and prompt.split(), text, record.value)


def _first_cell(record: Record, *names: str) -> str | None:
    name = next((name for name in names if record.columns(column_key(name))), None)
    return None if name is None else as_text(record.cell(name))


def _json_of(text: str | bytes, where: str) -> Any:
    """The harnesses write NaN, which only this parser reads."""
    try:
        return json.loads(text)
    except (ValueError, RecursionError) as error:
        raise InputError(f"{where} is not valid JSON ({brief(error)}). Let the harness write it again.") from None


def _number(value: Any, name: str, id: str) -> float | None:
    """None for a row that has no score."""
    if isinstance(value, str):
        text = value.strip().casefold()
        if text in _NO_SCORE:
            return None
        value = _WORDS.get(text, text.replace(",", ".") if _DECIMAL_COMMA.fullmatch(text) else text)
    try:
        number = math.nan if value is None else float(value)
    except (ValueError, TypeError, OverflowError):
        number = math.inf
    if math.isinf(number):
        raise InputError(
            f"{name}: the score of the id {id!r} is {str(value)[:60]!r}, which is no number. Mend it, or choose another"
            " --score-column."
        )
    return None if math.isnan(number) else number
