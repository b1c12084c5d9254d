"""Control over what XLA fuses."""

from collections.abc import Callable
from typing import TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.experimental.layout import Layout, with_layout_constraint
from jax.experimental.xla_metadata import set_xla_metadata
from jax.extend.core import JaxprEqn

from lazyxla._lowering.axes import surely_at_most
from lazyxla._lowering.context import Context
from lazyxla._lowering.options import CompileOptions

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
    is_large = surely_at_most(_LARGE, x.size if size is None else size)
    # XLA:CPU does not keep the partitioner's collectives inside a call in order with the others, and they deadlock.
    if ctx.platform != "cpu" or ctx.options.is_partitioned or not is_large:
        return function(x)

    @jax.jit
    def call(x: Array) -> Results:
        return jax.tree.map(in_row_major_order, function(x))

    # As a context manager, `set_xla_metadata` would also mark every call inside the function.
    return set_xla_metadata(call(x), **_NOT_INLINED)


def marks_unfused_result(equation: JaxprEqn) -> bool:
    """Whether `equation` marks a result of `unfused`. Such a result is in memory before any op reads it."""
    return any(item in equation.params.get("xla_metadata_kvs", ()) for item in _NOT_INLINED.items())


def computed_once(flag: Array) -> Array:
    """`flag`, behind a square root. XLA copies arithmetic into every kernel that uses it, unless it seems costly."""
    return jnp.sqrt(flag.astype(jnp.float32)) > 0


@jax.jit
def not_repeated(x: Array) -> Array:
    """`x`, a real float, in a form that XLA:CPU computes in one kernel and does not repeat in each that reads it.

    XLA repeats no division, which it takes to be costly. LLVM later sees that the divisor is 1, and drops it.
    """
    return x / lax.optimization_barrier(jnp.ones(x.shape, x.dtype))


def element(options: CompileOptions, row: Array, index: int) -> Array:
    """`row[index]`, in a form that lets the kernels which read different elements share their code.

    XLA:CPU compiles equal kernels once, but copies a constant index into each kernel that reads the element. Every
    layer with a number of its own, such as a norm's `eps`, would be compiled apart. An array of indices stays outside.
    """
    if options.platform != "cpu":
        return lax.index_in_dim(row, index, keepdims=False)
    # XLA would turn two equal entries, or a pair that starts at 0, back into a formula.
    return _element_at_last(row, np.array([index + 1, index], np.uint32))


@jax.jit
def _element_at_last(row: Array, indices: Array) -> Array:
    return lax.dynamic_index_in_dim(row, lax.optimization_barrier(indices)[1], keepdims=False)


def in_row_major_order(x: Array) -> Array:
    """Otherwise a transpose leaves a call as the layout of its result, and is fused with what follows after all."""
    return with_layout_constraint(x, Layout(tuple(range(x.ndim)))) if x.ndim > 1 else x
