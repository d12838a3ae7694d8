"""Errors in OpenAI's form."""

from concurrent.futures import CancelledError
from typing import Any

from cftokens.base.errors import Error, InputError, brief
from cftokens.base.spelling import as_keyword, spelled
from cftokens.options.settings import Settings

_TYPES = {401: "authentication_error", 403: "permission_error", 429: "rate_limit_error"}
#: The parameters that go by another name than their option.
_PARAMETERS = {"max_new_tokens": "max_tokens", "schema": "response_format", "chat_options": "chat_template_kwargs"}


class Refusal(Error):
    """A request that gets an HTTP status other than 200. `param` names the parameter that is at fault."""

    def __init__(self, status: int, message: str, param: str | None = None, code: str | None = None) -> None:
        super().__init__(message)
        self.status = status
        self.param = param
        self.code = code

    @classmethod
    def of(cls, error: Exception) -> "Refusal":
        if isinstance(error, Refusal):
            return error
        if isinstance(error, InputError):
            return cls(400, spelled(error.message, _as_parameter))
        if isinstance(error, CancelledError):
            return cls(503, "The server is shutting down. Ask again once it is back.")
        if isinstance(error, Error):
            return cls(500, error.message)
        return cls(500, f"{type(error).__name__}: {brief(error)}.")

    def body(self) -> dict[str, Any]:
        usual_type = "server_error" if self.status >= 500 else "invalid_request_error"
        kind = _TYPES.get(self.status, usual_type)
        return {"error": {"message": self.message, "type": kind, "param": self.param, "code": self.code}}


def _as_parameter(name: str, value: str) -> str | None:
    if name == "raw":
        return "/v1/completions"
    if name in _PARAMETERS or name in Settings.declared():
        return as_keyword(_PARAMETERS.get(name, name), value)
    return None
