"""What a model is asked, before any template or tokenizer."""

import datetime
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import orjson

from cftokens.base import files
from cftokens.base.errors import InputError, brief
from cftokens.base.option import check_text
from cftokens.base.serialization import SPARSE
from cftokens.text import replies

#: A user's text, or messages with a role and a content each.
PromptLike = str | Sequence[Mapping[str, Any]]
#: Definitions as JSON schemas, or a file of them.
Tools = Sequence[Mapping[str, Any]] | files.PathLike

MAX_NESTING = 100
# `apply_chat_template` would take these for arguments of its own.
_NO_VARIABLES = {
    *("conversation", "conversations", "messages", "tools", "chat_template", "add_generation_prompt", "tokenize"),
    *("continue_final_message", "padding", "truncation", "max_length", "tokenizer_kwargs", "sanitize_control_tokens"),
    *("return_tensors", "return_dict", "return_assistant_tokens_mask", "self"),
}


@dataclass(frozen=True)
class Message:
    role: str
    #: Only a message with tool calls may have none.
    content: str | None
    #: Its other keys, such as `tool_calls` and `name`.
    extra: dict[str, Any] | None = field(default=None, hash=False, metadata=SPARSE)

    @property
    def tool_calls(self) -> list[dict[str, Any]]:
        return (self.extra or {}).get("tool_calls") or []

    def for_template(self) -> dict[str, Any]:
        return {"role": self.role, "content": self.content, **(self.extra or {})}


@dataclass(frozen=True)
class Prompt:
    messages: tuple[Message, ...]
    raw: bool
    #: The day that a chat template takes for today, so that a replay next month sees the same.
    date: str
    prefill: str = field(default="", metadata=SPARSE)
    tools: list[dict[str, Any]] | None = field(default=None, hash=False, metadata=SPARSE)
    chat_options: dict[str, Any] | None = field(default=None, hash=False, metadata=SPARSE)

    def __post_init__(self) -> None:
        try:
            datetime.date.fromisoformat(self.date)
        except ValueError:
            raise InputError(f"The prompt's date {self.date!r} is not of the form YYYY-MM-DD.") from None
        for name in _NO_VARIABLES.intersection(self.chat_options or ()):
            raise InputError(f"--chat-option sets a template's own variables, and {name} is not one. Drop it.")

    @classmethod
    def of(cls, prompt: "PromptLike | Prompt", system: str | None = None, **chat: Any) -> "Prompt":
        if not isinstance(prompt, Prompt):
            prompt = cls(messages_of(prompt), False, datetime.date.today().isoformat())
        return prompt.changed(None, system, **chat)

    @property
    def system(self) -> str | None:
        return next((message.content for message in self.messages[:1] if message.role == "system"), None)

    @property
    def text(self) -> str:
        """The messages as one text: what a model sees without a chat template."""
        return "\n\n".join(message.content or "" for message in self.messages)

    @property
    def question(self) -> str:
        """The user's last message."""
        return next((message.content or "" for message in reversed(self.messages) if message.role == "user"), self.text)

    def asks_the_same(self, other: "Prompt") -> bool:
        return replace(self, date=other.date) == other

    def split_reply(self, output: replies.Parsed) -> replies.SplitReply:
        """The content and the calls of tools in an answer to this prompt."""
        return replies.split_calls(output.reply, self.tools, replies.prefilled_reply(self.prefill, output.reasoning))

    def tool_calls_in(self, output: replies.Parsed, seed: int) -> list[dict[str, Any]]:
        return self.with_ids(self.split_reply(output).calls, seed)

    def with_ids(self, calls: list[replies.ToolCall], seed: int) -> list[dict[str, Any]]:
        """In OpenAI's form. The ids repeat with the seed, and differ between the turns of a conversation."""
        turn = sum(message.role == "assistant" for message in self.messages)
        return [call.for_openai(replies.call_id(seed, turn, number)) for number, call in enumerate(calls)]

    def changed(
        self,
        prompt: PromptLike | None = None,
        system: str | None = None,
        raw: bool | None = None,
        prefill: str | None = None,
        tools: Tools | None = None,
        chat_options: Mapping[str, Any] | None = None,
    ) -> "Prompt":
        """A new text replaces the last user turn, and new messages replace them all.

        What is not given stays, and what is given empty goes. Chat options are added to those that there are.
        """
        new = self
        if isinstance(prompt, str):
            users = [at for at, message in enumerate(self.messages) if message.role == "user"]
            at = users[-1] if users else len(self.messages)
            new = replace(self, messages=(*self.messages[:at], *messages_of(prompt), *self.messages[at + 1 :]))
        elif prompt is not None:
            new = replace(self, messages=messages_of(prompt))
            if system is None and new.system is None:
                system = self.system
        if system is not None:
            first = (Message("system", system),) if check_text(system, "The system prompt") else ()
            new = replace(new, messages=first + new.messages[new.system is not None :])
        if prefill is not None:
            new = replace(new, prefill=check_text(prefill, "--prefill"))
        if tools is not None:
            new = replace(new, tools=tools_of(tools) or None)
        if chat_options is not None:
            if not isinstance(chat_options, Mapping):
                raise InputError('`chat_options` is a dict, such as {"enable_thinking": False}.')
            merged = _as_json({**(self.chat_options or {}), **chat_options}, "--chat-option")
            new = replace(new, chat_options=merged if chat_options else None)
        return new if raw is None else replace(new, raw=bool(raw))


def tools_of(tools: Tools) -> list[dict[str, Any]]:
    data: Any = files.read_json(tools) if isinstance(tools, str | os.PathLike) else tools
    data = data.get("tools", [data]) if isinstance(data, Mapping) else data
    if not (isinstance(data, list | tuple) and all(isinstance(tool, Mapping) for tool in data)):
        raise InputError(
            '--tools takes a list of definitions like {"type": "function", "function": {"name": ...}}.'
            " transformers.utils.get_json_schema makes one of a function."
        )
    return _as_json(data, "--tools")


def messages_of(prompt: Any) -> tuple[Message, ...]:
    if isinstance(prompt, str):
        return (Message("user", check_text(prompt, "The prompt")),)
    messages = list(map(_plain, prompt)) if isinstance(prompt, Sequence) else []
    if not (messages and all(isinstance(message, Mapping) for message in messages)):
        raise InputError('A prompt is a text, or a list of messages like {"role": "user", "content": "Hi"}.')
    return tuple(_message(message, number) for number, message in enumerate(messages, 1))


def _plain(value: Any) -> Any:
    """The openai client gives its messages and tool calls as pydantic objects."""
    return value.model_dump(exclude_none=True) if hasattr(value, "model_dump") else value


def _message(given: Mapping[str, Any], number: int) -> Message:
    extra = {key: value for key, value in given.items() if key not in ("role", "content") and value is not None}
    if "tool_calls" in extra:
        extra["tool_calls"] = _tool_calls(extra["tool_calls"], number)
    content = given.get("content", "" if "tool_calls" in extra else None)
    if isinstance(content, list):  # OpenAI's parts
        texts: list[Any] = [part.get("text") if isinstance(part, dict) else part for part in content]
        if not all(isinstance(text, str) for text in texts):
            raise InputError(f"Message {number} holds something other than text. Remove images and audio.")
        content = "".join(texts)
    if content is not None or "tool_calls" not in extra:
        check_text(content, f"The content of message {number}")
    role = check_text(given.get("role"), f"The role of message {number}")
    return Message(role, content, _as_json(extra, f"Message {number}") if extra else None)


def _tool_calls(given: Any, number: int) -> list[Any]:
    calls = list(map(_plain, given)) if isinstance(given, list | tuple) else [None]
    if not all(isinstance(call, Mapping) and isinstance(call.get("function", call), Mapping) for call in calls):
        raise InputError(
            f"The `tool_calls` of message {number} cannot be read."
            ' Give a list of calls like {"type": "function", "function": {"name": ..., "arguments": ...}}.'
        )
    return calls


def _as_json(value: Any, what: str) -> Any:
    """A copy that a trace can hold."""
    level = [value]
    for _ in range(MAX_NESTING):
        boxes = (box.values() if isinstance(box, dict) else box for box in level if isinstance(box, dict | list))
        if not (level := [part for box in boxes for part in box]):
            break
    else:
        raise InputError(f"{what} is nested more than {MAX_NESTING} levels deep. Flatten it.")
    try:
        return orjson.loads(orjson.dumps(value))
    except TypeError as error:
        raise InputError(f"{what} must be JSON data ({brief(error)}). Convert it.") from None
