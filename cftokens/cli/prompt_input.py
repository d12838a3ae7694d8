"""Where a command's prompt comes from."""

import contextlib
import select
import sys
from typing import Any

from cftokens.base import files
from cftokens.base.errors import InputError
from cftokens.base.spelling import flag
from cftokens.cli.options import Given


def given_prompt(argument: str | None, source: Given, chat: Given) -> Any:
    """The prompt that the command line gives, if it gives one. Tools that come with it go into `chat`."""
    ways = ["PROMPT"] * (argument is not None) + [flag(name) for name in source]
    if len(ways) > 1:
        raise InputError(f"{ways[0]} and {ways[1]} both give the prompt. Use one of them.")
    if "prompt_file" in source:
        return files.read_text(source["prompt_file"]).removesuffix("\n")
    if "messages" in source:
        data = files.read_json(source["messages"])
        messages = data.get("messages") if isinstance(data, dict) else data
        if not isinstance(messages, list):
            raise InputError(f'{source["messages"]} must hold a list like [{{"role": "user", "content": "Hi"}}].')
        if isinstance(data, dict) and data.get("tools"):
            chat.setdefault("tools", data["tools"])
        return messages
    return ask() if argument == "-" else source.get("user", argument)


def piped(patience: float | None = None) -> str | None:
    """The text on standard input. With `patience`, a pipe that stays silent for that many seconds has none."""
    if sys.stdin is None or sys.stdin.isatty():
        return None
    with contextlib.suppress(OSError, ValueError):  # not every system can wait on a pipe
        if patience and not select.select([sys.stdin], [], [], patience)[0]:
            return None
    return files.decode(sys.stdin.buffer.read(), "Standard input").removesuffix("\n") or None


def ask() -> str:
    if sys.stdin is not None and sys.stdin.isatty():
        print("Prompt: ", end="", file=sys.stderr, flush=True)
        text = sys.stdin.readline().removesuffix("\n") or None
    else:
        text = piped()
    if text is None:
        raise InputError("There is no prompt. Give it as an argument, on standard input or with --prompt-file.")
    return text
