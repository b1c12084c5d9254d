"""A loop over the rows of tensors, compiled once."""

from collections.abc import Callable
from typing import Any

import lazyxla


def scan(
    fn: Callable[[Any, Any], tuple[Any, Any]], init: Any, xs: Any, partition_fn: Any = None, is_fn_pure: bool = False
) -> tuple[Any, Any]:
    """`partition_fn` chooses what to keep for the gradient, and cannot matter: each pass is always computed again."""
    return lazyxla.scan(fn, init, xs, pure=is_fn_pure)
