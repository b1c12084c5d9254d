"""Running sums, products and extremes."""

import jax.numpy as jnp
from jax import Array, lax
from jax.typing import DTypeLike

from lazyxla._lowering.algorithms.ordering import order_key
from lazyxla._lowering.algorithms.subscripts import read_along
from lazyxla._lowering.axes import array_and_axis, positions
from lazyxla._lowering.context import Context
from lazyxla._lowering.dtypes import cast, is_complex, is_float, is_inexact, widen
from lazyxla._lowering.registry import Unsupported, lowering


@lowering("cumsum")
def cumsum(ctx: Context, x: Array, dim: int, dtype: DTypeLike | None) -> Array:
    x, axis = array_and_axis(widen(cast(x, ctx.out.dtype)), dim)
    return lax.cumsum(x, axis).reshape(ctx.out.shape)


@lowering("cumprod")
def cumprod(ctx: Context, x: Array, dim: int, dtype: DTypeLike | None) -> Array:
    x, axis = array_and_axis(widen(cast(x, ctx.out.dtype)), dim)
    if is_inexact(x.dtype):
        # XLA multiplies in a tree, so finite factors after a zero could overflow and turn it into NaN.
        after_zero = lax.cummax((x == 0).astype(jnp.int8), axis) > 0
        x = jnp.where(after_zero & jnp.isfinite(x), jnp.sign(x), x)
    return lax.cumprod(x, axis).reshape(ctx.out.shape)


@lowering("logcumsumexp", "_logcumsumexp")
def logcumsumexp(ctx: Context, x: Array, dim: int) -> Array:
    if is_complex(x.dtype):
        raise Unsupported("the branch of a complex logarithm depends on the order of the sum")
    x, axis = array_and_axis(widen(x), dim)
    return lax.cumlogsumexp(x, axis).reshape(ctx.out.shape)


def _running_extreme(ctx: Context, x: Array, dim: int, largest: bool) -> tuple[Array, Array]:
    """The extreme so far and its latest position, where NaN beats every number."""
    x, axis = array_and_axis(x, dim)
    key = order_key(x, descending=not largest)
    if is_float(x.dtype):
        key = jnp.where(jnp.isnan(x), jnp.iinfo(key.dtype).max, key)
    position = lax.cummax(jnp.where(key == lax.cummax(key, axis), positions(x.shape, axis), 0), axis)
    return read_along(x, position, axis).reshape(ctx.out.shape), position.reshape(ctx.out.shape)


@lowering("cummax")
def cummax(ctx: Context, x: Array, dim: int) -> tuple[Array, Array]:
    return _running_extreme(ctx, x, dim, largest=True)


@lowering("cummin")
def cummin(ctx: Context, x: Array, dim: int) -> tuple[Array, Array]:
    return _running_extreme(ctx, x, dim, largest=False)
