"""The versions that a trace records."""

import contextlib
import functools
import importlib.metadata


@functools.cache
def versions() -> dict[str, str]:
    found = {}
    for name in ("cftokens", "torch", "transformers", "tokenizers", "bitsandbytes"):
        with contextlib.suppress(importlib.metadata.PackageNotFoundError):
            found[name] = importlib.metadata.version(name)
    return found
