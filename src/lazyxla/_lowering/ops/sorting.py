"""Sorting, and picking elements by rank. Where PyTorch leaves the order of ties open, the sort is stable."""

import jax.numpy as jnp
from jax import Array, lax

from lazyxla._lowering.algorithms.ordering import argsort, first_true, order_key
from lazyxla._lowering.algorithms.subscripts import identity_of, read_along
from lazyxla._lowering.axes import array_and_axis, positions
from lazyxla._lowering.context import Context
from lazyxla._lowering.dtypes import is_float
from lazyxla._lowering.registry import lowering


def _with_indices(ctx: Context, x: Array, position: Array, axis: int) -> tuple[Array, Array]:
    """The elements of `x` at `position` along `axis`, and those positions, in the result's shape."""
    return read_along(x, position, axis).reshape(ctx.out.shape), position.reshape(ctx.out.shape)


@lowering("sort")
def sort(ctx: Context, x: Array, dim: int, descending: bool) -> tuple[Array, Array]:
    x, axis = array_and_axis(x, dim)
    return _with_indices(ctx, x, argsort(ctx, x, axis, descending), axis)


@lowering("sort.stable")
def sort_stable(ctx: Context, x: Array, stable: bool | None, dim: int, descending: bool) -> tuple[Array, Array]:
    return sort(ctx, x, dim, descending)


@lowering("topk")
def topk(ctx: Context, x: Array, k: int, dim: int, largest: bool, ordered: bool) -> tuple[Array, Array]:
    x, axis = array_and_axis(x, dim)
    if x.ndim != ctx.out.ndim:
        k = 1
    key = order_key(x, descending=not largest)
    if is_float(x.dtype) and key.dtype == jnp.int32:
        # Only float32 has a fast top-k, which orders by sign and magnitude, NaN included.
        key = lax.bitcast_convert_type(jnp.where(key < 0, -key | jnp.iinfo(jnp.int32).min, key), jnp.float32)
    position = lax.top_k(jnp.moveaxis(key, axis, -1), k)[1]
    return _with_indices(ctx, x, jnp.moveaxis(position, -1, axis), axis)


@lowering("kthvalue", checked=("k",))
def kthvalue(ctx: Context, x: Array, k: Array, dim: int, keepdim: bool) -> tuple[Array, Array]:
    x, axis = array_and_axis(x, dim)
    return _with_indices(ctx, x, lax.dynamic_slice_in_dim(argsort(ctx, x, axis), k - 1, 1, axis), axis)


@lowering("median.dim")
def median(ctx: Context, x: Array, dim: int | None, keepdim: bool = False) -> tuple[Array, Array]:
    x, axis = array_and_axis(x, dim)
    middle = lax.index_in_dim(argsort(ctx, x, axis), (x.shape[axis] - 1) // 2, axis)
    nan = jnp.isnan(x)
    return _with_indices(ctx, x, jnp.where(nan.any(axis, keepdims=True), first_true(nan, axis), middle), axis)


@lowering("nanmedian.dim")
def nanmedian(ctx: Context, x: Array, dim: int | None, keepdim: bool = False) -> tuple[Array, Array]:
    x, axis = array_and_axis(x, dim)
    numbers = jnp.sum(~jnp.isnan(x), axis, keepdims=True)
    return _with_indices(ctx, x, read_along(argsort(ctx, x, axis), jnp.maximum(numbers - 1, 0) // 2, axis), axis)


def _median_of_nothing(x: Array) -> Array:
    """NaN, as the CPU converts it to the dtype."""
    if is_float(x.dtype):
        return jnp.asarray(jnp.nan, x.dtype)
    return identity_of("amax" if x.dtype.itemsize >= 4 else "sum", x.dtype)


@lowering("median")
def median_all(ctx: Context, x: Array) -> Array:
    return median(ctx, x, None)[0] if x.size else _median_of_nothing(x)


@lowering("nanmedian")
def nanmedian_all(ctx: Context, x: Array) -> Array:
    return nanmedian(ctx, x, None)[0] if x.size else _median_of_nothing(x)


@lowering("mode")
def mode(ctx: Context, x: Array, dim: int, keepdim: bool, real_size: int | Array | None = None) -> tuple[Array, Array]:
    """The smallest of the commonest values, at its last position. `real_size` is for padding, which must sort last."""
    x, axis = array_and_axis(x, dim)
    order = argsort(ctx, x, axis)
    ascending, rank = read_along(x, order, axis), positions(x.shape, axis)
    run_length = rank - lax.cummax(jnp.where(ascending != jnp.roll(ascending, 1, axis), rank, 0), axis)
    if real_size is not None:
        run_length = jnp.where(rank < real_size, run_length, -1)
    end_of_longest = first_true(run_length == run_length.max(axis, keepdims=True), axis)
    return _with_indices(ctx, x, read_along(order, end_of_longest, axis), axis)
