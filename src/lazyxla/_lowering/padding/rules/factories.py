"""Tensors made from numbers alone. Most begin with the same elements whatever their size."""

import jax.numpy as jnp
from jax import Array, lax

from lazyxla._lowering.ops import window_functions
from lazyxla._lowering.padding.call import PaddedCall
from lazyxla._lowering.padding.moving import taken
from lazyxla._lowering.padding.table import padding_rule
from lazyxla._lowering.padding.values import real


@padding_rule("arange", "range")
@padding_rule("eye", varying=("n", "m"))
@padding_rule("zeros", "ones", "full", "new_zeros", "new_ones", "new_full", varying=("size",))
def at_bounds(call: PaddedCall) -> Array:
    return call.run()


@padding_rule("linspace", "logspace", varying=("steps",))
def evenly_spaced(call: PaddedCall) -> Array:
    return call.run_knowing(real_steps=real(call["steps"]))


@padding_rule(*(f"{name}_window" for name in window_functions.SHAPES), varying=("window_length",))
def window(call: PaddedCall) -> Array:
    return call.run_knowing(real_length=real(call["window_length"]))


@padding_rule("tril_indices", "triu_indices", varying=("row", "col", "offset"))
def triangle_indices(call: PaddedCall) -> Array:
    """The number of rows need not have a bound, but no more of them have elements than the result has."""
    columns, offset = real(call["col"]), real(call["offset"])
    position = lax.iota(jnp.int64, call.out.array.shape[1])
    is_lower = call.name == "tril_indices"
    rows = position + (jnp.maximum(-offset, 0) if is_lower else 0)
    starts = 0 if is_lower else jnp.clip(rows + offset, 0, columns)
    stops = jnp.clip(rows + offset + 1, 0, columns) if is_lower else jnp.full_like(rows, columns)
    ends = jnp.cumsum(stops - starts)
    run = jnp.searchsorted(ends, position, side="right")
    return jnp.stack([taken(rows, 0, run), position + taken(stops - ends, 0, run)])
