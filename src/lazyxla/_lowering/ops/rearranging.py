"""Joining and rearranging: ops that copy elements to places known in advance."""

from collections.abc import Sequence

import jax.numpy as jnp
from jax import Array, lax

from lazyxla._lowering.axes import positions
from lazyxla._lowering.context import Context, saturated
from lazyxla._lowering.dtypes import cast
from lazyxla._lowering.registry import lowering


@lowering("cat")
def cat(ctx: Context, tensors: Sequence[Array], dim: int) -> Array:
    # An empty vector may join tensors of any rank.
    return lax.concatenate([cast(x, ctx.out.dtype) for x in tensors if x.size != 0], dim % ctx.out.ndim)


@lowering("stack", "_stack")
def stack(ctx: Context, tensors: Sequence[Array], dim: int) -> Array:
    return cat(ctx, [lax.expand_dims(x, [dim]) for x in tensors], dim)


@lowering("flip")
def flip(ctx: Context, x: Array, dims: Sequence[int]) -> Array:
    return jnp.flip(x, dims) if x.ndim else x


@lowering("roll")
def roll(ctx: Context, x: Array, shifts: Sequence[int], dims: Sequence[int]) -> Array:
    return jnp.roll(x, shifts, dims or None)


@lowering("repeat")
def repeat(ctx: Context, x: Array, repeats: Sequence[int]) -> Array:
    return jnp.tile(x, repeats)


def _diagonal_numbers(shape: Sequence[int], diagonal: Array) -> tuple[Array, Array]:
    """Which diagonal each element of a matrix is on, and `diagonal` in the same dtype."""
    numbers = positions(shape[-2:], 1) - positions(shape[-2:], 0)
    return numbers, saturated(diagonal) if numbers.dtype == jnp.int32 else cast(diagonal, jnp.int64)


@lowering("tril", checked=("diagonal",))
def tril(ctx: Context, x: Array, diagonal: Array) -> Array:
    return jnp.where(lax.le(*_diagonal_numbers(x.shape, diagonal)), x, jnp.zeros_like(x))


@lowering("triu", checked=("diagonal",))
def triu(ctx: Context, x: Array, diagonal: Array) -> Array:
    return jnp.where(lax.ge(*_diagonal_numbers(x.shape, diagonal)), x, jnp.zeros_like(x))


def _regroup(ctx: Context, x: Array, factors: Sequence[int], order: Sequence[int]) -> Array:
    """Splits the trailing axes into `factors`, permutes those, and merges them into the result's shape."""
    return x.reshape(-1, *factors).transpose(0, *(axis + 1 for axis in order)).reshape(ctx.out.shape)


@lowering("pixel_shuffle")
def pixel_shuffle(ctx: Context, x: Array, factor: int) -> Array:
    return _regroup(ctx, x, (factor, factor, *x.shape[-2:]), (2, 0, 3, 1))


@lowering("pixel_unshuffle")
def pixel_unshuffle(ctx: Context, x: Array, factor: int) -> Array:
    height, width = ctx.out.shape[-2:]
    return _regroup(ctx, x, (height, factor, width, factor), (1, 3, 0, 2))


@lowering("channel_shuffle")
def channel_shuffle(ctx: Context, x: Array, groups: int) -> Array:
    return x.reshape(x.shape[0], groups, x.shape[1] // groups, -1).swapaxes(1, 2).reshape(x.shape)
