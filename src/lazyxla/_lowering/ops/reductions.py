"""Sums, products, extremes, moments and norms."""

import math
from collections.abc import Sequence

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from lazyxla._lowering.algorithms.ordering import first_true
from lazyxla._lowering.axes import Dims, array_and_axis, other_axes, position_dtype, reduced_axes, reduced_count
from lazyxla._lowering.context import Context, Counted
from lazyxla._lowering.dtypes import cast, is_complex, is_float, is_inexact, opmath, widen
from lazyxla._lowering.elementwise import exact_divide_by_scalar
from lazyxla._lowering.registry import lowering


def _squared_magnitude(x: Array) -> Array:
    return jnp.square(x.real) + jnp.square(x.imag) if is_complex(x.dtype) else jnp.square(x)


@lowering("sum.dim_IntList")
def sum_(ctx: Context, x: Array, dims: Dims, keepdim: bool, dtype: np.dtype | None = None) -> Array:
    is_narrow_count = ctx.platform == "tpu" and x.dtype == jnp.bool_ and ctx.out.dtype == jnp.int64
    x = widen(cast(x, position_dtype(x.size) if is_narrow_count else ctx.out.dtype))
    return jnp.sum(x, reduced_axes(x, dims), x.dtype, keepdims=keepdim)


@lowering("sum")
def sum_all(ctx: Context, x: Array, dtype: np.dtype | None) -> Array:
    return sum_(ctx, x, None, False)


@lowering("nansum")
def nansum(ctx: Context, x: Array, dims: Dims, keepdim: bool, dtype: np.dtype | None) -> Array:
    return sum_(ctx, jnp.where(jnp.isnan(x), jnp.zeros_like(x), x), dims, keepdim)


@lowering("count_nonzero", "count_nonzero.dim_IntList")
def count_nonzero(ctx: Context, x: Array, dims: Dims) -> Array:
    return sum_(ctx, cast(x, jnp.bool_), dims, False)


@lowering("trace")
def trace(ctx: Context, x: Array) -> Array:
    return sum_(ctx, jnp.diagonal(x), None, False)


@lowering("prod.dim_int")
def prod(ctx: Context, x: Array, dim: int | None, keepdim: bool, dtype: np.dtype | None = None) -> Array:
    x = widen(cast(x, ctx.out.dtype))
    return jnp.prod(x, reduced_axes(x, dim), x.dtype, keepdims=keepdim)


@lowering("prod")
def prod_all(ctx: Context, x: Array, dtype: np.dtype | None) -> Array:
    return prod(ctx, x, None, False)


@lowering("hash_tensor")
def hash_tensor(ctx: Context, x: Array, dims: Dims, keepdim: bool, mode: int) -> Array:
    """The only mode is the exclusive or of the elements' bits, once widened to 64."""
    bits = lax.bitcast_convert_type(cast(x, jnp.float64 if is_float(x.dtype) else jnp.int64), jnp.uint64)
    return lax.reduce_xor(bits, reduced_axes(x, dims)).reshape(ctx.out.shape)


def _counted(ctx: Context, x: Array, axes: Sequence[int]) -> Counted:
    return ctx.counted or Counted(reduced_count(x, axes))


def _mean(ctx: Context, x: Array, axes: Sequence[int], keepdim: bool) -> Array:
    counted = _counted(ctx, x, axes)
    return exact_divide_by_scalar(counted.sum(x, axes, keepdim), counted.count)


@lowering("mean.dim")
def mean(ctx: Context, x: Array, dims: Dims, keepdim: bool, dtype: np.dtype | None = None) -> Array:
    return _mean(ctx, cast(x, opmath(ctx.out.dtype)), reduced_axes(x, dims), keepdim)


@lowering("mean")
def mean_all(ctx: Context, x: Array, dtype: np.dtype | None) -> Array:
    return mean(ctx, x, None, False)


def _truth_axes(x: Array, dims: Dims) -> tuple[int, ...]:
    """Unlike the other reductions, `any` and `all` reduce nothing over an empty list."""
    return () if isinstance(dims, Sequence) and not dims else reduced_axes(x, dims)


@lowering("any", "any.dim", "any.dims", "_is_any_true")
def any_(ctx: Context, x: Array, dims: Dims = None, keepdim: bool = False) -> Array:
    return jnp.any(cast(x, jnp.bool_), _truth_axes(x, dims), keepdims=keepdim)


@lowering("all", "all.dim", "all.dims", "_is_all_true")
def all_(ctx: Context, x: Array, dims: Dims = None, keepdim: bool = False) -> Array:
    return jnp.all(cast(x, jnp.bool_), _truth_axes(x, dims), keepdims=keepdim)


def _extreme(x: Array, dims: Dims, keepdim: bool, largest: bool) -> Array:
    x, axes = widen(x), reduced_axes(x, dims)
    extreme = (jnp.max if largest else jnp.min)(x, axes, keepdims=keepdim)
    if is_float(x.dtype):
        # XLA:CPU's vectorised extremes drop NaN, and an export for any platform may run there too.
        # A sum of magnitudes is the fastest way to find a NaN.
        return jnp.where(jnp.isnan(jnp.sum(jnp.abs(x), axes, keepdims=keepdim)), jnp.nan, extreme)
    return extreme


@lowering("amax", "max")
def amax(ctx: Context, x: Array, dims: Dims = None, keepdim: bool = False) -> Array:
    return _extreme(x, dims, keepdim, largest=True)


@lowering("amin", "min")
def amin(ctx: Context, x: Array, dims: Dims = None, keepdim: bool = False) -> Array:
    return _extreme(x, dims, keepdim, largest=False)


@lowering("aminmax", "_aminmax", "_aminmax.dim")
def aminmax(ctx: Context, x: Array, dim: int | None = None, keepdim: bool = False) -> tuple[Array, Array]:
    return amin(ctx, x, dim, keepdim), amax(ctx, x, dim, keepdim)


def _first_extreme(ctx: Context, x: Array, dim: int | None, largest: bool) -> tuple[Array, Array]:
    """The extreme and its first position, where NaN beats every number."""
    x, axis = array_and_axis(widen(x), dim)
    extreme = _extreme(x, axis, True, largest)
    if ctx.platform == "cpu":
        # Plain reductions are vectorised on XLA:CPU, and much faster than a reduction over pairs.
        position = first_true((x == extreme) | jnp.isnan(x), axis)
    else:
        position = (lax.argmax if largest else lax.argmin)(x, axis, position_dtype(x.shape[axis]))
    return extreme.reshape(ctx.out.shape), position.reshape(ctx.out.shape)


@lowering("max.dim")
def max_dim(ctx: Context, x: Array, dim: int, keepdim: bool) -> tuple[Array, Array]:
    return _first_extreme(ctx, x, dim, largest=True)


@lowering("min.dim")
def min_dim(ctx: Context, x: Array, dim: int, keepdim: bool) -> tuple[Array, Array]:
    return _first_extreme(ctx, x, dim, largest=False)


@lowering("argmax")
def argmax(ctx: Context, x: Array, dim: int | None, keepdim: bool) -> Array:
    return _first_extreme(ctx, x, dim, largest=True)[1]


@lowering("argmin")
def argmin(ctx: Context, x: Array, dim: int | None, keepdim: bool) -> Array:
    return _first_extreme(ctx, x, dim, largest=False)[1]


@lowering("logsumexp")
def logsumexp(ctx: Context, x: Array, dims: Dims, keepdim: bool) -> Array:
    x, axes = widen(x if is_inexact(x.dtype) else cast(x, ctx.out.dtype)), reduced_axes(x, dims)
    peak = jnp.max(x.real, axes, keepdims=True, initial=-jnp.inf)
    peak = jnp.where(jnp.isfinite(peak), peak, 0)
    return (jnp.log(jnp.sum(jnp.exp(x - peak), axes, keepdims=True)) + peak).reshape(ctx.out.shape)


@lowering("var.correction")
def var(ctx: Context, x: Array, dims: Dims, correction: Array | None, keepdim: bool) -> Array:
    x, axes = widen(x), reduced_axes(x, dims)
    counted = _counted(ctx, x, axes)
    # Measured from its first element, a constant slice has a variance of exactly zero, however its mean rounds.
    x = x - x[tuple(slice(1 if axis in axes else None) for axis in range(x.ndim))]
    squares = _squared_magnitude(x - counted.mean(x, axes, keepdims=True))
    freedom = jnp.maximum(counted.count - (1 if correction is None else correction), 0)
    return exact_divide_by_scalar(counted.sum(squares, axes, keepdim), freedom)


@lowering("std.correction")
def std(ctx: Context, x: Array, dims: Dims, correction: Array | None, keepdim: bool) -> Array:
    return jnp.sqrt(var(ctx, x, dims, correction, keepdim))


@lowering("var_mean.correction")
def var_mean(ctx: Context, x: Array, dims: Dims, correction: Array | None, keepdim: bool) -> tuple[Array, Array]:
    return var(ctx, x, dims, correction, keepdim), _mean(ctx, widen(x), reduced_axes(x, dims), keepdim)


@lowering("std_mean.correction")
def std_mean(ctx: Context, x: Array, dims: Dims, correction: Array | None, keepdim: bool) -> tuple[Array, Array]:
    variance, average = var_mean(ctx, x, dims, correction, keepdim)
    return jnp.sqrt(variance), average


@lowering("linalg__powsum", static=("ord",))
def power_sum(ctx: Context, x: Array, order: float, dims: Dims, keepdim: bool, dtype: np.dtype | None = None) -> Array:
    x = widen(x if dtype is None else cast(x, dtype))
    powers = _squared_magnitude(x) if order == 2 else jnp.abs(x) ** float(order)
    return jnp.sum(powers, reduced_axes(x, dims), keepdims=keepdim)


@lowering("linalg_vector_norm", static=("ord",))
def vector_norm(
    ctx: Context, x: Array, order: float, dims: Dims, keepdim: bool, dtype: np.dtype | None = None
) -> Array:
    x, axes = widen(x if dtype is None else cast(x, dtype)), reduced_axes(x, dims)
    if order == 0:
        return jnp.sum(x != 0, axes, x.real.dtype, keepdims=keepdim)
    # The norm of one element is its magnitude, even if its power overflows.
    if order == 1 or reduced_count(x, axes) == 1:
        return jnp.sum(jnp.abs(x), axes, keepdims=keepdim)
    if math.isinf(order):
        return _extreme(jnp.abs(x), axes, keepdim, largest=order > 0)
    total = power_sum(ctx, x, order, axes, keepdim)
    return jnp.sqrt(total) if order == 2 else total ** (1 / order)


@lowering("norm.Scalar", "norm.ScalarOpt_dim", "norm.ScalarOpt_dim_dtype", static=("p",))
def norm(
    ctx: Context, x: Array, p: float | None, dims: Dims = None, keepdim: bool = False, dtype: np.dtype | None = None
) -> Array:
    return vector_norm(ctx, x, 2 if p is None else p, dims, keepdim, dtype)


@lowering("renorm", static=("p",), checked=("maxnorm",))
def renorm(ctx: Context, x: Array, p: float, dim: int, maxnorm: Array) -> Array:
    x = widen(x)
    size = vector_norm(ctx, x, p, other_axes(x, dim), keepdim=True)
    return jnp.where(size > maxnorm, x * (maxnorm / (size + 1e-7)), x)
