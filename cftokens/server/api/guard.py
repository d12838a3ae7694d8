"""Who may call the routes."""

import hmac
from dataclasses import dataclass

from starlette.datastructures import Headers

from cftokens.server.api.refusals import Refusal
from cftokens.server.loopback import is_from_another_site, names_loopback


@dataclass(frozen=True)
class Guard:
    is_on_loopback: bool = True
    api_key: str | None = None

    def check(self, headers: Headers) -> None:
        if self.is_on_loopback and not names_loopback(headers):
            raise Refusal(403, "The server answers on loopback only. Use the address that it printed.")
        if self.is_on_loopback and is_from_another_site(headers):
            raise Refusal(403, "The server does not answer web pages. Call it from a program.")
        if self.api_key is not None and not self._has_key(headers):
            message = "The API key is missing or wrong. Send the server's --api-key as a bearer token."
            raise Refusal(401, message, code="invalid_api_key")

    def _has_key(self, headers: Headers) -> bool:
        scheme, _, key = headers.get("authorization", "").partition(" ")
        if "x-api-key" in headers:  # where Anthropic's clients put it
            scheme, key = "bearer", headers["x-api-key"]
        is_right = hmac.compare_digest(key.strip().encode("latin-1"), (self.api_key or "").encode())
        return scheme.lower() == "bearer" and is_right
