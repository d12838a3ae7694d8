"""What keeps others out. Any page in the user's browser, and any user of the machine, can send requests to loopback."""

import secrets

from starlette.datastructures import Headers, QueryParams
from starlette.responses import JSONResponse
from starlette.types import ASGIApp, Receive, Scope, Send

from cftokens.server.loopback import is_from_another_site, names_loopback

MAX_REQUEST_BYTES = 256 * 1024


class Guard:
    def __init__(self, app: ASGIApp, token: str) -> None:
        self._app = app
        self._token = token

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        respond = _refusal(scope["path"], Headers(scope=scope)) or self._without_token(scope) or self._app
        await respond(scope, receive, send)

    def _without_token(self, scope: Scope) -> JSONResponse | None:
        """The page and its scripts hold nothing of the user's. A cookie would also go to other users' ports."""
        if scope["path"] == "/" or scope["path"].startswith("/static/"):
            return None
        given = QueryParams(scope["query_string"]).get("token", "")
        if secrets.compare_digest(given.encode(), self._token.encode()):
            return None
        return failure(403, "The explorer needs its token. Open the whole address that it printed.")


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
