"""Writing into a slice, row or diagonal of a copy, which is also the gradient of taking that view."""

from collections.abc import Sequence

import jax.numpy as jnp
from jax import Array, lax

from lazyxla._lowering.axes import other_axes, pad_axis, positions
from lazyxla._lowering.context import Context
from lazyxla._lowering.dtypes import cast, opmath
from lazyxla._lowering.fusion import unfused
from lazyxla._lowering.registry import Unsupported, lowering


@lowering("slice_scatter", checked=("start", "end"))
def slice_scatter(
    ctx: Context, x: Array, source: Array, dim: int, start: Array | None, end: Array | None, step: int
) -> Array:
    """The shape of `source` says where the slice ends, so its bounds may move without a new program."""
    if source.size == 0:
        return x
    source, axis = cast(source, x.dtype), dim % x.ndim
    start = cast(0 if start is None else start, jnp.int64)
    start = jnp.maximum(jnp.where(start < 0, start + x.shape[axis], start), 0)
    if step > 1 and source.shape[axis] != 1:
        source = pad_axis(source, axis, 0, 0, between=step - 1)
        skipped = lax.dynamic_slice_in_dim(x, start, source.shape[axis], axis)
        source = jnp.where(positions(source.shape, axis) % step == 0, source, skipped)
    return lax.dynamic_update_slice_in_dim(x, source, start, axis)


@lowering("slice_backward", checked=("start", "end"))
def slice_backward(
    ctx: Context, grad: Array, sizes: Sequence[int], dim: int, start: Array, end: Array, step: int
) -> Array:
    if grad.ndim != len(sizes) or any(grad.shape[axis] != sizes[axis] for axis in other_axes(grad, dim)):
        raise Unsupported("a gradient that is broadcast over the slice")

    def among_zeros(grad: Array) -> Array:
        return slice_scatter(ctx, jnp.zeros_like(ctx.out), grad, dim, start, end, step)

    if grad.dtype == opmath(grad.dtype):
        return among_zeros(grad)
    # Fused with the roundings around it, the padding of a narrow float is a scalar loop that takes ten times as long.
    return unfused(ctx, among_zeros, grad, 10 * ctx.out.size)


@lowering("select_scatter", checked=("index",))
def select_scatter(ctx: Context, x: Array, source: Array, dim: int, index: int | Array) -> Array:
    axis = dim % x.ndim
    row = jnp.broadcast_to(cast(source, x.dtype), x.shape[:axis] + x.shape[axis + 1 :])
    return lax.dynamic_update_index_in_dim(x, row, index, axis)


@lowering("select_backward", checked=("index",))
def select_backward(ctx: Context, grad: Array, sizes: Sequence[int], dim: int, index: Array) -> Array:
    return select_scatter(ctx, jnp.zeros_like(ctx.out), grad, dim, index)


@lowering("diagonal_scatter")
def diagonal_scatter(ctx: Context, x: Array, source: Array, offset: int, dim1: int, dim2: int) -> Array:
    if source.size == 0:
        return x
    x = jnp.moveaxis(x, (dim1, dim2), (-2, -1))
    first_row = max(-offset, 0)
    by_row = pad_axis(cast(source, x.dtype), -1, first_row, x.shape[-2] - first_row - source.shape[-1])
    on_diagonal = positions(x.shape, -1) - positions(x.shape, -2) == offset
    return jnp.moveaxis(jnp.where(on_diagonal, by_row[..., None], x), (-2, -1), (dim1, dim2))


@lowering("diag_embed")
def diag_embed(ctx: Context, x: Array, offset: int, dim1: int, dim2: int) -> Array:
    return diagonal_scatter(ctx, jnp.zeros_like(ctx.out), x, offset, dim1, dim2)


@lowering("diagonal_backward")
def diagonal_backward(ctx: Context, grad: Array, sizes: Sequence[int], offset: int, dim1: int, dim2: int) -> Array:
    return diag_embed(ctx, grad, offset, dim1, dim2)
