"""Softmax and layer normalisation, which are ops of their own and also parts of attention."""

from collections.abc import Sequence

import jax.numpy as jnp
from jax import Array, lax
from jax.core import max_dim

from lazyxla._lowering.axes import surely_at_most
from lazyxla._lowering.context import Counted
from lazyxla._lowering.dtypes import cast, widen
from lazyxla._lowering.fusion import LEAST_LIBRARY_REDUCTION
from lazyxla._lowering.rounding import settle


def sum_along(x: Array, dim: int) -> Array:
    """The sum along `dim`, which is kept. PyTorch lets a 0-d tensor have a `dim` too."""
    return x.sum(dim if x.ndim else None, keepdims=True)


def peak_along(x: Array, dim: int) -> Array:
    """The maximum along `dim`, which is kept. It may drop a NaN, which still spreads through the sum that follows."""
    return x.max(dim if x.ndim else None, keepdims=True)


def minus_peak(x: Array, dim: int) -> Array:
    """`x` less its maximum along `dim`, so that its exponential cannot overflow."""
    peak = peak_along(x, dim)
    if x.dtype == jnp.float32 and surely_at_most(LEAST_LIBRARY_REDUCTION, x.size):
        # A select would keep XLA:CPU from giving the whole softmax to YNNPACK.
        return x - peak
    # If `x` is a product, XLA fuses it with the subtraction, and the peak less itself is the product's rounding error.
    # That error overflows the exponential at a temperature near zero.
    return jnp.where(x == peak, peak - peak, x - peak)


def softmax(x: Array, dim: int) -> Array:
    """The softmax of `x`, which must already be widened."""
    weights = jnp.exp(minus_peak(x, dim))
    return weights / sum_along(weights, dim)


def safe_softmax_terms(x: Array, dim: int) -> tuple[Array, Array, Array]:
    """Softmax's numerator and denominator, and the logsumexp. A row that is all minus infinity gets 0, 1 and 0."""
    peak = peak_along(x, dim)
    peak = jnp.where(peak == -jnp.inf, 0, peak)
    weights = jnp.exp(x - peak)
    total = sum_along(weights, dim)
    total = jnp.where(total == 0, 1, total)
    return weights, total, peak + jnp.log(total)


def standardize(rows: Array, eps: Array, counted: Counted | None = None) -> tuple[Array, Array, Array]:
    """`rows` with zero mean and unit variance in the last dimension, the mean, and the reciprocal of the deviation."""
    counted = counted or Counted(max_dim(rows.shape[-1], 1))
    # The gradient reads the settled statistics. Using the same values here lets XLA share work between the passes.
    mean = settle(counted.mean(rows, -1, keepdims=True))
    centered = rows - mean
    rstd = settle(lax.rsqrt(counted.mean(centered * centered, -1, keepdims=True) + cast(eps, rows.dtype)))
    return centered * rstd, mean, rstd


def scale_and_shift(x: Array, weight: Array | None, bias: Array | None, shape: Sequence[int]) -> Array:
    """`x * weight + bias`, where either may be missing, and both are reshaped to `shape`."""
    if weight is not None:
        x = x * widen(weight).reshape(shape)
    if bias is not None:
        x = x + widen(bias).reshape(shape)
    return x


def layer_norm(x: Array, weight: Array, bias: Array, eps: Array) -> Array:
    """`torch.nn.functional.layer_norm` over the last dimension."""
    return cast(scale_and_shift(standardize(widen(x), eps)[0], weight, bias, weight.shape), x.dtype)
