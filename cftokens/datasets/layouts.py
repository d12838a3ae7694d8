"""The shapes in which benchmarks are published: which column holds the prompt, and which the answer."""

import re
from dataclasses import replace

from cftokens.datasets import conversations
from cftokens.datasets.reading import Reading
from cftokens.datasets.records import Record, as_text, column_key, quoted

PROMPT_COLUMNS = ("prompt", "messages", "question", "text")
#: These count only where a record has none of the above, or no `answer` or `id`.
OTHER_PROMPTS = ("turns", "conversations", "conversation", "problem", "instruction", "input", "query")
OTHER_ANSWERS = ("answerkey", "target", "ideal", "solution", "output")
OTHER_IDS = ("custom_id", "question_id")
LAYOUT_COLUMNS = {*OTHER_PROMPTS, *OTHER_ANSWERS}

#: The usual names of a column that holds what the question is about.
PASSAGE_COLUMN = re.compile(r"(?:.*[ _-])?(?:context|ctx|passage|article|paragraph|story|document|premise|dialogue)s?")
_NO_PASSAGE = re.compile(r"(?:^|[ _-])(?:answer|solution|explanation|target|output|reference|source|num|n|has|is)[ _-]")
# A table holds these as text, as in a column false_premise. They say something of a record, and are no passage.
_FLAG_OR_NUMBER = re.compile(r"true|false|yes|no|\d+", re.IGNORECASE)
_SHORT_ANSWER = re.compile(r"(?:final|short|expected|correct|gold|gt|numeric)[ _-]?(?:answers?|ans)|ground[ _-]?truth")
# In a record with options, these say which one is right.
_RIGHT_OPTION = re.compile(
    r"label|gold|cop|correct|answer[ _-]key"
    r"|(?:answer|correct|correct[ _-]?answer|right)[ _-]?(?:index|idx|num|number|(?:option|choice|letter)s?)"
)


def flattened(row: Record, reading: Reading) -> Record:
    """The record with what it nests brought up, and with a `prompt` and an `answer` where a conversation holds them."""
    cells = dict(row.value)
    if is_request(row):
        reading.note("each prompt is a request's body, whose model and settings are not used")
        body = cells.pop("body")
        parts = {
            "messages": body.get("messages"),
            "prompt": body.get("prompt") or body.get("input"),
            "tools": body.get("tools"),
            "system": body.get("instructions"),
        }
        cells |= {name: part for name, part in parts.items() if part}
    question = cells.get("question")
    if isinstance(question, dict) and "stem" in question:
        cells |= {"question": question["stem"], "choices": question.get("choices")}
    reward = cells.get("reward_model")  # as the files of verl, a library for RL, have it
    if isinstance(reward, dict) and "ground_truth" in reward:
        cells.setdefault("ground_truth", cells.pop("reward_model")["ground_truth"])
    scores = cells.get("target_scores")
    if isinstance(scores, dict) and len(scores) > 1 and all(isinstance(one, int | float) for one in scores.values()):
        reading.note("'target_scores' gives the options, and which are right")
        best = [option for option, score in scores.items() if score == max(scores.values())]
        cells |= {"choices": list(scores), "answer": best if best[1:] else best[0]}
        del cells["target_scores"]
    for key in row.columns("conversations", "conversation", "messages"):
        if conversations.is_conversation(row.cell(key), role="from"):
            messages = conversations.from_sharegpt(row.cell(key))
            if conversations.ends_in_reply(messages):
                reading.note(conversations.LAST_REPLY_NOTE)
                cells.setdefault("answer", messages.pop()["content"])
            cells[key] = messages
    return replace(row, value=cells)


def is_request(row: Record) -> bool:
    """Whether it is a line of an OpenAI batch file."""
    return isinstance(row.value.get("body"), dict) and not row.columns(*PROMPT_COLUMNS)


def prompt_column(row: Record, reading: Reading) -> str:
    present = row.columns(*PROMPT_COLUMNS)
    is_inferred = not present
    if is_inferred:
        present = row.columns("instruction") or row.columns(*OTHER_PROMPTS)
    if not present:
        raise row.error(f"no prompt column among {quoted(row.value)}. Name it with --prompt-column, or use --template.")
    filled = [key for key in present if row.cell(key) is not None]
    if len(filled) > 1:
        raise row.error(f"{quoted(filled)} could each be the prompt. Choose one with --prompt-column.")
    if is_inferred and filled:
        reading.note(f"the prompt is {filled[0]!r}")
    return (filled or present)[0]


def passage_columns(row: Record) -> list[str]:
    names = {key: column_key(key) for key in row.value}
    named = [key for key, name in names.items() if PASSAGE_COLUMN.fullmatch(name) and not _NO_PASSAGE.search(name)]
    return [key for key in named if not _FLAG_OR_NUMBER.fullmatch(as_text(row.cell(key)).strip())]


def answer_column(row: Record, reading: Reading, has_options: bool) -> str | None:
    """A short answer is preferred to a worked solution, in which a scorer might find the wrong number."""
    short = _filled(row, _SHORT_ANSWER)
    is_elsewhere = has_options and row.cell("answer") is None and _filled(row, _RIGHT_OPTION)
    if row.columns("answer") and not is_elsewhere:
        column = "answer"
    else:
        candidates = [row.first_filled("answerkey", "target", "ideal"), *short]
        if has_options:
            candidates += _filled(row, _RIGHT_OPTION)
        candidates.append(row.first_filled("solution", "output"))
        found = next(filter(None, candidates), None)
        if found is None:
            return None
        column = str(row.columns(column_key(found))[0])
        reading.note(f"the answer is {column!r}")
    for other in short:
        if row.cell(other) != row.cell(column):
            reading.doubt(f"{column!r} and {other!r} could each be the answer. Choose one with --answer-column.")
    return column


def _filled(row: Record, name: re.Pattern[str]) -> list[str]:
    return [key for key in row.value if name.fullmatch(column_key(key)) and row.cell(key) is not None]
