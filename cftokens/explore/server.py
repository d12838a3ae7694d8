"""Starting the explorer. FastAPI and uvicorn are an extra, so they are looked for before they are imported."""

import importlib.util
import os
import socket
import sys
from collections.abc import Sequence
from typing import Any

from cftokens.core.errors import Error, InputError
from cftokens.explore.allowed_models import AllowedModels

HOST = "127.0.0.1"


def serve(models: list[str], port: int, traces: Sequence[str] = (), **options: Any) -> None:
    """Serve the explorer on loopback until Ctrl-C. It loads `models`, or else those of `traces`, and no others."""
    for package in ("fastapi", "uvicorn"):
        if not importlib.util.find_spec(package):
            raise Error(f'The explorer needs {package}, which is not installed. Run pip install ".[explore]".')
    from cftokens.explore.app import ExplorerServer
    from cftokens.explore.sources import Sources

    sources = Sources(traces)
    allowed = AllowedModels(
        models or [trace.model.label for trace in sources.firsts if not trace.model.in_memory], options
    )
    server, opened = ExplorerServer(allowed, sources), [sources.open(name, allowed) for name in sources.named]
    with listen(port) as listener:
        address = f"http://{HOST}:{listener.getsockname()[1]}" + "".join(f"/#{id}" for id in opened[:1])
        print(f"The explorer is at {address} (Ctrl-C stops it)", file=sys.stderr, flush=True)
        server.run([listener])


def listen(port: int) -> socket.socket:
    if not (isinstance(port, int) and 0 <= port <= 65535):
        raise InputError(f"--port must be a whole number from 0 to 65535, not {port!r}.")
    try:
        return socket.create_server((HOST, port))
    except OSError as error:
        cause = os.strerror(error.errno or 0)
        raise Error(f"Cannot listen on port {port}: {cause}. Choose another --port, or 0 for a free one.") from None
