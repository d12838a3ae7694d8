"""The model provider `cftokens/MODEL` of Inspect, which imports this module whenever it starts."""

import re
from collections import Counter
from typing import Any

import anyio
import orjson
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

from cftokens.core.errors import Error, InputError
from cftokens.core.prompt import Prompt
from cftokens.core.trace import Trace

_SAME_NAMES = ("seed", "temperature", "top_k", "top_p", "presence_penalty")
_CALL = re.compile(r"<tool_call>(.*?)</tool_call>", re.DOTALL)
_REASONS: dict[str, Any] = {"length": "max_tokens", "context": "model_length"}
_CALLS_AT_ONCE = 64
_GATHERING_SECONDS = 0.05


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
        from cftokens.integrations._harness import Harness

        super().__init__(model_name, base_url, api_key, [], config or GenerateConfig())
        self._harness = Harness(model_name, options.pop("run", None), options.pop("batch_size", None), options)
        self._calls = Counter[str]()
        self._waiting: list[list[Any]] = []  # each a sample, and then its trace or its error
        self._turn = anyio.Lock()

    def max_connections(self) -> int:
        return _CALLS_AT_ONCE

    async def generate(
        self, input: list[Any], tools: list[Any], tool_choice: Any, config: GenerateConfig
    ) -> ModelOutput:
        """Calls that come together are one batch."""
        self._waiting.append(call := [self._sample(input, tools if tool_choice != "none" else [], config)])
        async with self._turn:
            if not call[1:]:
                await anyio.sleep(_GATHERING_SECONDS)
                calls, self._waiting = self._waiting, []
                with anyio.CancelScope(shield=True):
                    await anyio.to_thread.run_sync(self._answer, calls)
        if isinstance(call[1], Exception):
            raise call[1]
        return self._output(call[1], bool(tools))

    def _answer(self, calls: list[list[Any]]) -> None:
        try:
            outcomes: list[Any] = self._harness.generate([call[0] for call in calls])
        except Exception as error:
            if calls[1:] and isinstance(error, Error):  # one sample's fault must not be the others'
                for call in calls:
                    self._answer([call])
                return
            outcomes = [error] * len(calls)
        for call, outcome in zip(calls, outcomes, strict=True):
            call.append(outcome)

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
        parts = {"name", "description", "parameters"}
        definitions = [
            {"type": "function", "function": one.model_dump(include=parts, exclude_none=True)} for one in tools
        ]
        prompt = Prompt.of(list(map(_message, messages)), tools=definitions)
        return Sample(id, active.epoch - 1 if active else 0, prompt, settings, active and active.sample.target)

    def _output(self, trace: Trace, has_tools: bool) -> ModelOutput:
        found = [_tool_call(body, f"{trace.seed}-{n}") for n, body in enumerate(_CALL.findall(trace.reply))] * has_tools
        reply = _CALL.sub("", trace.reply) if found else trace.reply
        content = [ContentReasoning(reasoning=trace.reasoning), ContentText(text=reply)] if trace.reasoning else reply
        message = ChatMessageAssistant(
            content=content, tool_calls=found or None, model=self.model_name, source="generate"
        )
        choice = ChatCompletionChoice(
            message=message, stop_reason="tool_calls" if found else _REASONS.get(trace.finish_reason, "stop")
        )
        read, written = len(trace.prompt_token_ids), len(trace.token_ids)
        usage = ModelUsage(input_tokens=read, output_tokens=written, total_tokens=read + written)
        return ModelOutput(model=self.model_name, choices=[choice], usage=usage)


def _message(message: Any) -> dict[str, Any]:
    if not isinstance(message.content, str) and any(part.type not in ("text", "reasoning") for part in message.content):
        raise InputError("A message holds something other than text. Remove images and audio.")
    calls = [
        {"type": "function", "function": {"name": call.function, "arguments": call.arguments}}
        for call in getattr(message, "tool_calls", None) or ()
    ]
    failure = getattr(message, "error", None)
    return {"role": message.role, "content": failure.message if failure else message.text, "tool_calls": calls or None}


def _tool_call(body: str, id: str) -> ToolCall:
    try:
        call = orjson.loads(body)
        return ToolCall(id, str(call["name"]), dict(call.get("arguments", {})))
    except (ValueError, KeyError, TypeError, AttributeError):
        return ToolCall(id, "unknown", {}, parse_error='A call is JSON like {"name": ..., "arguments": {...}}.')
