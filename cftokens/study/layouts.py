"""The shapes in which benchmarks are published. Each function adds what it inferred to `notes`."""

import ast
import re
import string
from dataclasses import dataclass, replace
from itertools import takewhile
from numbers import Integral
from typing import Any

from cftokens.study.records import Record, as_text, quoted

PROMPT_COLUMNS = ("prompt", "messages", "question", "text")
#: These count only where a record has none of the above, or no `answer` or `id`.
OTHER_PROMPTS = ("turns", "conversations", "conversation", "problem", "instruction", "input", "query")
OTHER_ANSWERS = ("answerkey", "target", "solution", "output")
OTHER_IDS = ("custom_id", "question_id")
LAYOUT_COLUMNS = {*OTHER_PROMPTS, *OTHER_ANSWERS}

_ROLES = {"human": "user", "gpt": "assistant", "chatgpt": "assistant", "bing": "assistant", "bard": "assistant"}
_INSTRUCTION = "Answer with the letter of the right option."

#: A set that keeps its order.
Notes = dict[str, None]


def is_conversation(value: Any, role: str = "role") -> bool:
    return isinstance(value, list | tuple) and bool(value) and all(isinstance(t, dict) and role in t for t in value)


def is_turns(value: Any) -> bool:
    return isinstance(value, list) and bool(value) and all(isinstance(turn, str) for turn in value)


def flattened(row: Record, notes: Notes) -> Record:
    """The record with what it nests brought up, and with a `prompt` and an `answer` where a conversation holds them."""
    cells = row.value
    if isinstance(body := cells.get("body"), dict) and not row.columns(*PROMPT_COLUMNS):  # a request of a batch
        notes["each prompt is a request's body, whose model and settings are not used"] = None
        parts = {"messages": body.get("messages"), "prompt": body.get("prompt") or body.get("input")}
        parts |= {"tools": body.get("tools"), "system": body.get("instructions")}
        cells = cells | {name: part for name, part in parts.items() if part}
    if isinstance(question := cells.get("question"), dict) and "stem" in question:
        cells = cells | {"question": question["stem"], "choices": question.get("choices")}
    for key in row.columns("conversations", "conversation", "messages"):
        if is_conversation(turns := row.cell(key), "from"):
            messages = [{"role": _ROLES.get(as_text(t["from"]), t["from"]), "content": t.get("value")} for t in turns]
            if messages[1:] and messages[-1]["role"] == "assistant":
                notes["a conversation's last reply is its answer"] = None
                cells = {"answer": messages.pop()["content"]} | cells
            cells = cells | {key: messages}
    return replace(row, value=cells)


def prompt_column(row: Record, notes: Notes | None) -> str:
    """Without `notes`, nothing is inferred."""
    present = row.columns(*PROMPT_COLUMNS)
    if not present and notes is not None:
        present = row.columns("instruction") or row.columns(*OTHER_PROMPTS)
        notes.update({f"the prompt is {key!r}": None for key in present if row.cell(key) is not None})
    if not present:
        raise row.error(f"no prompt column among {quoted(row.value)}. Name it with --prompt-column, or use --template.")
    filled = [key for key in present if row.cell(key) is not None]
    if len(filled) > 1:
        raise row.error(f"{quoted(filled)} could each be the prompt. Choose one with --prompt-column.")
    return (filled or present)[0]


@dataclass(frozen=True)
class Choices:
    column: str
    texts: list[str]
    #: The file's own names for them, if it has any.
    labels: list[str]

    @classmethod
    def of(cls, row: Record, column: str | None) -> "Choices | None":
        """From a list, a list of labelled texts, lists of labels and texts, or the columns A, B and so on."""
        name = column or row.first_filled("choices", "options")
        value: Any = _literal(row.cell(name, "--choices-column")) if name else None
        if not name:
            letters = list(takewhile(row.first_filled, string.ascii_lowercase))
            # Columns so named are options only if the answer is one of them. They may be the terms of a sum.
            letters *= as_text(row.cell("answer")).strip().lower() in letters
            name, value = ", ".join(letters).upper(), [row.cell(letter) for letter in letters]
        labels: Any = []
        if isinstance(value, dict):
            labels, value = (value.get("label", []), value["text"]) if "text" in value else (value, [*value.values()])
        elif isinstance(value, list) and all(isinstance(one, dict) and "text" in one for one in value):
            labels, value = [one.get("label") for one in value], [one["text"] for one in value]
        is_list = isinstance(value, list | tuple) and not any(isinstance(one, dict | list) for one in value)
        if is_list and 2 <= len(value) <= 26:
            return cls(name, list(map(as_text, value)), list(map(as_text, labels)))
        if column:
            raise row.error(f"{column!r} holds no list of 2 to 26 options. Check --choices-column.")
        return None

    @property
    def lettered(self) -> str:
        return "\n".join(f"{letter}. {text}" for letter, text in zip(string.ascii_uppercase, self.texts, strict=False))

    def are_in(self, prompt: str) -> bool:
        """Whether the prompt lists them itself, each after a label or on a line of its own."""
        befores = (prompt.rpartition(text.strip() or " ")[0][-8:] for text in self.texts)
        listed = sum(bool(re.search(r"(?:\b[A-Za-z\d][.):\]]|\n[-*]?)\s*$", before)) for before in befores)
        return all(text.strip() in prompt for text in self.texts) and 2 * listed >= len(self.texts)

    def added_to(self, prompt: str) -> str:
        return f"{prompt}\n{self.lettered}\n{_INSTRUCTION}"

    def letter(self, answer: Any, notes: Notes) -> str | None:
        """The option that an answer means: by its label, its text or its index."""
        text, letters = as_text(answer).strip(), string.ascii_uppercase[: len(self.texts)]
        if text in self.labels[: len(letters)]:
            return letters[self.labels.index(text)]
        if len(text) == 1 and text.upper() in letters:
            return text.upper()
        by_text = letters[self.texts.index(text)] if text in self.texts else None
        if not (text.isdecimal() and len(text) < 3 and int(text) < len(letters)):
            return None if isinstance(answer, Integral) and int(answer) == len(letters) else by_text
        if isinstance(answer, str) and by_text not in (None, letters[int(text)]):
            return None  # it could be either
        notes["an answer that is an index counts from 0, so 2 is C"] = None
        return letters[int(text)]


def _literal(value: Any) -> Any:
    """A table holds a list as text."""
    if isinstance(value, str) and len(value) < 100_000 and value.lstrip().startswith(("[", "{")):
        try:
            return ast.literal_eval(value.strip())
        except (ValueError, SyntaxError, TypeError, MemoryError, RecursionError):
            return value
    return value
