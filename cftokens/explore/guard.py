"""What keeps other sites out. Any page in the user's browser can send requests to loopback."""

import re

from starlette.datastructures import Headers
from starlette.responses import JSONResponse
from starlette.types import ASGIApp, Receive, Scope, Send

MAX_REQUEST_BYTES = 256 * 1024
# Any port will do, since a tunnel may change it.
_LOOPBACK = re.compile(r"(127\.0\.0\.1|localhost)(:\d+)?")


class Guard:
    def __init__(self, app: ASGIApp) -> None:
        self._app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        respond = _refusal(scope["path"], Headers(scope=scope)) or self._app
        await respond(scope, receive, send)


def failure(status: int, message: str) -> JSONResponse:
    return JSONResponse({"message": message}, status)


def _refusal(path: str, headers: Headers) -> JSONResponse | None:
    host = headers.get("host", "")
    if not _LOOPBACK.fullmatch(host):
        return failure(403, "The explorer answers on loopback only. Open the address that it printed.")
    foreign = path != "/" and headers.get("sec-fetch-site") in ("cross-site", "same-site")
    if foreign or headers.get("origin") not in (None, f"http://{host}"):
        return failure(403, "The explorer answers its own page only. Open the address that it printed.")
    if "transfer-encoding" in headers:
        return failure(411, "The request does not say how long it is. Send a Content-Length.")
    if int(headers.get("content-length", 0)) > MAX_REQUEST_BYTES:
        return failure(413, f"The request is over {MAX_REQUEST_BYTES // 1024} KB. Shorten the text.")
    return None
