"""Control over what XLA fuses."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array, lax

from lazyxla._lowering.context import Context

#: Below this many elements, one more kernel costs more than a slow loop does.
_LARGE = 1 << 18


def alone(ctx: Context, function: Callable[[Array], Array], x: Array) -> Array:
    """`function(x)`, as a kernel that XLA:CPU fuses with nothing.

    A transpose or a mask that is fused with a reshape becomes a scalar loop with divisions, several times slower
    than the two apart. XLA:CPU drops barriers before it fuses, but never fuses across a conditional.
    """
    if ctx.platform != "cpu" or x.size < _LARGE:
        return function(x)
    result = jax.eval_shape(function, x)
    return lax.cond(lax.optimization_barrier(True), function, lambda _: jnp.zeros(result.shape, result.dtype), x)
