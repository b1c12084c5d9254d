"""Obeys eager mode and `check_ops`, which stand around each op that is recorded."""

import functools
from collections.abc import Callable
from typing import TypeVar

from lazyxla._engine.engine import engine
from lazyxla._engine.modes import CompareWithCpu
from lazyxla._frontend import checking, eager
from lazyxla._torch_private import OpOverload

Result = TypeVar("Result")


def under_modes(
    op: OpOverload, args: tuple[object, ...], kwargs: dict[str, object], record: Callable[[], Result]
) -> Result:
    """The result of `record`, which records this call. The mode that was turned on last is the outermost."""
    for mode in engine.modes.active:
        if isinstance(mode, CompareWithCpu):
            record = functools.partial(checking.compare, mode.tolerance, op, args, kwargs, record)
        else:
            record = functools.partial(eager.run_at_once, record)
    return record()
