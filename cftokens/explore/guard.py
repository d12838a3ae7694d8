"""What keeps other sites out. Any page in the user's browser can send requests to loopback."""

from starlette.datastructures import Headers
from starlette.responses import JSONResponse
from starlette.types import ASGIApp, Receive, Scope, Send

from cftokens.web.loopback import is_from_another_site, names_loopback

MAX_REQUEST_BYTES = 256 * 1024


class Guard:
    def __init__(self, app: ASGIApp) -> None:
        self._app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        respond = _refusal(scope["path"], Headers(scope=scope)) or self._app
        await respond(scope, receive, send)


def failure(status: int, message: str) -> JSONResponse:
    return JSONResponse({"message": message}, status)


def _refusal(path: str, headers: Headers) -> JSONResponse | None:
    if not names_loopback(headers):
        return failure(403, "The explorer answers on loopback only. Open the address that it printed.")
    if is_from_another_site(headers, may_be_a_link=path == "/"):
        return failure(403, "The explorer answers its own page only. Open the address that it printed.")
    if "transfer-encoding" in headers:
        return failure(411, "The request does not say how long it is. Send a Content-Length.")
    if int(headers.get("content-length", 0)) > MAX_REQUEST_BYTES:
        return failure(413, f"The request is over {MAX_REQUEST_BYTES // 1024} KB. Shorten the text.")
    return None
