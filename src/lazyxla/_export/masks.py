"""Selections by a mask, whose size depends on the data. The device reads that size, and an export cannot."""

from collections.abc import Sequence
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from lazyxla._export.forms import form
from lazyxla._lowering.algorithms.subscripts import is_mask
from lazyxla._lowering.axes import assume_shape
from lazyxla._lowering.context import Context
from lazyxla._lowering.dtypes import cast
from lazyxla._lowering.ops import indexing


class Rows(NamedTuple):
    """The result of `nonzero`: padded to its bound, with the number of rows that are real."""

    padded: Array
    real: Array


def nonzero(x: Array) -> Rows:
    flags = (x != 0).reshape(x.size)
    places = jnp.argsort(~flags, stable=True)
    columns: list[Array] = []
    for size in reversed(x.shape):
        places, column = jnp.divmod(places, jnp.asarray(size))
        columns.insert(0, column)
    return Rows(jnp.stack(columns, 1) if columns else jnp.zeros((1, 0), jnp.int64), flags.sum())


@form("index_put")
def index_put(ctx: Context, x: Array, indices: Sequence[Array | None], values: Array, accumulate: bool) -> Array:
    """Also takes one mask with a value for each place that it selects."""
    (axis, mask), *others = [(axis, index) for axis, index in enumerate(indices) if index is not None]
    after = x.shape[axis + mask.ndim :]
    count = values.shape[-len(after) - 1] if values.ndim > len(after) else 1
    if others or not is_mask(mask):
        return indexing.index_put(ctx, x, indices, values, accumulate)
    mask = assume_shape(ctx, mask, x.shape[axis : axis + mask.ndim])
    if count == 1:
        return indexing.index_put(ctx, x, [*[None] * axis, mask], values, accumulate)
    flags = cast(mask, jnp.bool_).reshape(mask.size)
    ctx.fail_if((flags.sum() != jnp.asarray(count)) & (jnp.asarray(count) != 1), [], RuntimeError, str)
    if count == 0:
        return x
    values = jnp.broadcast_to(cast(values, x.dtype), (*x.shape[:axis], count, *after))
    spread = jnp.take(values, lax.cumsum(flags.astype(jnp.int64)) - 1, axis, mode="clip").reshape(x.shape)
    return jnp.where(flags.reshape(mask.shape + (1,) * len(after)), x + spread if accumulate else spread, x)
