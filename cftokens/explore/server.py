"""Starting the explorer. FastAPI and uvicorn are an extra, so they are looked for before they are imported."""

import sys
from collections.abc import Sequence
from typing import Any

from cftokens.explore.allowed_models import AllowedModels
from cftokens.server.listening import check_installed, listen
from cftokens.server.loopback import LOOPBACK


def serve(models: list[str], port: int, traces: Sequence[str] = (), **options: Any) -> None:
    """Serve the explorer on loopback until Ctrl-C. It loads `models`, or else those of `traces`, and no others."""
    check_installed("The explorer", "explore")
    from cftokens.explore.app import ExplorerServer
    from cftokens.explore.sources import Sources

    sources = Sources(traces)
    own_models = list(dict.fromkeys(model.unsteered_label for model in sources.models if not model.in_memory))
    allowed = AllowedModels(models or own_models, options)
    server = ExplorerServer(allowed, sources)
    opened = [sources.open(name, allowed) for name in sources.named]
    with listen(port) as listener:
        address = f"http://{LOOPBACK}:{listener.getsockname()[1]}/?token={server.token}"
        if opened:
            address += f"#{opened[0]}"
        elif traces:
            address += "&open"  # the page begins with the list of their rows and calls
        print(f"The explorer is at {address} (Ctrl-C stops it)", file=sys.stderr, flush=True)
        server.run([listener])
