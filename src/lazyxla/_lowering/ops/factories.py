"""Tensors made from numbers alone: constants, ranges and index patterns."""

import jax.numpy as jnp
import numpy as np
from jax import Array, ShapeDtypeStruct, lax
from jax.core import max_dim
from jax.typing import ArrayLike

from lazyxla._lowering.context import Context
from lazyxla._lowering.dtypes import cast, is_complex, is_inexact, opmath
from lazyxla._lowering.elementwise import exact_divide, rounded_to
from lazyxla._lowering.registry import lowering

# Sizes and tensor options are already reflected in `ctx.out`, so most of these take them as `*options`.


def filled(ctx: Context, value: ArrayLike) -> Array:
    return jnp.broadcast_to(cast(value, ctx.out.dtype), ctx.out.shape)


@lowering("zeros")
@lowering("zero_", "zeros_like", "new_zeros", like=("self",))
def zeros(ctx: Context, *options: object) -> Array:
    return filled(ctx, 0)


@lowering("ones")
@lowering("ones_like", "new_ones", like=("self",))
def ones(ctx: Context, *options: object) -> Array:
    return filled(ctx, 1)


@lowering("full")
@lowering("fill.Scalar", "fill_.Scalar", "fill_.Tensor", "full_like", like=("self",))
def full(ctx: Context, size_or_template: object, value: Array, *options: object) -> Array:
    return filled(ctx, value)


@lowering("new_full", like=("self",))
def new_full(ctx: Context, template: ShapeDtypeStruct, size: list[int], value: Array, *options: object) -> Array:
    return filled(ctx, value)


@lowering("scalar_tensor")
def scalar_tensor(ctx: Context, value: Array, *options: object) -> Array:
    return filled(ctx, value)


@lowering("eye", "eye.m")
def eye(ctx: Context, *options: object) -> Array:
    rows, columns = ctx.out.shape
    return jnp.eye(rows, columns, dtype=ctx.out.dtype)


# Ranges


@lowering("arange.start_step", "range.step", checked=("start", "end", "step"))
def arange(ctx: Context, start: ArrayLike, end: Array, step: ArrayLike, *options: object) -> Array:
    # The CPU accumulates in 64 bits, except for the half types.
    fractional = is_inexact(ctx.out.dtype) and is_inexact(jnp.result_type(start, step))
    float_dtype = jnp.float32 if ctx.out.dtype.itemsize < 4 else jnp.float64
    dtype = float_dtype if fractional else jnp.int64
    return cast(start, dtype) + cast(step, dtype) * lax.iota(dtype, ctx.out.size)


@lowering("arange.start", "range", checked=("start", "end"))
def arange_from(ctx: Context, start: Array, end: Array, *options: object) -> Array:
    return arange(ctx, start, end, 1)


@lowering("arange", checked=("end",))
def arange_to(ctx: Context, end: Array, *options: object) -> Array:
    return arange(ctx, 0, end, 1)


def evenly_spaced(start: Array, end: Array, length: int, real_steps: int | Array | None) -> Array:
    """Counts from the nearer end, so that both ends are exact. `real_steps` is for a result that is padded."""
    if length == 1:
        return start[None]
    steps = length if real_steps is None else real_steps
    at_least = jnp.maximum if isinstance(steps, Array) else max_dim
    step = exact_divide(end - start, cast(at_least(steps - 1, 1), start.dtype))
    index = lax.iota(jnp.int64, length)
    rising, falling = cast(index, start.dtype), cast(steps - 1 - index, start.dtype)
    return jnp.where(index < at_least(steps // 2, 1), start + step * rising, end - step * falling)


_SPACING_OVERLOADS = ("", ".Tensor_Tensor", ".Tensor_Scalar", ".Scalar_Tensor")


@lowering(*(f"linspace{overload}" for overload in _SPACING_OVERLOADS))
def linspace(
    ctx: Context, start: Array, end: Array, steps: int, *options: object, real_steps: Array | None = None
) -> Array:
    dtype = opmath(ctx.out.dtype) if is_inexact(ctx.out.dtype) else jnp.float64
    start, end = (cast(rounded_to(x, ctx.out.dtype), dtype) for x in (start, end))
    return evenly_spaced(start, end, steps, real_steps)


@lowering(*(f"logspace{overload}" for overload in _SPACING_OVERLOADS))
def logspace(
    ctx: Context, start: Array, end: Array, steps: int, base: Array, *options: object, real_steps: Array | None = None
) -> Array:
    dtype = jnp.complex128 if is_complex(ctx.out.dtype) else jnp.float64
    if steps > 1:
        start, end = rounded_to(start, ctx.out.dtype), rounded_to(end, ctx.out.dtype)
    return jnp.power(cast(base, dtype), evenly_spaced(cast(start, dtype), cast(end, dtype), steps, real_steps))


# Index patterns


@lowering("tril_indices")
def tril_indices(ctx: Context, rows: int, columns: int, offset: int, *options: object) -> Array:
    return row_runs(ctx, np.zeros(rows, np.int64), np.clip(np.arange(rows) + offset + 1, 0, columns))


@lowering("triu_indices")
def triu_indices(ctx: Context, rows: int, columns: int, offset: int, *options: object) -> Array:
    return row_runs(ctx, np.clip(np.arange(rows) + offset, 0, columns), np.full(rows, columns))


def row_runs(ctx: Context, starts: np.ndarray, stops: np.ndarray) -> Array:
    """The coordinates of columns `starts[i]` to `stops[i]` of each row `i`."""
    count = ctx.out.shape[1]
    overload = np.cumsum(stops - starts)
    position = lax.iota(jnp.int64, count)
    row = cast(jnp.searchsorted(overload, position, side="right"), jnp.int64)
    return jnp.stack([row, position + jnp.asarray(stops - overload)[row]])
