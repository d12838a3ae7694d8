"""The JSON of a request, typed. A parameter is honoured, known to be harmless, or refused."""

from typing import Annotated, Any, Literal, TypeVar

import msgspec
import orjson

from cftokens.server.api.refusals import Refusal

MAX_CHOICES = 128
MAX_TOP_LOGPROBS = 20
MAX_STOPS = 16
MAX_STOP_LENGTH = 256
MAX_TOOLS = 128

#: Parameters that cannot change a text.
_HARMLESS = {
    *("user", "metadata", "store", "service_tier", "safety_identifier", "prediction", "request_id", "priority"),
    *("prompt_cache_key", "prompt_cache_retention", "cache_prompt", "cache_salt", "keep_alive", "id_slot"),
}
#: Parameters that we lack, each with the values at which it does nothing.
#: The first lines are OpenAI's, and the rest are those that vLLM and llama.cpp add.
_LACKING: dict[str, tuple[Any, ...]] = {
    "frequency_penalty": (0,),
    "logit_bias": ({},),
    "best_of": (1,),
    "echo": (False,),
    "suffix": ("",),
    "functions": ([],),
    "function_call": ("none",),
    "modalities": (["text"],),
    "add_generation_prompt": (True,),
    "bad_words": ([],),
    "continue_final_message": (False,),
    "documents": ([],),
    "ignore_eos": (False,),
    "include_stop_str_in_output": (False,),
    "length_penalty": (1,),
    "min_tokens": (0,),
    "mirostat": (0,),
    "repeat_penalty": (1,),
    "skip_special_tokens": (True,),
    "stop_token_ids": ([],),
    "typical_p": (1,),
    "use_beam_search": (False,),
}

_Stop = Annotated[str, msgspec.Meta(max_length=MAX_STOP_LENGTH)]
_TopLogprobs = Annotated[int, msgspec.Meta(ge=0, le=MAX_TOP_LOGPROBS)]


class StreamOptions(msgspec.Struct):
    include_usage: bool | None = None


class ResponseFormat(msgspec.Struct, forbid_unknown_fields=True):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: dict[str, Any] | None = None
    #: Where llama.cpp's clients put it.
    schema: dict[str, Any] | None = None
    strict: bool | None = None


class Function(msgspec.Struct):
    name: Annotated[str, msgspec.Meta(pattern=r"^[\w.:/-]{1,128}\Z")]
    parameters: dict[str, Any] | None = None


class Tool(msgspec.Struct):
    function: Function
    type: Literal["function"] = "function"


class NamedTool(msgspec.Struct, tag="function"):
    function: Function


class AllowedTools(msgspec.Struct):
    mode: Literal["auto", "required"]
    tools: list[Tool]


class SomeTools(msgspec.Struct, tag="allowed_tools"):
    allowed_tools: AllowedTools


class Body(msgspec.Struct, kw_only=True):
    """What both routes take. Null stands for the default."""

    model: str | None = None
    n: Annotated[int, msgspec.Meta(ge=1, le=MAX_CHOICES)] | None = None
    seed: int | None = None
    temperature: float | None = None
    top_p: float | None = None
    top_k: int | None = None
    min_p: float | None = None
    presence_penalty: float | None = None
    repetition_penalty: float | None = None
    max_tokens: int | None = None
    max_completion_tokens: int | None = None
    stop: _Stop | Annotated[list[_Stop], msgspec.Meta(max_length=MAX_STOPS)] | None = None
    stream: bool | None = None
    stream_options: StreamOptions | None = None
    response_format: ResponseFormat | None = None


class ChatBody(Body, kw_only=True):
    messages: Annotated[list[dict[str, Any]], msgspec.Meta(min_length=1)]
    #: They stay dicts, since the model is to see every key.
    tools: Annotated[list[dict[str, Any]], msgspec.Meta(max_length=MAX_TOOLS)] | None = None
    tool_choice: Literal["none", "auto", "required"] | NamedTool | SomeTools | None = None
    parallel_tool_calls: bool | None = None
    logprobs: bool | None = None
    top_logprobs: _TopLogprobs | None = None
    reasoning_effort: str | None = None
    verbosity: str | None = None
    chat_template_kwargs: dict[str, Any] | None = None


class CompletionBody(Body, kw_only=True):
    prompt: str | Annotated[list[str], msgspec.Meta(min_length=1)]
    logprobs: _TopLogprobs | None = None


B = TypeVar("B", bound=Body)
T = TypeVar("T")


def json_object(data: bytes) -> dict[str, Any]:
    try:
        return typed(orjson.loads(data), dict[str, Any])
    except orjson.JSONDecodeError as error:
        raise Refusal(400, f"The request is not valid JSON ({error}). Send a JSON object, in UTF-8.") from None


def read_body(given: dict[str, Any], kind: type[B]) -> B:
    body = typed(given, kind)
    for name, value in given.items():
        is_taken = name in kind.__struct_fields__ or name in _HARMLESS
        if not (is_taken or value is None or value in _LACKING.get(name, ())):
            message = f"`{name[:80]}` may change the text, and this server does not have it. Leave it out."
            raise Refusal(400, message, name, "unsupported_parameter")
    return body


def lacking(what: str, param: str) -> Refusal:
    message = f"This server has no {what[:80]}: it handles text, and tools that your program runs. Leave that out."
    return Refusal(400, message, param, "unsupported_parameter")


def typed(value: Any, kind: type[T], place: str = "") -> T:
    """`place` is the parameter that holds the value, if it is not the whole request."""
    try:
        return msgspec.convert(value, kind)
    except msgspec.ValidationError as error:
        fault, _, path = str(error).partition(" - at `$")
        param = (place + path.rstrip("`")).lstrip(".") or None
        subject = f"`{param}`" if param else "The request"
        raise Refusal(400, f"{subject} is not usable: {fault}. Correct it.", param) from None
