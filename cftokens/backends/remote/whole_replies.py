"""Any OpenAI-compatible server as a model. It is sent messages and settings, and gives a whole reply."""

import re
from concurrent.futures import Future
from functools import partial
from types import SimpleNamespace
from typing import Any, Self

import orjson
import torch

from cftokens.backends.protocol import Batch, Model, Reply, ReplyRequest, Tokens
from cftokens.backends.remote.completions import FILTERED, Completion, reply_of
from cftokens.backends.remote.deployment import LLAMA_SERVER, OLLAMA, VLLM_SERVER, Deployment
from cftokens.base.background import in_background
from cftokens.base.errors import InputError, Rejected
from cftokens.records.trace import Trace
from cftokens.sampling.logit_columns import LogitColumns
from cftokens.text.chat_template import encode_prompt
from cftokens.text.prompt import Message, Prompt
from cftokens.text.schemas import parse_schema
from cftokens.text.table import TokenTable

Body = dict[str, Any]

#: Each with the value at which it does nothing. It is sent even so, since a server has defaults of its own.
_NEUTRAL = {
    "top_k": 0,
    "top_p": 1,
    "min_p": 0,
    "repetition_penalty": 1,
    "presence_penalty": 0,
    "frequency_penalty": 0,
    "temperature": 1,
}
#: A text is a sound sample without these.
_OPTIONAL = ("seed", "logprobs")
_TOO_LONG = re.compile(r"(?i)max(imum)?[_ ](completion_|output_|new_)?tokens|context|too large")
#: Some servers take 32 bits, and some of those read the highest as a wish for a random seed.
_SEEDS = 2**31 - 1


class HiddenTokens(TokenTable):
    is_hidden = True

    def __init__(self) -> None:
        ids = dict.fromkeys(("bos_token_id", "eos_token_id", "pad_token_id", "unk_token_id"), 0)
        tokenizer = SimpleNamespace(
            get_vocab=lambda: {"": 0}, added_tokens_decoder={}, all_special_ids=[], chat_template=None, **ids
        )
        super().__init__(tokenizer, speller=SimpleNamespace(strips_space=False))
        self.fingerprint = ""


class ReplyModel(Model):
    has_encoder, takes_rows, rolls_back, batch_invariant, keeps_tokens = False, True, False, False, False
    size = 0
    context = 2**31  # only the server can count a prompt's tokens

    def __init__(self, deployment: Deployment) -> None:
        self.info = deployment.info()
        self.table = HiddenTokens()
        self.columns = LogitColumns(self.table, 1, torch.device("cpu"))
        self._deployment = deployment
        #: The parameters that the server has refused, and that we can do without.
        self._refused: set[str] = set()

    def reply(self, request: ReplyRequest) -> Future[Reply]:
        return in_background(partial(self._reply, request))

    def encode(self, prompt: Prompt) -> Tokens:
        if prompt.chat_options and self._deployment.maker == OLLAMA:
            raise InputError("Ollama would ignore --chat-option. Drop it.")
        return encode_prompt(self.table, prompt)

    def reads(self, trace: Trace) -> bool:
        return False

    def batch(self) -> Batch:
        raise InputError(
            f"This needs a model's logits, and {self.info.label} gives whole replies. Use a local model, or"
            " llama-server with our noise."
        )

    def invariant(self) -> Self:
        return self

    def _reply(self, request: ReplyRequest) -> Reply:
        route = "/completions" if request.prompt.raw else "/chat/completions"
        whole = self._body(request)
        while True:
            body = self._without_refused(whole, request)
            try:
                return reply_of(self._deployment.connection.ask(route, Completion, body), request)
            except Rejected as rejection:
                if "content_filter" in rejection.reason:
                    return reply_of(FILTERED, request)
                lacking = {name for name in body if _is_named(name, rejection) and _can_go(name, body, request)}
                if "max_tokens" in body and _is_named("max_completion_tokens", rejection) and _is_unknown(rejection):
                    lacking.add("max_tokens")
                self._refused |= lacking
                if lacking:
                    continue
                # Without a limit, the reply ends at the server's own, which is then the lower one.
                if not ("max_tokens" in whole and _TOO_LONG.search(rejection.reason)) or request.prompt.raw:
                    raise
                del whole["max_tokens"]

    def _without_refused(self, whole: Body, request: ReplyRequest) -> Body:
        gone = {name for name in whole if name in self._refused and _can_go(name, whole, request)}
        body = {name: value for name, value in whole.items() if name not in gone}
        if "logprobs" in gone or "top_logprobs" in gone:
            body = {name: value for name, value in body.items() if "logprobs" not in name}
        if "max_tokens" in self._refused and "max_tokens" in body:
            body["max_completion_tokens"] = body.pop("max_tokens")
        return body

    def _body(self, request: ReplyRequest) -> Body:
        prompt, settings, deployment = request.prompt, request.settings, self._deployment
        body: Body = {"model": deployment.model, **self._sampling(request)}
        likeliest = settings.top_logprobs or 1
        if prompt.raw:
            body |= {"prompt": prompt.text + prompt.prefill, "logprobs": likeliest}
        else:
            body |= {"messages": list(map(_for_server, prompt.messages)), "logprobs": True, "top_logprobs": likeliest}
        if prompt.raw or not deployment.context or request.limit < deployment.context:
            body["max_tokens"] = request.limit
        optional = {
            "stop": list(settings.stop),
            "tools": prompt.tools and [_as_tool(tool) for tool in prompt.tools],
            "chat_template_kwargs": prompt.chat_options,
            "response_format": settings.schema and _response_format(parse_schema(settings.schema)),
        }
        return body | {name: value for name, value in optional.items() if value} | dict(request.parameters)

    def _sampling(self, request: ReplyRequest) -> Body:
        settings, maker = request.settings, self._deployment.maker
        body: Body = {name: getattr(settings, name, neutral) for name, neutral in _NEUTRAL.items()}
        body["seed"] = request.seed if self.info.noise == "seed" else request.seed % _SEEDS
        if maker == LLAMA_SERVER:  # these samplers alone, in our order
            body["repeat_penalty"] = body.pop("repetition_penalty")
            body |= {"samplers": ["penalties", "temperature", "top_k", "top_p", "min_p"], "repeat_last_n": -1}
            body |= {"mirostat": 0, "dynatemp_range": 0}
        if maker == VLLM_SERVER and self.info.noise == "seed":
            ours = ("seed", "temperature", "top_k", "top_p", "min_p")
            body["vllm_xargs"] = {f"cf_{name}": body.pop(name) for name in ours}
            body |= {"temperature": 0}
        return body


def _can_go(name: str, body: Body, request: ReplyRequest) -> bool:
    if "logprobs" in name:
        return not ("top_logprobs" in request.parameters or request.settings.top_logprobs)
    return name in _OPTIONAL or (name in _NEUTRAL and body[name] == _NEUTRAL[name])


def _is_named(name: str, rejection: Rejected) -> bool:
    return bool(re.search(rf"\b{name}\b", rejection.reason))


def _is_unknown(rejection: Rejected) -> bool:
    return bool(re.search(r"(?i)support|unrecognized|unknown", rejection.reason))


def _for_server(message: Message) -> Body:
    """A file may give a call's arguments as an object, as templates take them. The API takes them as text."""
    calls = []
    for number, call in enumerate(message.tool_calls):
        function = dict(call.get("function", call))
        if not isinstance(function.get("arguments"), str):
            function["arguments"] = orjson.dumps(function.get("arguments") or {}).decode()
        calls.append({"id": call.get("id", f"call{number:05}"), "type": "function", "function": function})
    return message.for_template() | ({"tool_calls": calls} if calls else {})


def _as_tool(tool: Body) -> Body:
    return tool if "function" in tool else {"type": "function", "function": tool}


def _response_format(schema: Any) -> Body:
    if schema == {"type": "object"}:
        return {"type": "json_object"}
    return {"type": "json_schema", "json_schema": {"name": "reply", "schema": schema}}
