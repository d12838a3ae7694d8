"""The shapes in which benchmarks are published. Each function adds what it inferred to `notes`."""

import ast
import re
import string
from dataclasses import dataclass, replace
from itertools import takewhile
from numbers import Integral
from typing import Any

from cftokens.datasets.records import Record, as_text, quoted

PROMPT_COLUMNS = ("prompt", "messages", "question", "text")
#: These count only where a record has none of the above, or no `answer` or `id`.
OTHER_PROMPTS = ("turns", "conversations", "conversation", "problem", "instruction", "input", "query")
OTHER_ANSWERS = ("answerkey", "target", "solution", "output")
OTHER_IDS = ("custom_id", "question_id")
LAYOUT_COLUMNS = {*OTHER_PROMPTS, *OTHER_ANSWERS}

_ROLES = {"human": "user", "gpt": "assistant", "chatgpt": "assistant", "bing": "assistant", "bard": "assistant"}
_INSTRUCTION = "Answer with the letter of the right option."
_BY_INDEX, _BY_TEXT = "an answer that is an index counts from 0, so 2 is C", "an answer is an option's text"
_STRING = r"""'(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*\""""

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
            letters = list(takewhile(row.columns, string.ascii_lowercase))
            while letters and not row.first_filled(letters[-1]):
                letters.pop()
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
        texts = [text.strip() for text in self.texts]
        if not all(text in prompt for text in texts):
            return False
        patterns = (
            rf"(?<![\w.])(?:{chr(ord('A') + at)}[.):\]]\s*|(?:{at}|{at + 1}|[IVX]+)(?:[):\]]\s*|\.\s+)){text}(?!\w)"
            rf"|^[-*]?\s*{text}\s*$"
            for at, text in enumerate(map(re.escape, texts))
        )
        return 2 * sum(bool(re.search(one, prompt, re.IGNORECASE | re.MULTILINE)) for one in patterns) >= len(texts)

    def added_to(self, prompt: str) -> str:
        return f"{prompt}\n{self.lettered}\n{_INSTRUCTION}"

    def letter(self, answer: Any, notes: Notes) -> str | None:
        """The option that an answer means: by its label, its text or its index. `notes` may settle which."""
        text, letters = as_text(answer).strip(), string.ascii_uppercase[: len(self.texts)]
        if text in self.labels[: len(letters)]:
            return letters[self.labels.index(text)]
        if len(text) == 1 and text.upper() in letters:
            return text.upper()
        by_text = letters[self.texts.index(text)] if text in self.texts else None
        by_index = letters[int(text)] if text.isdecimal() and len(text) < 3 and int(text) < len(letters) else None
        if isinstance(answer, Integral) and (by_index or int(answer) == len(letters)):
            by_text = None
        if by_index and by_text:  # a table's cells have no types
            is_settled = by_index == by_text or knows_kind_of_answer(notes)
            return (by_index if _BY_INDEX in notes else by_text) if is_settled else None
        if by_index or by_text:
            notes[_BY_INDEX if by_index else _BY_TEXT] = None
        return by_index or by_text


def knows_kind_of_answer(notes: Notes) -> bool:
    """Whether the records so far show answers to be indices, or to be texts. A number can be either."""
    return (_BY_INDEX in notes) != (_BY_TEXT in notes)


def _literal(value: Any) -> Any:
    """A table holds a list as text. NumPy writes one without commas."""
    if isinstance(value, str) and len(value) < 100_000 and value.lstrip().startswith(("[", "{")):
        if re.fullmatch(r"\s*\[\s*\]\s*", re.sub(_STRING, "", value)):
            value = re.sub(_STRING, r"\g<0>,", value)
        try:
            return ast.literal_eval(value.strip())
        except (ValueError, SyntaxError, TypeError, MemoryError, RecursionError):
            return value
    return value
