"""llama-server's own routes: its tokens, its chat template, and the likeliest tokens of a step."""

import functools
from collections.abc import Mapping
from types import SimpleNamespace
from typing import Any, NamedTuple, TypeVar

import jinja2
import msgspec
import orjson

from cftokens.backends.protocol import Tokens
from cftokens.backends.remote.deployment import Deployment
from cftokens.base.errors import Error, InputError, Rejected

T = TypeVar("T")

_TEXTS_KEPT = 4096
#: With this bias the server picks the token, whatever the model thinks.
_CERTAIN = 1e4


class Seen(msgspec.Struct):
    id: int
    logprob: float


class _Picked(Seen):
    top_logprobs: list[Seen]


class _Timings(msgspec.Struct):
    prompt_n: int = 0


class _Step(msgspec.Struct):
    completion_probabilities: tuple[_Picked]
    model: str | None = None
    timings: _Timings = msgspec.field(default_factory=_Timings)


class Answer(NamedTuple):
    """Raw log-probabilities of one step."""

    #: Best first.
    likeliest: list[Seen]
    picked: Seen
    #: How many tokens the server had to read, since its cache lacked them.
    read: int


class _Piece(msgspec.Struct):
    id: int
    piece: str | list[int]


class _Pieces(msgspec.Struct):
    tokens: list[_Piece]


class _Ids(msgspec.Struct):
    tokens: list[int]


class _Rendered(msgspec.Struct):
    prompt: str


class LlamaRoutes:
    def __init__(self, deployment: Deployment) -> None:
        self._deployment = deployment

    def ask(self, route: str, kind: type[T], body: Mapping[str, Any]) -> T:
        connection = self._deployment.connection
        return connection.ask(connection.at_root(route), kind, {"model": self._deployment.model, **body})

    def step(self, tokens: Tokens, count: int, pick: int, slot: int, uses_cache: bool) -> Answer:
        """After `tokens`: the `count` likeliest tokens, and `pick`.

        `pick` must be a whole character or a control token. Otherwise the server holds the probabilities back.
        """
        body = one_step(tokens, count, pick) | {"id_slot": slot, "cache_prompt": uses_cache}
        answer = self.ask("/completion", _Step, body | {"response_fields": _Step.__struct_fields__})
        if answer.model not in (None, self._deployment.model):
            raise Error(f"The server {self._deployment.connection.url} now has another model. Start again.")
        (picked,) = answer.completion_probabilities
        return Answer(picked.top_logprobs, picked, answer.timings.prompt_n)


def one_step(tokens: Tokens, count: int, pick: int) -> dict[str, Any]:
    """The server's own sampling is of no use to us, so it is made as cheap as it can be."""
    body = {"prompt": tokens, "n_predict": 1, "n_probs": count, "logit_bias": [[pick, _CERTAIN]]}
    plain = {"post_sampling_probs": False, "backend_sampling": False, "ignore_eos": False, "grammar": ""}
    return body | plain | {"samplers": ["top_k"], "top_k": 1, "mirostat": 0}


class ServerTokenizer:
    """It has as much of transformers' interface as a `TokenTable` uses."""

    pad_token_id = unk_token_id = unk_token = None

    def __init__(self, routes: LlamaRoutes, deployment: Deployment) -> None:
        properties = deployment.properties
        assert properties and deployment.listed.meta
        self._routes = routes
        self._tokenize = functools.lru_cache(_TEXTS_KEPT)(self._tokenized)
        self._render = functools.lru_cache(_TEXTS_KEPT)(self._rendered)
        self.width: int = deployment.listed.meta["n_vocab"]
        self.chat_template = properties.chat_template

        listed = routes.ask("/tokenize", _Pieces, {"content": list(range(self.width)), "with_pieces": True}).tokens
        self._pieces = {
            one.id: one.piece.encode() if isinstance(one.piece, str) else bytes(one.piece) for one in listed
        }
        ids = {piece: token for token, piece in self._pieces.items() if piece}
        self.bos_token_id, self.eos_token_id = (
            ids.get(properties.bos_token.encode()),
            ids.get(properties.eos_token.encode()),
        )
        silent, enders = self._silent_and_ending()
        if self.eos_token_id not in silent:
            raise InputError(
                f"The control tokens of {deployment.name.label} cannot be told from text. Start llama-server without"
                " its option `special`, or use --coupling server."
            )
        self.all_special_ids = [token for token in silent if self._pieces[token]]
        self.added_tokens_decoder = {token: SimpleNamespace(special=True) for token in self.all_special_ids}
        controls = {token: self._pieces[token].decode(errors="replace") for token in self.all_special_ids}
        # Only a control token's spelling is ever shown, so the others go by their ids.
        self._ids = {controls.get(token, f"#{token}"): token for token, piece in self._pieces.items() if piece}
        # As for a GGUF file, an end token that llama.cpp only guesses counts if the template uses it.
        self.stop_ids = [token for token in enders if token in controls and controls[token] in self.chat_template]
        self.strips_space = self._pieces[self.encode("a", add_special_tokens=False)[0]].startswith(b" ")
        self._start = properties.bos_token if self.encode("")[:1] == [self.bos_token_id] else ""

    def get_vocab(self) -> dict[str, int]:
        return self._ids

    def piece(self, token: str) -> bytes:
        return self._pieces[self._ids[token]]

    def encode(
        self, text: str, add_special_tokens: bool = True, split_special_tokens: bool = False, **_: Any
    ) -> Tokens:
        return list(self._tokenize(text, add_special_tokens, not split_special_tokens))

    def get_chat_template(self, tools: Any = None) -> str:
        return self.chat_template

    def apply_chat_template(
        self,
        messages: list[dict[str, Any]],
        tools: Any,
        tokenize: bool,
        add_generation_prompt: bool,
        chat_template: str,
        **options: Any,
    ) -> str:
        """The server renders it, so its own settings of the template count."""
        body = {"messages": messages, "chat_template_kwargs": options} | ({"tools": tools} if tools else {})
        text = self._render(orjson.dumps(body))
        return text if text.startswith(self._start) else self._start + text

    def _rendered(self, body: bytes) -> str:
        try:
            return self._routes.ask("/apply-template", _Rendered, orjson.loads(body)).prompt
        except Rejected as rejection:
            raise jinja2.TemplateError(rejection.reason) from None

    def _tokenized(self, text: str, adds_special: bool, reads_special: bool) -> Tokens:
        body = {"content": text, "add_special": adds_special, "parse_special": reads_special}
        return self._routes.ask("/tokenize", _Ids, body).tokens

    def _silent_and_ending(self) -> tuple[set[int], list[int]]:
        """No route lists the kinds of tokens, but one step shows them.

        A control token has no bytes among the likeliest tokens. `ignore_eos` bans the end tokens, by name.
        """
        pick = self.encode("a", add_special_tokens=False)[0]
        answer = self._routes.ask("/completion", dict, one_step([pick], self.width, pick) | {"ignore_eos": True})
        silent = {one["id"] for one in answer["completion_probabilities"][0]["top_logprobs"] if not one["bytes"]}
        banned = [one["token"] for one in answer["generation_settings"]["logit_bias"] if one["bias"] is None]
        return silent, banned
