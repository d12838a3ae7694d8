"""Telling that memory has run out, which each device reports in its own words."""

import contextlib
import gc
from collections.abc import Iterator

import torch

from cftokens.base.errors import OutOfMemory, brief

_SIGNS = ("out of memory", "allocate memory", "not enough memory", "bad_alloc", "alloc_failed")


@contextlib.contextmanager
def explaining_memory(remedy: str = "Try a shorter text, or a smaller or :4bit model.") -> Iterator[None]:
    try:
        yield
    except (MemoryError, RuntimeError) as error:
        is_typed = isinstance(error, MemoryError | torch.OutOfMemoryError)
        if not is_typed and not any(sign in str(error).lower() for sign in _SIGNS):
            raise
        raise OutOfMemory(f"Out of memory ({brief(error)[:80]}). {remedy}") from None


def release_memory() -> None:
    """Free what nobody uses any more. A model's parts refer to each other, so dropping it is not enough."""
    gc.collect()
    torch.cuda.empty_cache()
