"""The options that say how a prompt is put to a chat model."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from cftokens.base.option import Options, option
from cftokens.text.prompt import Prompt, PromptLike, Tools


@dataclass(frozen=True)
class ChatOptions(Options):
    system: str | None = option(None, str, "A system prompt.", varies=True)
    prefill: str | None = option(None, str, "Begin the model's reply with this text.", varies=True)
    tools: Tools | None = option(None, Path, "A JSON file of tool definitions, for the chat template.", varies=True)
    chat_options: Mapping[str, Any] | None = option(
        None, dict, "A chat template's variable, as in enable_thinking=false. May be repeated.", varies=True
    )
    raw: bool | None = option(None, bool, "Skip the chat template.")

    def prompt(self, question: PromptLike | Prompt) -> Prompt:
        return Prompt.of(question, **self.among(vars(self)))

    def applied_to(self, prompt: Prompt, question: PromptLike | None = None) -> Prompt:
        """The prompt with these options, and perhaps another question. What is left out stays as it is."""
        return prompt.changed(question, **self.among(vars(self)))
