"""Starting the server. All that can be refused is refused before a model loads."""

import contextlib
import ipaddress
import sys
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any

from cftokens.base.errors import InputError
from cftokens.base.option import check_count
from cftokens.options.option_set import OptionSet
from cftokens.options.settings import BATCH_SIZE, Settings
from cftokens.server.listening import check_installed, listen
from cftokens.server.loopback import LOOPBACK
from cftokens.server.upstream import upstream_at

if TYPE_CHECKING:
    from cftokens.server.api.routes import ApiServer


def serve(
    models: Sequence[str], host: str = LOOPBACK, port: int = 8000, api_key: str | None = None, **more: Any
) -> None:
    """Serve until Ctrl-C. `more` is for `api_server`."""
    check_installed("The server", "serve")
    is_on_loopback = _is_loopback(host)
    if api_key is not None and not api_key.strip():
        raise InputError("--api-key is empty. Give a long random text.")
    if not is_on_loopback and api_key is None:
        raise InputError(f"Others could reach the server on {host or 'every address'}, so it needs an --api-key.")
    with listen(port, host) as listener, api_server(models, is_on_loopback, api_key, **more) as server:
        shown_host = f"[{host}]" if ":" in host else host
        address = f"http://{shown_host}:{listener.getsockname()[1]}/v1"
        print(f"Serving {', '.join(models)} at {address} (Ctrl-C stops it)", file=sys.stderr, flush=True)
        server.run([listener])


@contextlib.contextmanager
def api_server(
    models: Sequence[Any],
    is_on_loopback: bool = True,
    api_key: str | None = None,
    *,
    stores: bool = True,
    batch_size: int = BATCH_SIZE,
    upstream: str | None = None,
    **options: Any,
) -> Iterator["ApiServer"]:
    """A server with its models loaded, ready to run. `options` are the defaults for requests."""
    from cftokens.engine.arm import RIVALS
    from cftokens.engine.session import session
    from cftokens.engine.worker import Engine
    from cftokens.server.api.guard import Guard
    from cftokens.server.api.routes import ApiServer
    from cftokens.server.api.served_model import ServedModel
    from cftokens.server.service import ModelService

    check_count(batch_size, "batch_size")
    setup = session.setup(OptionSet.parse(options, Settings))
    others = upstream_at(upstream, setup.load)
    for model in models:
        session.check(model, setup)
    served = {}
    for model in models:
        loaded = session.pool.get(model, setup.load, role=None)
        # Only a stored trace has use for the tokens that lost.
        served[loaded.info.unsteered_label] = ServedModel(session, loaded, setup, RIVALS if stores else 1)
    with Engine(batch_size) as engine:
        service = ModelService(engine, served, options.get("seed"), stores, others)
        yield ApiServer(lambda _: service, Guard(is_on_loopback, api_key), engine.close)


def _is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"
