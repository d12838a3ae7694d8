"""The routes, and the HTTP server that runs them."""

import asyncio
import socket
from collections.abc import AsyncIterator, Callable
from typing import Any

import orjson
import uvicorn
from fastapi import APIRouter, FastAPI, Request
from fastapi.responses import Response, StreamingResponse
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect
from starlette.types import Receive, Scope, Send

from cftokens.base.errors import Error
from cftokens.server.api import chat_answers
from cftokens.server.api.answers import Service
from cftokens.server.api.calls import Call, as_retry, chat_call, completion_call
from cftokens.server.api.guard import Guard
from cftokens.server.api.refusals import Refusal

MAX_BODY_BYTES = 4 * 1024 * 1024
#: Longer than OpenAI's client keeps a connection, so that it never reuses one that we are closing.
_KEEP_ALIVE_SECONDS = 120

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
    return _Answering(_service(request), chat_call)


@routes.post("/completions")
async def complete_text(request: Request) -> Response:
    return _Answering(_service(request), completion_call)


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

    def __init__(self, service: Service, read_call: Callable[[bytes], Call]) -> None:
        super().__init__()
        self._service = service
        self._read_call = read_call

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        request = Request(scope, receive)
        try:
            data = await _body(request)
        except ClientDisconnect:
            return
        except Refusal as refusal:
            await self._refusal(refusal)(scope, receive, send)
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
            call = as_retry(self._read_call(data), request.headers.get("x-stainless-retry-count", ""))
            async with self._service.answering(call) as answer:
                if call.streams:
                    lines = _event_lines(chat_answers.chunks(call, answer))
                    await StreamingResponse(lines, media_type="text/event-stream").stream_response(send)
                    return
                response = _json(await chat_answers.whole(call, answer))
        except Exception as error:
            response = self._refusal(Refusal.of(error))
        await response(request.scope, request.receive, send)

    def _refusal(self, refusal: Refusal) -> Response:
        self._service.note_refusal(refusal)
        return _json(refusal.body(), refusal.status)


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


async def _event_lines(chunks: AsyncIterator[dict[str, Any]]) -> AsyncIterator[bytes]:
    """The status has been sent by now, so an error becomes an event."""
    try:
        async for chunk in chunks:
            yield b"data: " + orjson.dumps(chunk) + b"\n\n"
    except Exception as error:
        yield b"data: " + orjson.dumps(Refusal.of(error).body()) + b"\n\n"
    yield b"data: [DONE]\n\n"


def _json(data: Any, status: int = 200) -> Response:
    return Response(orjson.dumps(data), status, media_type="application/json")


async def _refuse(_: Request, error: Exception) -> Response:
    refusal = Refusal.of(error)
    return _json(refusal.body(), refusal.status)


async def _refuse_route(request: Request, error: HTTPException) -> Response:
    message = (
        "There is no such route. The server has POST /v1/chat/completions, POST /v1/completions and GET /v1/models."
        " If your client uses the Responses API, set it to use chat completions."
    )
    return await _refuse(request, Refusal(error.status_code, message))
