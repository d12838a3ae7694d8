"""Tells type checkers that a function returns a `DryRun` only when it is given `dry_run=True`."""

from collections.abc import Callable
from typing import Any, Literal, ParamSpec, Protocol, TypeVar, cast, overload

from cftokens.runs.dry_run import DryRun

P = ParamSpec("P")
R = TypeVar("R", covariant=True)


class WithDryRun(Protocol[P, R]):
    @overload
    def __call__(self, *arguments: Any, dry_run: Literal[True], **options: Any) -> DryRun: ...
    @overload
    def __call__(self, *arguments: P.args, **options: P.kwargs) -> R: ...


def with_dry_run(function: Callable[P, R | DryRun]) -> WithDryRun[P, R]:
    return cast(Any, function)
