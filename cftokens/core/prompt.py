"""What a model is asked, before any template or tokenizer."""

import datetime
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from cftokens.core.errors import InputError
from cftokens.core.options import Options, check_text, option

#: A user's text, or messages with a role and a content each.
PromptLike = str | Sequence[Mapping[str, Any]]


@dataclass(frozen=True)
class ChatOptions(Options):
    system: str | None = option(None, str, "A system prompt.", varies=True)
    raw: bool | None = option(None, bool, "Skip the chat template.")


@dataclass(frozen=True)
class Message:
    role: str
    content: str


@dataclass(frozen=True)
class Prompt:
    messages: tuple[Message, ...]
    raw: bool
    #: The day that a chat template takes for today, so that a replay next month sees the same.
    date: str

    def __post_init__(self) -> None:
        try:
            datetime.date.fromisoformat(self.date)
        except ValueError:
            raise InputError(f"The prompt's date {self.date!r} is not of the form YYYY-MM-DD.") from None

    @classmethod
    def of(cls, prompt: "PromptLike | Prompt", system: str | None = None, raw: bool | None = None) -> "Prompt":
        if not isinstance(prompt, Prompt):
            prompt = cls(_messages(prompt), False, datetime.date.today().isoformat())
        return prompt.changed(system=system, raw=raw)

    @property
    def system(self) -> str | None:
        return next((message.content for message in self.messages[:1] if message.role == "system"), None)

    @property
    def text(self) -> str:
        """The messages as one text: what a model sees without a chat template."""
        return "\n\n".join(message.content for message in self.messages)

    def changed(self, prompt: PromptLike | None = None, system: str | None = None, raw: bool | None = None) -> "Prompt":
        """A new text replaces the last user turn, and new messages replace them all.

        The system prompt stays unless another is given. An empty one removes it.
        """
        new = self
        if isinstance(prompt, str):
            users = [at for at, message in enumerate(self.messages) if message.role == "user"]
            at = users[-1] if users else len(self.messages)
            new = replace(self, messages=(*self.messages[:at], *_messages(prompt), *self.messages[at + 1 :]))
        elif prompt is not None:
            new = replace(self, messages=_messages(prompt))
            if system is None and new.system is None:
                system = self.system
        if system is not None:
            first = (Message("system", system),) if check_text(system, "The system prompt") else ()
            new = replace(new, messages=first + new.messages[new.system is not None :])
        return new if raw is None else replace(new, raw=bool(raw))


def _messages(prompt: Any) -> tuple[Message, ...]:
    if isinstance(prompt, str):
        return (Message("user", check_text(prompt, "The prompt")),)
    if not (isinstance(prompt, Sequence) and prompt and all(isinstance(item, Mapping) for item in prompt)):
        raise InputError('A prompt is a text, or a list of messages like {"role": "user", "content": "Hi"}.')
    return tuple(
        Message(
            check_text(message.get("role"), f"The role of message {number}"),
            check_text(_joined(message.get("content")), f"The content of message {number}"),
        )
        for number, message in enumerate(prompt, 1)
    )


def _joined(content: Any) -> Any:
    """OpenAI-style content may be a list of text parts."""
    if isinstance(content, list) and all(isinstance(p, dict) and type(p.get("text")) is str for p in content):
        return "".join(part["text"] for part in content)
    return content
