"""What must be there before a server starts: its packages, and its port."""

import importlib.util
import os
import socket

from cftokens.base.errors import Error, InputError
from cftokens.server.loopback import LOOPBACK


def check_installed(user: str, extra: str) -> None:
    """FastAPI and uvicorn are an extra, so they are looked for before they are imported."""
    for package in ("fastapi", "uvicorn"):
        if not importlib.util.find_spec(package):
            raise Error(f'{user} needs {package}, which is not installed. Run pip install ".[{extra}]".')


def listen(port: int, host: str = LOOPBACK) -> socket.socket:
    if not (isinstance(port, int) and 0 <= port <= 65535):
        raise InputError(f"--port must be a whole number from 0 to 65535, not {port!r}.")
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        listener = socket.create_server((host, port), family=family)
    except OSError as error:
        cause = os.strerror(error.errno) if error.errno and error.errno > 0 else "the host is unknown"
        if host != LOOPBACK:
            raise Error(f"Cannot listen on {host}, port {port}: {cause}. Check --host and --port.") from None
        raise Error(f"Cannot listen on port {port}: {cause}. Choose another --port, or 0 for a free one.") from None
    # Connections inherit this. Without it, the body of a reply waits 40 ms for its headers to be acknowledged.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener
