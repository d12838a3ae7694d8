"""The server that --upstream names."""

from typing import TYPE_CHECKING

from cftokens.base.errors import InputError
from cftokens.options.names import LoadOptions
from cftokens.options.urls import checked_url, is_url, key_for

if TYPE_CHECKING:
    from cftokens.backends.remote.connection import Connection


def upstream_at(url: str | None, load: LoadOptions) -> "Connection | None":
    """It gets its own key, by the rules of any server, and never a client's."""
    if url is None:
        return None
    from cftokens.backends.remote.connection import Connection  # OpenAI's client takes a second to import

    if not is_url(url) or "#" in url:
        raise InputError("--upstream takes a server's base URL, as in http://localhost:8080/v1.")
    url = checked_url(url)
    return Connection(url, key_for(url, load.api_key_env or {}), {})
