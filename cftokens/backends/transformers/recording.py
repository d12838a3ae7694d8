"""Noting what a model's layers give, so that the same passes can be made again without computing them."""

import contextlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import nn
from torch.utils._pytree import tree_map_only
from transformers import cache_utils


@dataclass
class _Call:
    """All that one layer did in one pass."""

    output: Any = None
    #: The arguments of its calls to the cache's `update`.
    cache_updates: list[tuple[tuple, dict[str, Any]]] = field(default_factory=list)


class Recording:
    def __init__(self, blocks: nn.ModuleList) -> None:
        self._blocks = list(blocks)
        self._calls: list[list[_Call]] = [[] for _ in blocks]

    @contextlib.contextmanager
    def taking(self) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            for block, calls in zip(self._blocks, self._calls, strict=True):
                stack.enter_context(forward_replaced(block, _recorder(block.forward, calls)))
            yield

    @contextlib.contextmanager
    def replaying(self, layers: int) -> Iterator[None]:
        """The first `layers` layers compute nothing. They repeat what they did, pass after pass."""
        with contextlib.ExitStack() as stack:
            for block, calls in zip(self._blocks[:layers], self._calls, strict=False):
                stack.enter_context(forward_replaced(block, _player(iter(calls))))
            yield


def forward_replaced(module: nn.Module, forward: Callable[..., Any]) -> contextlib.AbstractContextManager:
    return _attribute_set(module, "forward", forward)


@contextlib.contextmanager
def _attribute_set(owner: Any, name: str, value: Any) -> Iterator[None]:
    """Sets it on the object itself, which leaves the class alone."""
    before = vars(owner).get(name)
    vars(owner)[name] = value
    try:
        yield
    finally:
        if before is None:
            del vars(owner)[name]
        else:
            vars(owner)[name] = before


def _recorder(forward: Callable[..., Any], calls: list[_Call]) -> Callable[..., Any]:
    def record(*arguments: Any, **keywords: Any) -> Any:
        call = _Call()
        cache = _cache_among(arguments, keywords)
        with contextlib.ExitStack() as stack:
            if cache is not None:
                stack.enter_context(_attribute_set(cache, "update", _noting(cache.update, call)))
            output = forward(*arguments, **keywords)
        call.output = _copied(output)
        calls.append(call)
        return output

    return record


def _noting(update: Callable[..., Any], call: _Call) -> Callable[..., Any]:
    def noted(*arguments: Any, **keywords: Any) -> Any:
        call.cache_updates.append((_copied(arguments), keywords))
        return update(*arguments, **keywords)

    return noted


def _player(calls: Iterator[_Call]) -> Callable[..., Any]:
    def play(*arguments: Any, **keywords: Any) -> Any:
        call = next(calls)
        for update_arguments, update_keywords in call.cache_updates:
            _cache_among(arguments, keywords).update(*update_arguments, **update_keywords)
        return _copied(call.output)

    return play


def _cache_among(arguments: tuple, keywords: dict[str, Any]) -> Any:
    return next((one for one in (*arguments, *keywords.values()) if isinstance(one, cache_utils.Cache)), None)


def _copied(value: Any) -> Any:
    """A later layer may write into its input. And a view would keep the whole of a larger tensor alive."""
    return tree_map_only(torch.Tensor, torch.clone, value)
