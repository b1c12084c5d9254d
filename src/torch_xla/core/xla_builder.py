"""JAX functions in the graph."""

from collections.abc import Callable, Sequence
from typing import Any

import lazyxla
from torch_xla import _left_out

__getattr__ = _left_out.attributes_of(__name__)


def call_jax(
    jax_func: Callable[..., Any], args: Sequence[Any], kwargs: dict[str, Any] | None = None, name: str | None = None
) -> Any:
    """Puts a JAX function into the graph, with arrays for tensors. See `lazyxla.call_jax`."""
    return lazyxla.call_jax(jax_func, args, kwargs, name)
