"""What a program knows that the model and the episode's file must not: secrets, and the path of its own copy."""

import contextlib
import json
import os
import re
import urllib.parse
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from itertools import pairwise
from pathlib import Path
from typing import Any

from cftokens.records.question import Question
from cftokens.records.trace import Trace
from cftokens.text.prompt import Message

_SECRET_NAME = re.compile(
    r"(?i)(?:KEY|TOKEN|SECRET|PASSWORD|PASSWD|WEBHOOK|(?:^|_)(?:PASS|PAT|AUTH|CREDENTIALS?))(?:_|$)"
)
_PASSWORD_IN_URL = re.compile(r"://[^/:@\s]*:([^/@\s]+)@")
#: In a connection string, a URL's query, or a word of the command.
_NAMED_SECRET = re.compile(r"(?i)(?:(?:api|account|access)[-_]?key|secret|password|pwd|token)=([^;&\s<]+)")
_ASSIGNMENT = re.compile(r"""^(?:export +)?(\w+) *= *["']?([^"'\s]+)""", re.MULTILINE)


def secrets(command: Sequence[str] = ()) -> dict[str, str]:
    """Each spelling of each secret of the environment, `.env` files and the command, and what stands in its place."""
    found = {}
    options = [f"{flag}={value}" for flag, value in pairwise(command) if flag.startswith("--")]
    for name, value in [*_variables(), *(("argument", word) for word in (*command, *options))]:
        values = [value] if _SECRET_NAME.search(name) else []
        for secret in filter(_could_be_a_key, values + _PASSWORD_IN_URL.findall(value) + _NAMED_SECRET.findall(value)):
            in_json = (json.dumps(secret, ensure_ascii=is_ascii)[1:-1] for is_ascii in (True, False))
            for spelling in (urllib.parse.quote(secret, safe="", errors="replace"), *in_json, secret):
                found[spelling] = f"[masked {name}]"
    return found


class Masks:
    """Those of one execution. What is masked in a request is put back where a reply quotes it."""

    def __init__(self, copy: Path | None = None, folder: Path | None = None, command: Sequence[str] = ()) -> None:
        """The model is shown the real `folder` in place of the `copy`, whose path differs each time."""
        self._masks = secrets(command)
        self._in_replies: dict[str, str] = {}
        self._paths = (str(copy), str(folder)) if copy and folder else None

    def masked(self, text: str) -> str:
        if self._paths:
            text = text.replace(*self._paths)
        for secret in sorted(self._masks, key=len, reverse=True):
            if secret in text:
                text = text.replace(secret, self._masks[secret])
                self._in_replies[self._masks[secret]] = secret
        return text

    def question(self, question: Question) -> Question:
        prompt = question.prompt
        messages = (Message(one.role, *each_text([one.content, one.extra], self.masked)) for one in prompt.messages)
        tools, prefill = each_text([prompt.tools, prompt.prefill], self.masked)
        return replace(question, prompt=replace(prompt, messages=tuple(messages), tools=tools, prefill=prefill))

    def reply(self, trace: Trace) -> Trace:
        """The trace as the program is to get it."""
        return with_texts_changed(trace, self._unmasked)

    def _unmasked(self, text: str) -> str:
        if self._paths:
            copy, folder = self._paths
            text = re.sub(rf"(?<![\w./-]){re.escape(folder)}(?![\w-]|\.\w)", lambda _: copy, text)
        for mask, secret in self._in_replies.items():
            text = text.replace(mask, secret)
        return text


def _variables() -> Iterator[tuple[str, str]]:
    yield from os.environ.items()
    for path in sorted(Path().glob(".env*")):
        if path.suffix not in (".example", ".sample", ".template"):
            with contextlib.suppress(OSError):
                yield from _ASSIGNMENT.findall(path.read_text("utf-8", errors="replace"))


def _could_be_a_key(value: str) -> bool:
    """Masking a common word, a number or a file's path would change texts that hold no secret."""
    is_plain = value.isalpha() or value.isdecimal()
    return len(value) >= (16 if is_plain else 8) and not os.path.exists(value)  # noqa: PTH110


def with_texts_changed(trace: Trace, change: Callable[[str], str]) -> Trace:
    """Those that a program gets."""
    parts = {name: getattr(trace, name) for name in ("text", "reply", "reasoning", "tool_calls")}
    return replace(trace, **each_text(parts, change))


def each_text(value: Any, change: Callable[[str], str]) -> Any:
    if isinstance(value, dict):
        return {key: each_text(part, change) for key, part in value.items()}
    if isinstance(value, list):
        return [each_text(part, change) for part in value]
    return change(value) if isinstance(value, str) else value
