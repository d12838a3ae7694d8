"""The model provider `cftokens/MODEL` of Inspect, which imports this module whenever it starts."""

import json
import weakref
from collections import Counter
from typing import Any

import anyio
from inspect_ai.log._samples import sample_active
from inspect_ai.model import (
    ChatCompletionChoice,
    ChatMessageAssistant,
    ContentReasoning,
    ContentText,
    GenerateConfig,
    ModelAPI,
    ModelOutput,
    ModelUsage,
    modelapi,
)
from inspect_ai.tool import ToolCall

from cftokens.base.errors import InputError
from cftokens.records.trace import Trace
from cftokens.text import replies
from cftokens.text.prompt import Prompt

_SAME_NAMES = ("seed", "temperature", "top_k", "top_p", "presence_penalty")
_REASONS: dict[str, Any] = {"length": "max_tokens", "context": "model_length"}
_CALLS_AT_ONCE = 64
_UNREADABLE = "The tool call could not be read. Write it again, in the form that came with the tools."


@modelapi(name="cftokens")
class Provider(ModelAPI):
    """Its arguments are `run=FILE`, `batch_size` and the options of `generate`."""

    def __init__(
        self,
        model_name: str,
        base_url: str | None = None,
        api_key: str | None = None,
        config: GenerateConfig | None = None,
        **options: Any,
    ) -> None:
        from cftokens.engine.worker import Engine
        from cftokens.integrations._harness import Harness

        super().__init__(model_name, base_url, api_key, [], config or GenerateConfig())
        self._harness = Harness(model_name, options.pop("run", None), options.pop("batch_size", None), options)
        self._calls = Counter[str]()
        self._threads = anyio.CapacityLimiter(_CALLS_AT_ONCE)
        self._engine = Engine(self._harness.batch_size)
        weakref.finalize(self, self._engine.close)

    def max_connections(self) -> int:
        return _CALLS_AT_ONCE

    async def generate(
        self, input: list[Any], tools: list[Any], tool_choice: Any, config: GenerateConfig
    ) -> ModelOutput:
        """Calls share the engine's running batch."""
        sample = self._sample(input, tools if tool_choice != "none" else [], config)
        trace = await anyio.to_thread.run_sync(self._harness.answer, sample, self._engine, limiter=self._threads)
        return self._output(trace, bool(tools) and tool_choice != "none")

    def _sample(self, messages: list[Any], tools: list[Any], config: GenerateConfig) -> Any:
        from cftokens.integrations._harness import Sample

        if (config.num_choices or 1) > 1:
            raise InputError("cftokens gives one choice a call. Use epochs for more.")
        active = sample_active()
        id, attempt = (f"{active.task}/{active.sample.id}", active.id) if active else ("call", "")
        id += f"/{self._calls[attempt]}" if self._calls[attempt] else ""  # an agent's later calls
        self._calls[attempt] += 1
        settings = {name: getattr(config, name) for name in _SAME_NAMES}
        settings |= {"max_new_tokens": config.max_tokens, "stop": config.stop_seqs}
        if config.response_schema:
            settings["schema"] = config.response_schema.json_schema.model_dump(exclude_none=True)
        parts = {"name", "description", "parameters"}
        definitions = [
            {"type": "function", "function": one.model_dump(include=parts, exclude_none=True)} for one in tools
        ]
        prompt = Prompt.of(list(map(_message, messages)), tools=definitions)
        return Sample(id, active.epoch - 1 if active else 0, prompt, settings, active and active.sample.target)

    def _output(self, trace: Trace, has_tools: bool) -> ModelOutput:
        found = _tool_calls(trace) if has_tools else []
        reply = trace.content if found else trace.reply
        content = [ContentReasoning(reasoning=trace.reasoning), ContentText(text=reply)] if trace.reasoning else reply
        message = ChatMessageAssistant(
            content=content, tool_calls=found or None, model=self.model_name, source="generate"
        )
        choice = ChatCompletionChoice(
            message=message, stop_reason="tool_calls" if found else _REASONS.get(trace.finish_reason, "stop")
        )
        read, written = trace.token_counts
        usage = ModelUsage(input_tokens=read, output_tokens=written, total_tokens=read + written)
        return ModelOutput(model=self.model_name, choices=[choice], usage=usage)


def _tool_calls(trace: Trace) -> list[ToolCall]:
    """Inspect tells the model of a call that cannot be read, so that it can try again."""
    calls = [
        ToolCall(call["id"], call["function"]["name"], json.loads(call["function"]["arguments"]))
        for call in trace.tool_calls
    ]
    for number in range(replies.split_calls(trace.reply, trace.prompt.tools).unreadable):
        id = replies.call_id(trace.seed, len(trace.prompt.messages), "unreadable", number)
        calls.append(ToolCall(id, "unknown", {}, parse_error=_UNREADABLE))
    return calls


def _message(message: Any) -> dict[str, Any]:
    if not isinstance(message.content, str) and any(part.type not in ("text", "reasoning") for part in message.content):
        raise InputError("A message holds something other than text. Remove images and audio.")
    converted = {"role": message.role, "content": message.text}
    if message.role == "tool":
        converted |= {"tool_call_id": message.tool_call_id, "name": message.function}
        if message.error:
            converted["content"] = message.error.message
    if message.role == "assistant" and message.tool_calls:
        converted["tool_calls"] = [
            {"id": call.id, "type": "function", "function": {"name": call.function, "arguments": call.arguments}}
            for call in message.tool_calls
        ]
    return converted
