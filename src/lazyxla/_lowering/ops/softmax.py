"""Softmax, its logarithm, and their gradients."""

import jax.numpy as jnp
from jax import Array
from jax.typing import DTypeLike

from lazyxla._lowering.algorithms.normalizing import minus_peak, peak_along, safe_softmax_terms, softmax, sum_along
from lazyxla._lowering.context import Context
from lazyxla._lowering.dtypes import cast, widen
from lazyxla._lowering.fusion import unfused
from lazyxla._lowering.registry import lowering


@lowering("_softmax")
def plain_softmax(ctx: Context, x: Array, dim: int, half_to_float: bool) -> Array:
    return softmax(widen(x), dim)


@lowering("_safe_softmax")
def safe_softmax(ctx: Context, x: Array, dim: int, dtype: DTypeLike | None) -> Array:
    weights, total, _ = safe_softmax_terms(widen(cast(x, ctx.out.dtype)), dim)
    return weights / total


@lowering("_log_softmax")
def log_softmax(ctx: Context, x: Array, dim: int, half_to_float: bool) -> Array:
    def of_rows(x: Array) -> tuple[Array, Array]:
        return peak_along(x, dim), jnp.log(sum_along(jnp.exp(minus_peak(x, dim)), dim))

    # Apart from the sums, the last step joins the kernels that read it, and a loss never writes it out.
    x = widen(x)
    peak, log_total = unfused(ctx, of_rows, x)
    return jnp.where(x == peak, peak - peak, x - peak) - log_total


@lowering("_softmax_backward_data")
def softmax_backward(ctx: Context, grad: Array, output: Array, dim: int, input_dtype: DTypeLike) -> Array:
    grad, output = widen(grad), widen(output)
    return output * (grad - sum_along(grad * output, dim))


@lowering("_log_softmax_backward_data")
def log_softmax_backward(ctx: Context, grad: Array, output: Array, dim: int, input_dtype: DTypeLike) -> Array:
    grad = widen(grad)
    # Otherwise XLA:CPU gives the whole formula to YNNPACK with the sum, and must write out both operands first.
    return grad - jnp.exp(widen(output)) * unfused(ctx, lambda grad: sum_along(grad, dim), grad)
