"""Requests to one server, with its key. A failure is retried, and then becomes an error that names the cause."""

import contextlib
import functools
import ssl
from collections.abc import Iterator, Mapping
from typing import Any, TypeVar

import msgspec
import openai

from cftokens.base.errors import Error, InputError, Rejected, Unreachable, brief
from cftokens.options.urls import is_openai, origin_of

T = TypeVar("T")

#: The client waits twice as long each time, up to 8 seconds, or as long as Retry-After says.
RETRIES = 8
TIMEOUT = 300
_CONNECT_TIMEOUT = 10
_GARBLED_TRIES = 3
_GREETING_TIMEOUT = 20
#: The client adds further headers from its environment variables, which are meant for OpenAI.
_HEADERS = ("host", "accept", "accept-encoding", "connection", "content-type", "content-length", "user-agent")
#: llama-server gives a chat template's refusal of a prompt the status of a failure of its own.
_TEMPLATE_ERROR = "Jinja Exception"
_LOOPBACK = ("localhost", "127.0.0.1", "::1")
#: A shorter key is a placeholder such as EMPTY, which a reply may well hold.
_SHORTEST_SECRET = 12


class Connection:
    def __init__(self, url: str, key: str | None, options: Mapping[str, Any]) -> None:
        """`url` is the base URL, and `options` are the --backend-option values."""
        self.url = url
        self._key = key
        self._origin = origin_of(url)
        self._is_openai = is_openai(url)
        self._timeout = _number(options, "timeout", TIMEOUT, least=0.001)
        self._retries = int(_number(options, "retries", RETRIES, least=0))
        self._spare_clients: list[openai.OpenAI] = []

    def at_root(self, route: str) -> str:
        """The address of a route that lies beside /v1."""
        return self.url.removesuffix("/v1") + route

    def greet(self, route: str, kind: type[T]) -> T:
        """The first request. If nothing listens there, it fails at once."""
        with self._client() as usual:
            client = usual.with_options(timeout=min(self._timeout, _GREETING_TIMEOUT))
            try:
                return self._asked(client.with_options(max_retries=0), route, kind, None)
            except Unreachable as failure:
                if failure.is_absent:
                    raise
            return self._asked(client, route, kind, None)

    def ask(self, route: str, kind: type[T], body: Mapping[str, Any] | None = None) -> T:
        """A POST, or a GET if there is no body. An answer that does not fit `kind` is a failure too."""
        with self._client() as client:
            return self._asked(client, route, kind, body)

    @contextlib.contextmanager
    def _client(self) -> Iterator[openai.OpenAI]:
        """One for each request under way. A shared one would look through all its connections for every request."""
        try:
            client = self._spare_clients.pop()
        except IndexError:
            client = self._new_client()
        try:
            yield client
        finally:
            self._spare_clients.append(client)

    def forward(self, method: str, route: str, query: str, kind: str, data: bytes) -> tuple[int, str | None, bytes]:
        """Another program's request, as it is and only once. Returns the status, the content's type and the content."""
        address = f"{self.url}{route}?{query}".removesuffix("?")
        try:
            with self._new_http() as http:
                answer = http.request(
                    method, address, content=data, headers={"content-type": kind}, timeout=self._timeout
                )
        except Exception as error:  # which library's it is depends on the client's release
            raise self._explained(error) from None
        content = answer.content
        if self._key and len(self._key) >= _SHORTEST_SECRET:
            content = content.replace(self._key.encode(), b"[masked key]")
        return answer.status_code, answer.headers.get("content-type"), content

    def _new_http(self) -> Any:
        return openai.DefaultHttpxClient(
            event_hooks={"request": [self._set_headers], "response": [_mark_refusal]},
            trust_env=self._origin[1] not in _LOOPBACK,
            verify=_certificates(),
        )

    def _new_client(self) -> openai.OpenAI:
        http = self._new_http()
        timeout = openai.Timeout(self._timeout, connect=min(self._timeout, _CONNECT_TIMEOUT))
        return openai.OpenAI(
            base_url=self.url, api_key="unused", http_client=http, max_retries=self._retries, timeout=timeout
        )

    def _asked(self, client: openai.OpenAI, route: str, kind: type[T], body: Mapping[str, Any] | None) -> T:
        for _ in range(_GARBLED_TRIES):
            try:
                text = client.get(route, cast_to=str) if body is None else client.post(route, cast_to=str, body=body)
            except openai.OpenAIError as error:
                raise self._explained(error) from None
            try:
                return self._decoded(text, kind)
            except (msgspec.DecodeError, RecursionError) as error:
                fault = brief(error)
        raise Error(
            f"The server {self.url} sent no usable answer ({self._masked(fault)}): {self._masked(text)[:200]!r}."
            " Check that this is the base URL of an OpenAI-compatible API, which usually ends in /v1."
        )

    def _decoded(self, text: str, kind: type[T]) -> T:
        is_secret = self._key and len(self._key) >= _SHORTEST_SECRET
        return msgspec.json.decode(self._masked(text) if is_secret else text, type=kind)

    def _set_headers(self, request: Any) -> None:
        """It sees every request, also after a redirect."""
        is_own_host = origin_of(str(request.url)) == self._origin
        for name in list(request.headers):
            if name == "authorization" or not (name in _HEADERS or (is_own_host and self._is_openai)):
                del request.headers[name]
        if is_own_host and self._key:
            request.headers["authorization"] = f"Bearer {self._key}"

    def _masked(self, text: str) -> str:
        return text.replace(self._key, "[masked key]") if self._key else text

    def _explained(self, error: Exception) -> Error:
        server = f"The server {self.url}"
        if isinstance(error, openai.APITimeoutError) and type(error.__cause__).__name__ != "ConnectTimeout":
            return Unreachable(
                f"{server} did not answer in time. If it is only slow, lower --batch-size, or"
                " raise --backend-option timeout=SECONDS."
            )
        if not isinstance(error, openai.APIStatusError):
            cause = self._masked(brief(error.__cause__ or error))
            failure = Unreachable(f"{server} cannot be reached ({cause}). Start it, or check the URL.")
            failure.is_absent = type(error.__cause__).__name__ in ("ConnectError", "ConnectTimeout")
            return failure
        status = error.status_code
        said = " ".join(self._masked(_message_of(error)).split())[:400].rstrip(".")
        if status == 429:
            return Unreachable(f"{server} keeps refusing for its rate limit: {said}. Lower --batch-size, or wait.")
        if status >= 500 or status in (408, 409):
            return Unreachable(f"{server} keeps failing with status {status}: {said}. See its log.")
        if status == 401 or (status == 403 and not self._key):
            host = self.url.split("/")[2]
            cause = "refused its key" if self._key else "needs a key"  # its own message may quote a part of the key
            return InputError(f"{server} {cause} (status {status}). Give one with --api-key-env {host}=VARIABLE.")
        remedy = "Check the URL and the model's name" if status == 404 else "Change what it names"
        return Rejected(f"{server} refused a request with status {status}: {said}. {remedy}.", status, said)


@functools.cache
def _certificates() -> ssl.SSLContext:
    return ssl.create_default_context()


def _mark_refusal(response: Any) -> None:
    """So the client does not send it again."""
    if response.status_code == 500 and _TEMPLATE_ERROR.encode() in response.read():
        response.status_code = 400


def _message_of(error: openai.APIStatusError) -> str:
    body = error.body
    if not (isinstance(body, dict) and "message" in body):
        return str(body or "no reason given")
    details = [str(body[name]) for name in ("param", "code") if isinstance(body.get(name), str)]
    return str(body["message"]) + "".join(f" ({one})" for one in details if one not in str(body["message"]))


def _number(options: Mapping[str, Any], name: str, default: float, least: float) -> float:
    value = options.get(name, default)
    if not (isinstance(value, int | float) and least <= value <= 10**6):
        raise InputError(f"--backend-option {name} must be a number from {least:g} to a million, not {value!r}.")
    return value
