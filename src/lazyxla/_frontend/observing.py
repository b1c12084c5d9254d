"""Lets eager mode and `check_ops` stand around each op that is recorded."""

import functools
from collections.abc import Callable
from typing import Any

from lazyxla._torch_private import OpOverload

#: Gets an op, its arguments, and a function that records the call, whose result it must return.
Observer = Callable[[OpOverload, tuple[Any, ...], dict[str, Any], Callable[[], Any]], Any]

observers: list[Observer] = []


def observe(observer: Observer, enabled: bool) -> None:
    observers[:] = [other for other in observers if other is not observer] + ([observer] if enabled else [])


def observed(op: OpOverload, args: tuple[Any, ...], kwargs: dict[str, Any], record: Callable[[], Any]) -> Any:
    """The result of `record`, which records this call, with the observers around it."""
    for observer in observers:
        record = functools.partial(observer, op, args, kwargs, record)
    return record()
