"""A loop over the rows of tensors, compiled once."""

from collections.abc import Callable
from typing import Any

import lazyxla


def scan(
    fn: Callable[[Any, Any], tuple[Any, Any]], init: Any, xs: Any, partition_fn: object = None, is_fn_pure: bool = False
) -> tuple[Any, Any]:
    """`lazyxla.scan`. `partition_fn` cannot matter, because the gradient always computes each pass again."""
    return lazyxla.scan(fn, init, xs, pure=is_fn_pure)
