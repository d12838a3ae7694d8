"""From the body of a request to a `Call`: what is asked, in our own terms. No model is needed."""

from dataclasses import dataclass, replace
from typing import Any

from cftokens.records.question import Question
from cftokens.server.api.bodies import (
    MAX_CHOICES,
    Body,
    ChatBody,
    CompletionBody,
    NamedTool,
    SomeTools,
    Tool,
    read_body,
    typed,
)
from cftokens.server.api.refusals import Refusal
from cftokens.text.prompt import Prompt

_SAME_NAMES = ("temperature", "top_p", "top_k", "min_p", "presence_penalty", "repetition_penalty", "stop")
_ROLES = ("system", "developer", "user", "assistant", "tool")


@dataclass(frozen=True)
class Call:
    is_chat: bool
    model: str | None
    #: One for each choice.
    questions: list[Question]
    seed: int | None
    #: How many choices each prompt has.
    n: int
    streams: bool
    streams_usage: bool
    #: Whether the client says that it has sent this very call before.
    is_retry: bool = False


def chat_call(given: dict[str, Any]) -> Call:
    body = read_body(given, ChatBody)
    if body.top_logprobs and not body.logprobs:
        raise Refusal(400, "`top_logprobs` needs `logprobs`. Set that to true.", "top_logprobs")
    tools, must_call_tool = _usable_tools(body)
    messages = [_message(message, number) for number, message in enumerate(body.messages)]
    question = Question(
        Prompt.of(messages, tools=tools, chat_options=body.chat_template_kwargs),
        _options(body),
        must_call_tool=must_call_tool,
        may_call_several=body.parallel_tool_calls is not False and not isinstance(body.tool_choice, NamedTool),
        reasoning_effort=body.reasoning_effort,
        verbosity=body.verbosity,
        top_logprobs=(body.top_logprobs or 0) if body.logprobs else None,
    )
    return _call(body, [question])


def completion_call(given: dict[str, Any]) -> Call:
    body = read_body(given, CompletionBody)
    texts = [body.prompt] if isinstance(body.prompt, str) else body.prompt
    if len(texts) * (body.n or 1) > MAX_CHOICES:
        raise Refusal(400, f"A request may ask for {MAX_CHOICES} texts. Send fewer prompts, or lower `n`.", "prompt")
    options = _options(body)
    return _call(body, [Question(Prompt.of(text, raw=True), options, top_logprobs=body.logprobs) for text in texts])


def as_retry(call: Call, retry_count: str) -> Call:
    """`retry_count` is the header that OpenAI's clients send."""
    return replace(call, is_retry=retry_count not in ("", "0"))


def _call(body: Body, questions: list[Question]) -> Call:
    n = body.n or 1
    return Call(
        is_chat=isinstance(body, ChatBody),
        model=body.model,
        questions=[question for question in questions for _ in range(n)],
        seed=None if body.seed == -1 else body.seed,  # so clients of vLLM and llama.cpp ask for a random one
        n=n,
        streams=bool(body.stream),
        streams_usage=bool(body.stream_options and body.stream_options.include_usage),
    )


def _options(body: Body) -> dict[str, Any]:
    options = {name: getattr(body, name) for name in _SAME_NAMES}
    if body.top_k == -1:  # as vLLM's clients say "keep all"
        options["top_k"] = 0
    options["max_new_tokens"] = body.max_tokens if body.max_completion_tokens is None else body.max_completion_tokens
    options["schema"] = _schema(body)
    return {name: value for name, value in options.items() if value is not None}


def _schema(body: Body) -> dict[str, Any] | None:
    wanted = body.response_format
    if wanted is None or wanted.type == "text":
        return None
    wrapper = wanted.json_schema or {}
    if wanted.type == "json_schema" and not (wrapper or wanted.schema):
        raise Refusal(400, "`response_format` lacks its `json_schema`. Give one.", "response_format")
    is_bare = "schema" not in wrapper and wrapper.keys() - {"name", "description", "strict"}
    schema = wanted.schema or (wrapper if is_bare else wrapper.get("schema"))
    return typed(schema or {"type": "object"}, dict[str, Any], "response_format.json_schema.schema")


def _message(message: dict[str, Any], number: int) -> dict[str, Any]:
    role = message.get("role")
    if role not in _ROLES:
        param = f"messages[{number}].role"
        raise Refusal(400, f"`{param}` must be one of {', '.join(_ROLES)}.", param)
    # A client sends our own reply back with keys such as `annotations: []`, which say nothing.
    kept = {key: value for key, value in message.items() if value or key == "content"}
    if role == "assistant" and kept.get("content") is None and "tool_calls" not in kept:
        kept["content"] = ""
    return kept | {"role": "system" if role == "developer" else role}


def _usable_tools(body: ChatBody) -> tuple[list[dict[str, Any]], bool]:
    """The tools that `tool_choice` leaves, and whether one of them must be called."""
    tools = body.tools or []
    names = [tool.function.name for tool in typed(tools, list[Tool], "tools")]
    if len(set(names)) < len(names):
        raise Refusal(400, "Two of the `tools` have the same name. Rename one.", "tools")

    choice = body.tool_choice
    if isinstance(choice, NamedTool):
        allowed = [choice.function.name]
        is_required = True
    elif isinstance(choice, SomeTools):
        allowed = [tool.function.name for tool in choice.allowed_tools.tools]
        is_required = choice.allowed_tools.mode == "required"
    else:
        allowed = [] if choice == "none" else names
        is_required = choice == "required"

    for name in allowed:
        if name not in names:
            raise Refusal(400, f"`tool_choice` names {name!r}, which is not among the `tools`. Add it.", "tool_choice")
    if is_required and not allowed:
        raise Refusal(400, "`tool_choice` asks for a call, and there is no tool to call. Give `tools`.", "tool_choice")
    return [tool for tool, name in zip(tools, names, strict=True) if name in allowed], is_required
