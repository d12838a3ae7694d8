"""All that cftokens knows of what earlier releases stored."""

from pathlib import Path
from typing import Any

import msgspec

from cftokens.text import replies
from cftokens.text.prompt import Prompt

_MARKERS_OF_RELEASE_2 = ("<think>", "[THINK]")


class _OldTrace(msgspec.Struct):
    text: str
    seed: int
    prompt: Prompt
    reasoning: str | None = None
    reply: str | None = None
    origin: Any = None
    earlier: list[Any] = []


def upgrade(data: Any) -> Any:
    """A stored trace or episode of any release, as JSON, in today's layout. Damage raises a `ValidationError`."""
    if not isinstance(data, dict) or "steps" not in data or "tool_calls" in data:
        return data
    old = msgspec.convert(data, _OldTrace)
    parts = _parts(old)
    return data | {
        "reasoning": parts.reasoning,
        "reply": parts.reply,
        "tool_calls": old.prompt.tool_calls_in(parts, old.seed),
        "origin": upgrade(old.origin),
        "earlier": [upgrade(turn) for turn in old.earlier],
    }


def _parts(old: _OldTrace) -> replies.Parsed:
    """Release 1 stored the text alone, and release 2 knew fewer markers of a thought."""
    if old.reply is None:
        return replies.parse(old.text)
    start = old.reply.lstrip()
    if old.reasoning is None and start.startswith(replies.OPENERS) and not start.startswith(_MARKERS_OF_RELEASE_2):
        return replies.parse(old.reply)
    return replies.Parsed(old.reasoning, old.reply)


def run_of_object(path: Path, arm_number: int, taken: list[Path]) -> Path:
    """Where the run of an arm that was given as an object is. Release 1 named it by the arm's number, from 1."""
    numbered = path.with_name(f"model-{arm_number}.jsonl")
    return numbered if numbered.exists() and numbered not in taken and not path.exists() else path
