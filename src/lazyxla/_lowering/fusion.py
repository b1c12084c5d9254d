"""Control over what XLA fuses."""

from collections.abc import Callable
from typing import TypeVar

import jax
import jax.numpy as jnp
from jax import Array
from jax.experimental.layout import Layout, with_layout_constraint
from jax.experimental.xla_metadata import set_xla_metadata
from jax.extend.core import JaxprEqn

from lazyxla._lowering.context import Context

Results = TypeVar("Results")

#: Below this many elements, one more kernel costs more than a slow loop does.
_LARGE = 1 << 18
#: XLA:CPU gives a reduction of this many elements to its library YNNPACK, along with the elementwise ops around it.
LEAST_LIBRARY_REDUCTION = 4096
#: The attribute that tells XLA:CPU to leave a call alone.
_NOT_INLINED = {"inlineable": "false"}


def unfused(ctx: Context, function: Callable[[Array], Results], x: Array, size: int | None = None) -> Results:
    """`function(x)`, as a call that XLA:CPU does not inline if the work is large. `size` defaults to `x.size`.

    XLA:CPU drops barriers before it fuses, but leaves such a call alone, which has three uses:

    - A transpose or a mask stays apart from a reshape. Fused, the two become a slow scalar loop with divisions.
    - What a gradient recomputes is neither shared with the forward pass nor computed early, so it holds no memory
      between the two.
    - The results appear together. An optimizer can then overwrite a weight without a copy, since whatever else reads
      the weight is known to be done.
    """
    # XLA:CPU does not keep the partitioner's collectives inside a call in order with the others, and they deadlock.
    if ctx.platform != "cpu" or ctx.options.is_partitioned or (x.size if size is None else size) < _LARGE:
        return function(x)

    @jax.jit
    def call(x: Array) -> Results:
        return jax.tree.map(_in_row_major_order, function(x))

    # As a context manager, `set_xla_metadata` would also mark every call inside the function.
    return set_xla_metadata(call(x), **_NOT_INLINED)


def marks_unfused_result(equation: JaxprEqn) -> bool:
    """Whether `equation` marks a result of `unfused`. Such a result is in memory before any op reads it."""
    return any(item in equation.params.get("xla_metadata_kvs", ()) for item in _NOT_INLINED.items())


def computed_once(flag: Array) -> Array:
    """`flag`, behind a square root. XLA copies arithmetic into every kernel that uses it, unless it seems costly."""
    return jnp.sqrt(flag.astype(jnp.float32)) > 0


def _in_row_major_order(x: Array) -> Array:
    """Otherwise a transpose leaves a call as the layout of its result, and is fused with what follows after all."""
    return with_layout_constraint(x, Layout(tuple(range(x.ndim)))) if x.ndim > 1 else x
