"""How the operands of an elementwise op reach the dtype that it computes in."""

import functools
from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
from jax import Array, lax
from jax.typing import DTypeLike

from lazyxla._lowering.context import Context
from lazyxla._lowering.dtypes import cast, is_complex, opmath, widen
from lazyxla._lowering.registry import Function, lowering


def rounded_to(x: Array, dtype: DTypeLike) -> Array:
    """`x` rounded to `dtype`, in the dtype that PyTorch computes in."""
    return widen(cast(x, dtype))


def to_opmath(x: Array, dtype: DTypeLike) -> Array:
    """As `rounded_to`, but a number is not rounded to a half type on the way."""
    return cast(x, opmath(dtype)) if jnp.ndim(x) == 0 else rounded_to(x, dtype)


def exact_divide(x: Array, y: Array) -> Array:
    """`x / y`, correctly rounded, for results that a program may go on to round.

    XLA multiplies by the reciprocal of a broadcast divisor, so that 41 / 41 falls short of 1. It leaves alone a
    divisor that depends on `x`.
    """
    # With a plain `x`, the choice would vanish from `x / x`.
    return x / jnp.where(jnp.isnan(x), x + x, y)


def exact_divide_by_scalar(x: Array, divisor: Any) -> Array:
    """Divides by a scalar. XLA would multiply by its reciprocal, and the mean of 41 ones would not be 1."""
    divisor = lax.optimization_barrier(jnp.broadcast_to(cast(divisor, x.real.dtype), x.shape))
    return lax.complex(x.real / divisor, x.imag / divisor) if is_complex(x.dtype) else x / divisor


def arctan2(y: Array, x: Array) -> Array:
    """XLA:CPU has a special form for a constant `x` of 1, and with 512-bit vectors it leaves most lanes unwritten."""
    return jnp.arctan2(y, jnp.where(jnp.isnan(y), y, x))


def in_float64(formula: Callable[..., Array]) -> Callable[..., Array]:
    """Evaluates a formula that cancels in float64, and rounds to the dtype of its arrays."""

    @functools.wraps(formula)
    def evaluate(*args: Any) -> Array:
        dtype = next(arg.dtype for arg in args if isinstance(arg, Array))
        return cast(formula(*(cast(arg, jnp.float64) if isinstance(arg, Array) else arg for arg in args)), dtype)

    return evaluate


def pointwise(
    *names: str, convert: Callable[[Array, DTypeLike], Array] = to_opmath, **options: Any
) -> Callable[[Function], Function]:
    """Registers a formula, which gets no context, and every array in the dtype that the result is computed in.

    An op that jumps where its operands meet passes `convert=rounded` if the CPU rounds its numbers.
    """

    def register(formula: Function) -> Function:
        @lowering(*names, **options)
        def lower(ctx: Context, *args: Any) -> Array:
            return formula(*(convert(arg, ctx.out.dtype) if isinstance(arg, Array) else arg for arg in args))

        return formula

    return register


def nan_safe_max(a: Array, b: Array | int) -> Array:
    """`jnp.maximum` as a choice. Beside a large reduction XLA:CPU gives the former to YNNPACK, which drops NaN."""
    return jnp.where((a < b) | jnp.isnan(b), b, a)


def nan_safe_min(a: Array, b: Array | int) -> Array:
    return jnp.where((a > b) | jnp.isnan(b), b, a)
