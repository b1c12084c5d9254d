"""Subscripts with tensors (`x[i]`, `x[i] = v`), flat indices, and masks."""

from collections.abc import Sequence

import jax.numpy as jnp
from jax import Array, lax

from lazyxla._lowering.algorithms.subscripts import (
    WHOLE,
    Subscript,
    checked_index,
    is_mask,
    on_axis,
    read_along,
    read_at,
    reduce_at,
    skip_if_failed,
    write_at,
)
from lazyxla._lowering.axes import array_and_axis, position_dtype
from lazyxla._lowering.context import Context
from lazyxla._lowering.dtypes import cast
from lazyxla._lowering.registry import Unsupported, lowering

Indices = Sequence[Array | None]


def _subscript(ctx: Context, x: Array, indices: Indices) -> Subscript:
    if any(index is not None and is_mask(index) for index in indices):
        raise Unsupported("how many elements a mask selects depends on its values")
    return tuple(
        WHOLE if index is None else checked_index(ctx, index, size, IndexError, wrap=True)
        for index, size in zip(indices, x.shape)
    )


@lowering("index.Tensor", "_unsafe_index.Tensor")
def index_tensor(ctx: Context, x: Array, indices: Indices) -> Array:
    return read_at(x, _subscript(ctx, x, indices))


def _put_where(x: Array, axis: int, mask: Array, values: Array, accumulate: bool) -> Array:
    """`index_put` with one mask that starts at `axis`, and the same values for each place that it selects."""
    shape = (1,) * (x.ndim - mask.ndim + 1 - values.ndim) + values.shape
    if shape[axis] != 1:
        raise Unsupported("the number of values must match the mask's")
    values = values.reshape(shape[:axis] + (1,) * mask.ndim + shape[axis + 1 :])
    mask = cast(mask, jnp.bool_).reshape(mask.shape + (1,) * (x.ndim - axis - mask.ndim))
    return jnp.where(mask, x + values if accumulate else values, x)


@lowering("index_put", "_index_put_impl", "_index_put_impl_", "_unsafe_index_put", skips_itself=True)
def index_put(ctx: Context, x: Array, indices: Indices, values: Array, accumulate: bool, unsafe: bool = False) -> Array:
    values = cast(values, x.dtype)
    (axis, first), *others = [(axis, index) for axis, index in enumerate(indices) if index is not None]
    if is_mask(first) and not others:
        mask = first if ctx.stop is None else cast(first, jnp.bool_) & ~ctx.stop
        return _put_where(x, axis, mask, values, accumulate)
    if not all(index.size != 0 for index in indices if index is not None):
        return x
    at = skip_if_failed(ctx, x, _subscript(ctx, x, indices))
    return reduce_at(x, at, values, "sum") if accumulate else write_at(ctx, x, at, values)


@lowering("index_select")
def index_select(ctx: Context, x: Array, dim: int, index: Array) -> Array:
    x, axis = array_and_axis(x, dim)
    # The CPU has a kernel of its own for dimension 1, with another exception.
    index = checked_index(ctx, index.ravel(), x.shape[axis], RuntimeError if axis == 1 else IndexError)
    return read_at(x, on_axis(axis, index)).reshape(ctx.out.shape)


@lowering("gather")
def gather(ctx: Context, x: Array, dim: int, index: Array, sparse_grad: bool) -> Array:
    x, axis = array_and_axis(x, dim)
    index = checked_index(ctx, jnp.atleast_1d(index), x.shape[axis], RuntimeError)
    covered = tuple(WHOLE if other == axis else slice(size) for other, size in enumerate(index.shape))
    return read_along(x[covered], index, axis).reshape(ctx.out.shape)


@lowering("take")
def take(ctx: Context, x: Array, index: Array) -> Array:
    return index_tensor(ctx, x.ravel(), [index])


@lowering("put", skips_itself=True)
def put(ctx: Context, x: Array, index: Array, source: Array, accumulate: bool) -> Array:
    return index_put(ctx, x.ravel(), [index.ravel()], source.ravel(), accumulate).reshape(x.shape)


def _ranks(mask: Array) -> Array:
    """For each true element of a flat mask, how many come before it."""
    return lax.cumsum(mask.astype(position_dtype(mask.size))) - 1


def _compact(values: Array, mask: Array, result: Array) -> Array:
    """Overwrites the start of `result` with the `values` that a flat mask selects, as far as they fit."""
    return result.at[jnp.where(mask, _ranks(mask), result.shape[0])].set(values, mode="drop")


@lowering("masked_scatter")
def masked_scatter(ctx: Context, x: Array, mask: Array, source: Array, real_count: int | Array | None = None) -> Array:
    """`real_count` is for a flat source that is padded."""
    mask = jnp.broadcast_to(mask, ctx.out.shape)
    ranks = _ranks(mask.ravel())
    needed = ranks[-1] + 1
    message = f"{ctx.name}: the mask selects {{value}} elements, but the source has only {{size}}"
    available = source.size if real_count is None else real_count
    ctx.check(needed > available, needed, RuntimeError, message, available)
    if source.size == 0:
        return x
    return jnp.where(mask, read_at(source.ravel(), (jnp.clip(ranks, 0, source.size - 1),)).reshape(mask.shape), x)


@lowering("masked_scatter_backward")
def masked_scatter_backward(ctx: Context, grad: Array, mask: Array, sizes: Sequence[int]) -> Array:
    grad, mask = jnp.broadcast_arrays(grad, mask)
    return _compact(grad.ravel(), mask.ravel(), jnp.zeros(ctx.out.size, grad.dtype)).reshape(sizes)


@lowering("nonzero_static")
def nonzero_static(ctx: Context, x: Array, size: int, fill_value: int) -> Array:
    if x.size == 0:
        return jnp.asarray(fill_value)
    flat = jnp.arange(x.size, dtype=position_dtype(x.size))
    found = _compact(flat, cast(x, jnp.bool_).ravel(), jnp.full(size, -1, flat.dtype))
    coordinates = jnp.stack(jnp.unravel_index(found, x.shape), axis=1).astype(jnp.int64)
    return jnp.where(found[:, None] < 0, fill_value, coordinates)
