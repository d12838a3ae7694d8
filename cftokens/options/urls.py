"""A server's URL as a model's name, and the keys that go with it."""

import os
import re
from collections.abc import Mapping
from typing import Any
from urllib.parse import urlsplit, urlunsplit

from cftokens.base.errors import InputError

_OPENAI = "https://api.openai.com/v1"
_USUAL_PORTS = {"http": 80, "https": 443}
_KEY_FORM = "--api-key-env takes HOST=VARIABLE, as in example.com=EXAMPLE_KEY. Give the variable's name, not the key."


def is_url(text: object) -> bool:
    return isinstance(text, str) and text.lstrip().lower().startswith(("http://", "https://"))


def checked_url(text: str) -> str:
    """The URL in one spelling, with any #MODEL. A refusal does not quote it, since it may hold a secret."""
    try:
        parts = urlsplit(text.strip())
        has_host = bool(parts.hostname) and parts.port != 0
    except ValueError:
        has_host = False
    address = text.strip().partition("#")[0]
    if "@" in address or "?" in address:
        raise InputError(
            "A server's URL cannot hold a user, a password or a query, since it is stored with every text."
            " Put the key in an environment variable, and name that with --api-key-env HOST=VARIABLE."
        )
    if not (has_host and address.isprintable()) or " " in address:
        raise InputError("A server's URL needs a host, and any port as a number, as in http://localhost:8080/v1.")
    path = re.sub(r"(/chat)?/completions$", "", parts.path.rstrip("/"))
    return urlunsplit((parts.scheme, parts.netloc.lower(), path, "", parts.fragment))


def origin_of(url: str) -> tuple[str, str | None, int | None]:
    """The scheme, the host and the port."""
    parts = urlsplit(url)
    return parts.scheme, parts.hostname, parts.port or _USUAL_PORTS.get(parts.scheme)


def key_variables(given: Any) -> dict[str, str]:
    """By host, from a dict or from texts of the form HOST=VARIABLE."""
    if isinstance(given, Mapping):
        pairs = list(given.items())
    else:
        pairs = [str(text).partition("=")[::2] for text in (given if isinstance(given, list | tuple) else [given])]
    for host, variable in pairs:
        is_host = isinstance(host, str) and re.fullmatch(r"([\w.-]+|\[[\w:.]+\])(:\d{1,5})?", host)
        if not (is_host and isinstance(variable, str) and variable.isidentifier()):
            raise InputError(_KEY_FORM)
    return {host.lower(): variable for host, variable in pairs}


def key_for(url: str, variables: Mapping[str, str]) -> str | None:
    """OPENAI_API_KEY goes only to OpenAI's own host, and to that of OPENAI_BASE_URL."""
    scheme, _, _ = origin = origin_of(url)
    host = next((host for host in variables if origin_of(f"{scheme}://{host}") == origin), None)
    if host is None and not is_openai(url):
        return None
    key = os.environ.get(variables[host] if host else "OPENAI_API_KEY", "").strip()
    if host and not key:
        raise InputError(f"The variable that --api-key-env names for {host} is not set. Export the key in it.")
    if not re.fullmatch(r"[!-~]*", key):
        raise InputError(f"The key for {urlsplit(url).netloc} holds a space or an odd character. Copy it again.")
    return key or None


def is_openai(url: str) -> bool:
    """Whether OpenAI's own environment variables are meant for this server."""
    return origin_of(url) in (origin_of(_OPENAI), origin_of(os.environ.get("OPENAI_BASE_URL", _OPENAI)))
