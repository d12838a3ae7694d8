"""The routes, and the HTTP server that runs them."""

import asyncio
import re
import socket
import weakref
from collections import defaultdict
from collections.abc import Callable
from functools import partial
from typing import Any

import orjson
import uvicorn
from fastapi import APIRouter, FastAPI, Request
from fastapi.responses import Response, StreamingResponse
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect
from starlette.types import Receive, Scope, Send

from cftokens.base.background import in_background
from cftokens.base.errors import Error
from cftokens.server.api import chat_answers, messages_answers
from cftokens.server.api.answers import Service
from cftokens.server.api.bodies import json_object
from cftokens.server.api.calls import as_retry
from cftokens.server.api.guard import Guard
from cftokens.server.api.protocols import Completions, Conversations, Exchange, Messages, Responses
from cftokens.server.api.refusals import Refusal

MAX_BODY_BYTES = 4 * 1024 * 1024
#: Longer than OpenAI's client keeps a connection, so that it never reuses one that we are closing.
_KEEP_ALIVE_SECONDS = 120

_OWN_ROUTES = ("chat/completions", "completions", "responses", "messages")
#: No part of it leads out of the upstream's base URL.
_PLAIN_ROUTE = re.compile(r"(?:\w[\w.:-]*/)*\w[\w.:-]*")

routes = APIRouter()


class ApiServer(uvicorn.Server):
    """`service_for` says who answers a request. `prefix` stands before /v1, and may hold parameters of the path."""

    def __init__(
        self, service_for: Callable[[Request], Service], guard: Guard, stop_work: Callable[[], None], prefix: str = ""
    ) -> None:
        self._stop_work = stop_work
        app = FastAPI(openapi_url=None, exception_handlers={Error: _refuse, HTTPException: _refuse_route})
        app.state.service_for = service_for
        app.state.guard = guard
        app.state.conversations = weakref.WeakKeyDictionary()
        app.include_router(routes, prefix=f"{prefix}/v1")
        config = uvicorn.Config(
            app,
            log_config=None,  # or uvicorn would set up the logging of a caller's whole process
            log_level="error",
            access_log=False,
            lifespan="off",
            ws="none",
            timeout_keep_alive=_KEEP_ALIVE_SECONDS,
            timeout_graceful_shutdown=5,
        )
        super().__init__(config)

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        await asyncio.to_thread(self._stop_work)  # uvicorn waits for open responses
        await super().shutdown(sockets)


@routes.get("/models")
async def list_models(request: Request) -> Response:
    service = _service(request)
    models = [chat_answers.model(name, service.coupling_of(name)) for name in service.model_names()]
    return _json({"object": "list", "data": models})


@routes.get("/models/{name:path}")
async def show_model(name: str, request: Request) -> Response:
    service = _service(request)
    name = chosen_model(name, service.model_names())
    return _json(chat_answers.model(name, service.coupling_of(name)))


@routes.post("/chat/completions")
async def complete_chat(request: Request) -> Response:
    return _Answering(_service(request), partial(Completions, is_chat=True))


@routes.post("/completions")
async def complete_text(request: Request) -> Response:
    return _Answering(_service(request), partial(Completions, is_chat=False))


@routes.post("/responses")
async def respond(request: Request) -> Response:
    return _remembering(request, Responses)


@routes.post("/messages")
async def write_message(request: Request) -> Response:
    return _remembering(request, Messages)


@routes.api_route("/{route:path}", methods=["GET", "POST", "DELETE"])
async def pass_upstream(route: str, request: Request) -> Response:
    service = _service(request)
    if service.upstream is None or route.strip("/") in _OWN_ROUTES or not _PLAIN_ROUTE.fullmatch(route):
        refusal = _no_route(f"{request.method} /v1/{route}")
        if request.method == "POST":  # a client may look around with GET, and do without
            service.note_refusal(refusal)
        raise refusal
    content = request.headers.get("content-type", "application/json"), await _body(request)
    status, kind, data = await asyncio.wrap_future(
        in_background(partial(service.upstream.forward, request.method, f"/{route}", request.url.query, *content))
    )
    return Response(data, status, media_type=kind)


def chosen_model(name: str | None, names: list[str]) -> str:
    """With one model, any name means that model."""
    if len(names) == 1:
        return names[0]
    if name is None or name not in names:
        message = f"`model` must be one of {', '.join(names)}. A request cannot load another."
        raise Refusal(404, message, "model", "model_not_found")
    return name


class _Answering(Response):
    """A response that reads its call and answers it, unless the client hangs up first."""

    def __init__(self, service: Service, read: Callable[[dict[str, Any]], Exchange]) -> None:
        super().__init__()
        self._service = service
        self._read = read

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        request = Request(scope, receive)
        try:
            data = await _body(request)
        except ClientDisconnect:
            return
        except Refusal as refusal:
            await self._refusal(request, refusal)(scope, receive, send)
            return
        answering = asyncio.ensure_future(self._answer(request, data, send))
        hang_up = asyncio.ensure_future(receive())  # the body has been read, so nothing else can come
        try:
            await asyncio.wait([answering, hang_up], return_when=asyncio.FIRST_COMPLETED)
        finally:
            answering.cancel()
            hang_up.cancel()

    async def _answer(self, request: Request, data: bytes, send: Send) -> None:
        try:
            exchange = self._read(json_object(data))
            call = as_retry(exchange.call, request.headers.get("x-stainless-retry-count", ""))
            async with self._service.answering(call) as answer:
                if call.streams:
                    stream = StreamingResponse(exchange.lines(answer), media_type="text/event-stream")
                    await stream.stream_response(send)
                    return
                response = _json(await exchange.whole(answer))
        except Exception as error:
            response = self._refusal(request, Refusal.of(error))
        await response(request.scope, request.receive, send)

    def _refusal(self, request: Request, refusal: Refusal) -> Response:
        self._service.note_refusal(refusal)
        return _error(request, refusal)


def _remembering(request: Request, protocol: type[Responses] | type[Messages]) -> Response:
    """Each service has conversations of its own in each protocol. They go when it does."""
    service = _service(request)
    conversations = request.app.state.conversations.setdefault(service, defaultdict(Conversations))
    return _Answering(service, partial(protocol, conversations=conversations[protocol]))


def _service(request: Request) -> Service:
    request.app.state.guard.check(request.headers)
    return request.app.state.service_for(request)


async def _body(request: Request) -> bytes:
    data = bytearray()
    async for part in request.stream():
        data += part
        if len(data) > MAX_BODY_BYTES:
            raise Refusal(413, f"The request is over {MAX_BODY_BYTES // 2**20} MB. Shorten it.")
    return bytes(data)


def _json(data: Any, status: int = 200) -> Response:
    return Response(orjson.dumps(data), status, media_type="application/json")


def _error(request: Request, refusal: Refusal) -> Response:
    is_anthropics = "/v1/messages" in request.url.path
    return _json(messages_answers.error_body(refusal) if is_anthropics else refusal.body(), refusal.status)


async def _refuse(request: Request, error: Exception) -> Response:
    return _error(request, Refusal.of(error))


async def _refuse_route(request: Request, error: HTTPException) -> Response:
    return _error(request, _no_route(f"{request.method} {request.url.path}"))


def _no_route(route: str) -> Refusal:
    own = ", ".join(f"POST /v1/{name}" for name in _OWN_ROUTES)
    return Refusal(
        404,
        f"There is no route {route[:100]}. The server has {own} and GET /v1/models. To pass others on, such as"
        " embeddings, start cftokens with --upstream URL.",
    )
