"""Reading and writing an array at indices that only the program knows. XLA would clamp a bad index in silence."""

import math
from collections.abc import Sequence

import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike, DTypeLike

from lazyxla._lowering.axes import Ints, position_dtype, positions, surely_at_most
from lazyxla._lowering.context import Context, saturated
from lazyxla._lowering.dtypes import cast, is_inexact, widen

#: A NumPy subscript of whole slices and of arrays that are in bounds.
Subscript = tuple[slice | Array, ...]

WHOLE = slice(None)


def is_mask(index: Array) -> bool:
    """Whether PyTorch takes this index for a mask, and not for positions."""
    return index.dtype in (jnp.bool_, jnp.uint8)


def as_index(ctx: Context, index: Array, size: int) -> Array:
    """`index` in the dtype in which to compare it with `size`. A TPU emulates int64, so it narrows the index first."""
    is_narrow = ctx.platform == "tpu" and position_dtype(size + 1) == jnp.int32
    return saturated(index) if is_narrow else cast(index, jnp.int64)


def checked_index(ctx: Context, index: Array, size: int, error: type[Exception], *, wrap: bool = False) -> Array:
    """`index` within [0, size). If it was not, a later read raises `error`. With `wrap` it may count from the end."""
    index = as_index(ctx, index, size)
    padded = next(ctx.padded_indices) if ctx.padded_indices else None
    limit = padded.size if padded else size
    limit = cast(limit, index.dtype) if isinstance(limit, Array) else limit
    bad = (index < (-limit if wrap else 0)) | (index >= limit)
    message = f"{ctx.name}: index {{value}} is out of bounds for a dimension of size {{size}}"
    ctx.check(bad & padded.is_real.reshape(index.shape) if padded else bad, index, error, message, limit)
    if wrap:
        index = jnp.where(index < 0, index + limit, index)
    index = jnp.where(bad, 0, index)
    if padded:
        index = jnp.where(padded.is_real.reshape(index.shape), index, padded.fill)
    return index.astype(position_dtype(size))


def on_axis(axis: int, index: Array) -> Subscript:
    """The subscript that takes all of the axes before `axis`: `[:, :, index]` for axis 2."""
    return (*[WHOLE] * axis, index)


def skip_if_failed(ctx: Context, x: Array, at: Subscript) -> Subscript:
    """`at`, moved past the end of `x` if a check has failed, so that a write at `at` leaves `x` unchanged."""
    if ctx.stop is None:
        return at
    axis, index = next((axis, index) for axis, index in enumerate(at) if not isinstance(index, slice))
    return (*at[:axis], jnp.where(ctx.has_failed(), x.shape[axis], index), *at[axis + 1 :])


def read_at(x: Array, at: Subscript) -> Array:
    """`x[at]`, for a subscript that is in bounds."""
    return x.at[at].get(mode="promise_in_bounds", wrap_negative_indices=False)


def read_or_zero(x: Array, at: Subscript | Array) -> Array:
    """`x[at]`, with zeros for the places past the end. `reduce_at` skips the same places."""
    return x.at[at].get(mode="fill", fill_value=0, wrap_negative_indices=False)


def read_along(x: Array, index: Array, axis: int) -> Array:
    """`torch.gather`, for an `index` that is in bounds."""
    return jnp.take_along_axis(x, index, axis, mode="promise_in_bounds", wrap_negative_indices=False)


def write_at(ctx: Context, x: Array, at: Subscript, values: ArrayLike) -> Array:
    """`x` with `values` at `at`. Of several writes to one place, the last wins."""
    values = cast(values, x.dtype)
    # XLA:CPU applies updates in order; the other platforms race.
    if ctx.platform != "cpu" and not surely_at_most(values.size, 1):
        at = _without_overwritten(x, at)
    return x.at[at].set(values, mode="drop", wrap_negative_indices=False)


def _without_overwritten(x: Array, at: Subscript) -> Subscript:
    """Sends each write that a later one replaces out of bounds."""
    indices = {axis: index for axis, index in enumerate(at) if not isinstance(index, slice)}
    shape = jnp.broadcast_shapes(*(index.shape for index in indices.values()))
    count = math.prod(shape)
    if surely_at_most(count, 1):
        return at
    places = tuple(indices.values())
    turn = jnp.arange(count, dtype=position_dtype(count)).reshape(shape)
    last_turn = reduce_at(jnp.zeros([x.shape[axis] for axis in indices], turn.dtype), places, turn, "amax")
    axis = min(indices)
    return (*at[:axis], jnp.where(read_at(last_turn, places) == turn, indices[axis], x.shape[axis]), *at[axis + 1 :])


#: PyTorch's other names for the four reductions below. A mean starts as a sum.
_ALIASES = {"add": "sum", "mean": "sum", "multiply": "prod", "max": "amax", "min": "amin"}
_COMBINERS = {"sum": "add", "prod": "multiply", "amax": "max", "amin": "min"}
_BOOLEAN_COMBINERS = _COMBINERS | {"sum": "max", "prod": "min"}


def reduce_at(x: Array, at: Subscript, values: ArrayLike, reduction: str) -> Array:
    """`x` with `values` reduced into it at `at`: `x[at] += values` for "sum". Places past the end are skipped.

    The result has the dtype that PyTorch computes in.
    """
    x = widen(x)
    method = (_BOOLEAN_COMBINERS if x.dtype == jnp.bool_ else _COMBINERS)[_ALIASES.get(reduction, reduction)]
    return getattr(x.at[at], method)(cast(values, x.dtype), mode="drop", wrap_negative_indices=False)


def identity_of(reduction: str, dtype: DTypeLike) -> Array:
    """The value that changes nothing in a `reduction`, such as 0 for "sum" and minus infinity for "amax"."""
    reduction = _ALIASES.get(reduction, reduction)
    if reduction in ("sum", "prod") or dtype == jnp.bool_:
        return jnp.asarray(reduction in ("prod", "amin"), dtype)
    lowest, highest = (-jnp.inf, jnp.inf) if is_inexact(dtype) else (jnp.iinfo(dtype).min, jnp.iinfo(dtype).max)
    return jnp.asarray(lowest if reduction == "amax" else highest, dtype)


def segment_ids(starts: Array, size: int) -> Array:
    """The segment of each of `size` elements, for each row of `starts`: [-1, 0, 0, 1] for starts [1, 3] and size 4."""
    rows = tuple(positions(starts.shape, axis) for axis in range(starts.ndim - 1))
    opened = jnp.zeros((*starts.shape[:-1], size), position_dtype(starts.shape[-1]))
    return lax.cumsum(reduce_at(opened, (*rows, starts), 1, "sum"), starts.ndim - 1) - 1


def strided_positions(shape: Ints, strides: Sequence[int | Array], offset: Array) -> Array:
    """The position in its storage of each element of a strided view."""
    return sum((lax.broadcasted_iota(jnp.int64, shape, dim) * stride for dim, stride in enumerate(strides)), offset)
