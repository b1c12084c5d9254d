"""Writing along one dimension: element by element (`scatter*`) or slice by slice (`index_*`)."""

import jax.numpy as jnp
from jax import Array, lax

from lazyxla._lowering.algorithms.subscripts import (
    Subscript,
    checked_index,
    identity_of,
    on_axis,
    reduce_at,
    skip_if_failed,
    write_at,
)
from lazyxla._lowering.axes import array_and_axis, positions
from lazyxla._lowering.context import Context
from lazyxla._lowering.dtypes import cast, is_inexact, widen
from lazyxla._lowering.registry import lowering


def _update(ctx: Context, x: Array, at: Subscript, values: Array, reduction: str | None, include_self: bool) -> Array:
    """Writes `values`, or reduces them into `x`. Places that `at` does not name keep their value."""
    at = skip_if_failed(ctx, x, at)
    if reduction is None:
        return write_at(ctx, x, at, values).reshape(ctx.out.shape)
    start = x if include_self else write_at(ctx, x, at, identity_of(reduction, x.dtype))
    result = reduce_at(start, at, values, reduction)
    if reduction == "mean":
        count = jnp.maximum(reduce_at(jnp.full(x.shape, include_self, jnp.int32), at, 1, "sum"), 1)
        result = result / count.astype(result.dtype) if is_inexact(x.dtype) else result // count
    return result.reshape(ctx.out.shape)


@lowering(
    "scatter.src", "scatter.value", "scatter.reduce", "scatter.value_reduce", "scatter_reduce.two", skips_itself=True
)
def scatter(
    ctx: Context, x: Array, dim: int, index: Array, src: Array, reduction: str | None = None, include_self: bool = True
) -> Array:
    if index.size == 0:
        return x
    x, axis = array_and_axis(x, dim)
    index = checked_index(ctx, jnp.atleast_1d(index), x.shape[axis], RuntimeError)
    src = cast(src, x.dtype)
    if src.ndim:
        src = lax.slice(src, (0,) * src.ndim, index.shape)
    at = tuple(index if other == axis else positions(index.shape, other) for other in range(x.ndim))
    return _update(ctx, x, at, src, reduction, include_self)


@lowering("scatter_add", skips_itself=True)
def scatter_add(ctx: Context, x: Array, dim: int, index: Array, src: Array) -> Array:
    return scatter(ctx, x, dim, index, src, "sum")


@lowering("index_copy", "index_reduce", skips_itself=True)
def index_update(
    ctx: Context,
    x: Array,
    dim: int,
    index: Array,
    src: Array,
    reduction: str | None = None,
    include_self: bool = True,
    error: type[Exception] = IndexError,
) -> Array:
    x, axis = array_and_axis(x, dim)
    at = on_axis(axis, checked_index(ctx, index.ravel(), x.shape[axis], error))
    return _update(ctx, x, at, src, reduction, include_self)


@lowering("index_add", skips_itself=True)
def index_add(ctx: Context, x: Array, dim: int, index: Array, src: Array, alpha: Array) -> Array:
    # In these cases the CPU calls `scatter_add`, and so raises its exception.
    scatters = x.ndim > 1 and dim % x.ndim in (0, x.ndim - 1) and index.dtype == jnp.int64
    src = widen(src)
    scaled = src * cast(alpha, src.dtype)
    return index_update(ctx, x, dim, index, scaled, "sum", error=RuntimeError if scatters else IndexError)


@lowering("index_fill.int_Scalar", "index_fill.int_Tensor", skips_itself=True)
def index_fill(ctx: Context, x: Array, dim: int, index: Array, value: Array) -> Array:
    x, axis = array_and_axis(x, dim)
    at = on_axis(axis, checked_index(ctx, index.ravel(), x.shape[axis], IndexError, wrap=True))
    return write_at(ctx, x, skip_if_failed(ctx, x, at), value).reshape(ctx.out.shape)
