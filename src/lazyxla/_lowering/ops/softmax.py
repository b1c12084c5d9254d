"""Softmax, its logarithm, and their gradients."""

import jax.numpy as jnp
from jax import Array
from jax.typing import DTypeLike

from lazyxla._lowering.axes import surely_at_most
from lazyxla._lowering.context import Context
from lazyxla._lowering.dtypes import cast, widen
from lazyxla._lowering.fusion import LEAST_LIBRARY_REDUCTION, unfused
from lazyxla._lowering.registry import lowering


def _total(x: Array, dim: int) -> Array:
    return x.sum(dim if x.ndim else None, keepdims=True)


def _peak(x: Array, dim: int) -> Array:
    # XLA's maximum may drop a NaN, which is harmless here: the NaN still spreads through the sum that follows.
    return x.max(dim if x.ndim else None, keepdims=True)


def _below_peak(x: Array, dim: int) -> Array:
    peak = _peak(x, dim)
    if x.dtype == jnp.float32 and surely_at_most(LEAST_LIBRARY_REDUCTION, x.size):
        # YNNPACK takes the whole softmax, unless it has a select.
        return x - peak
    # If `x` is a product, XLA's own loop fuses it with the subtraction, and the peak is left with its rounding error.
    # That overflows the exponential at a temperature near zero.
    return jnp.where(x == peak, peak - peak, x - peak)


def softmax(x: Array, dim: int) -> Array:
    weights = jnp.exp(_below_peak(x, dim))
    return weights / _total(weights, dim)


def safe_softmax_terms(x: Array, dim: int) -> tuple[Array, Array, Array]:
    """Softmax's numerator and denominator, and the logsumexp. A row that is all minus infinity gets 0, 1 and 0."""
    peak = _peak(x, dim)
    peak = jnp.where(peak == -jnp.inf, 0, peak)
    weights = jnp.exp(x - peak)
    total = _total(weights, dim)
    total = jnp.where(total == 0, 1, total)
    return weights, total, peak + jnp.log(total)


@lowering("_softmax")
def plain_softmax(ctx: Context, x: Array, dim: int, half_to_float: bool) -> Array:
    return softmax(widen(x), dim)


@lowering("_safe_softmax")
def safe_softmax(ctx: Context, x: Array, dim: int, dtype: DTypeLike | None) -> Array:
    weights, total, _ = safe_softmax_terms(widen(cast(x, ctx.out.dtype)), dim)
    return weights / total


@lowering("_log_softmax")
def log_softmax(ctx: Context, x: Array, dim: int, half_to_float: bool) -> Array:
    shifted = _below_peak(widen(x), dim)
    return shifted - jnp.log(_total(jnp.exp(shifted), dim))


@lowering("_softmax_backward_data")
def softmax_backward(ctx: Context, grad: Array, output: Array, dim: int, input_dtype: DTypeLike) -> Array:
    grad, output = widen(grad), widen(output)
    return output * (grad - _total(grad * output, dim))


@lowering("_log_softmax_backward_data")
def log_softmax_backward(ctx: Context, grad: Array, output: Array, dim: int, input_dtype: DTypeLike) -> Array:
    grad = widen(grad)
    # YNNPACK would take the whole formula along with the sum, and then both operands have to be written out for it.
    return grad - jnp.exp(widen(output)) * unfused(ctx, lambda grad: _total(grad, dim), grad)
