"""Elementwise ops: the `pointwise` decorator, the promotion of operands, and arithmetic that XLA gets wrong."""

import functools
from collections.abc import Callable

import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike, DTypeLike

from lazyxla._lowering.context import Context
from lazyxla._lowering.dtypes import cast, is_complex, opmath, result_type, widen
from lazyxla._lowering.registry import Function, lowering


def rounded_to(x: Array, dtype: DTypeLike) -> Array:
    """`x` rounded to `dtype`, and then widened to the dtype that PyTorch computes in."""
    return widen(cast(x, dtype))


def to_opmath(x: Array, dtype: DTypeLike) -> Array:
    """`x` as an operand for a result of `dtype`. As on the CPU, a number is not rounded to a half type first."""
    return cast(x, opmath(dtype)) if jnp.ndim(x) == 0 else rounded_to(x, dtype)


def promoted(ctx: Context, x: Array, y: Array) -> tuple[Array, Array]:
    """`x` and `y` in their common dtype, for an op such as a comparison, whose result has another dtype."""
    dtype = result_type(x, y, ctx.default_float)
    return cast(x, dtype), cast(y, dtype)


def exact_divide(x: Array, y: Array) -> Array:
    """`x / y`, correctly rounded, since a program may go on to take the floor of the quotient.

    XLA multiplies by the reciprocal of a broadcast divisor, so that 41 / 41 falls short of 1. The select prevents
    that, by making the divisor depend on `x`.
    """
    # With `x` in place of `x + x`, XLA would drop the select from `x / x`.
    return x / jnp.where(jnp.isnan(x), x + x, y)


def exact_divide_by_scalar(x: Array, divisor: ArrayLike) -> Array:
    """Divides by a scalar. XLA would multiply by its reciprocal, and the mean of 41 ones would not be 1."""
    divisor = lax.optimization_barrier(jnp.broadcast_to(cast(divisor, x.real.dtype), x.shape))
    return lax.complex(x.real / divisor, x.imag / divisor) if is_complex(x.dtype) else x / divisor


def arctan2(y: Array, x: Array) -> Array:
    """`jnp.arctan2`, but `x` is never a constant. For a constant 1, XLA:CPU leaves most 512-bit lanes unwritten."""
    return jnp.arctan2(y, jnp.where(jnp.isnan(y), y, x))


def in_float64(formula: Callable[..., Array]) -> Callable[..., Array]:
    """Decorates a formula that loses digits to cancellation. It runs in float64, and its result is rounded back."""

    @functools.wraps(formula)
    def evaluate(*args: object) -> Array:
        dtype = next(arg.dtype for arg in args if isinstance(arg, Array))
        return cast(formula(*(cast(arg, jnp.float64) if isinstance(arg, Array) else arg for arg in args)), dtype)

    return evaluate


def pointwise(
    *names: str, convert: Callable[[Array, DTypeLike], Array] = to_opmath, checked: tuple[str, ...] = ()
) -> Callable[[Function], Function]:
    """Registers a formula as the lowering of these overloads, as in `pointwise("sin")(lax.sin)`.

    The formula gets no context, and `convert` brings each of its arrays to the dtype that the result is computed in.
    An op that compares `x` with a number, as `hardshrink` does, passes `rounded_to` if the CPU rounds that number.
    """

    def register(formula: Function) -> Function:
        @lowering(*names, checked=checked)
        def lower(ctx: Context, *args: object) -> Array:
            return formula(*(convert(arg, ctx.out.dtype) if isinstance(arg, Array) else arg for arg in args))

        return formula

    return register


def nan_safe_max(a: Array, b: Array | int) -> Array:
    """`jnp.maximum` as a select. Beside a large reduction, XLA:CPU gives a maximum to YNNPACK, which drops NaN."""
    return jnp.where((a < b) | jnp.isnan(b), b, a)


def nan_safe_min(a: Array, b: Array | int) -> Array:
    """`jnp.minimum` as a select, for the reason that `nan_safe_max` gives."""
    return jnp.where((a > b) | jnp.isnan(b), b, a)
