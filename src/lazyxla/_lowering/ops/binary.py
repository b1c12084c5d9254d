"""Arithmetic on two or three tensors."""

from collections.abc import Callable

import jax.numpy as jnp
from jax import Array, lax

from lazyxla._lowering.context import Context
from lazyxla._lowering.dtypes import cast, is_complex, is_inexact, widen
from lazyxla._lowering.elementwise import arctan2, exact_divide, pointwise, rounded_to, to_opmath
from lazyxla._lowering.ops.unary import exp2
from lazyxla._lowering.registry import lowering
from lazyxla._lowering.rounding import settle


def _beside(x: Array, term: Array) -> Array:
    """A product that is to be added to `x`, rounded first if it is broadcast.

    LLVM fuses a product into a sum unless several sums share it, as they do in a loop over the broadcast axis. So two
    kernels that each compute the sum would disagree.
    """
    is_broadcast = term.ndim and jnp.broadcast_shapes(x.shape, term.shape) != term.shape
    return settle(term) if is_broadcast and is_inexact(term.dtype) else term


def _scaled_beside(x: Array, y: Array, alpha: Array) -> Array:
    """`_beside` for `alpha * y`. Of a plain sum, whose `alpha` is a constant 1, XLA leaves only `y`."""
    term = alpha * y
    return term if (rounded := _beside(x, term)) is term else jnp.where(alpha == 1, term, rounded)


FORMULAS: dict[str, Callable[..., Array]] = {
    "add.Tensor add.Scalar": lambda x, y, alpha: x + _scaled_beside(x, y, alpha),
    "addcdiv": lambda x, y, z, value: x + value * y / z,
    "addcmul": lambda x, y, z, value: x + _beside(x, value * y * z),
    "atan2": arctan2,
    "copysign.Tensor copysign.Scalar": jnp.copysign,
    "div.Tensor div.Scalar": exact_divide,
    "gcd": jnp.gcd,
    "hypot": jnp.hypot,
    "lcm": jnp.lcm,
    "mul.Tensor mul.Scalar": jnp.multiply,
    "rsub.Tensor rsub.Scalar": lambda x, y, alpha: y - _scaled_beside(y, x, alpha),
    "sub.Tensor sub.Scalar": lambda x, y, alpha: x - _scaled_beside(x, y, alpha),
}
for names, formula in FORMULAS.items():
    pointwise(*names.split())(formula)

pointwise("nextafter", convert=cast)(jnp.nextafter)
pointwise("logaddexp2")(jnp.logaddexp2)


@pointwise("logaddexp")
def logaddexp(x: Array, y: Array) -> Array:
    if not is_complex(x.dtype):
        return jnp.logaddexp(x, y)
    # JAX wraps the imaginary part around, and PyTorch does not.
    low, high = jnp.where(x.real < y.real, x, y), jnp.where(x.real < y.real, y, x)
    unbounded = jnp.where(low.real < 0, low, jnp.log(jnp.exp(low) + jnp.exp(high)))
    return jnp.where(jnp.isinf(low.real) & (low.real == high.real), unbounded, high + jnp.log1p(jnp.exp(low - high)))


@pointwise("lerp.Scalar", "lerp.Tensor")
def lerp(start: Array, end: Array, weight: Array) -> Array:
    """Steps from the nearer end, so that weights of 0 and 1 are exact."""
    near_start = jnp.abs(weight) < 0.5
    return jnp.where(near_start, start, end) + jnp.where(near_start, weight, weight - 1) * (end - start)


@lowering("ldexp.Tensor")
def ldexp(ctx: Context, x: Array, exponent: Array) -> Array:
    x = to_opmath(x, ctx.out.dtype)
    if is_inexact(exponent.dtype) or is_complex(x.dtype):
        return x * exp2(to_opmath(exponent, ctx.out.dtype))
    return jnp.ldexp(x, cast(exponent, jnp.int64))


@lowering("complex")
def from_parts(ctx: Context, real: Array, imag: Array) -> Array:
    return lax.complex(*jnp.broadcast_arrays(widen(real), widen(imag)))


@lowering("polar")
def polar(ctx: Context, radius: Array, angle: Array) -> Array:
    return lax.complex(radius * jnp.cos(angle), radius * jnp.sin(angle))


# Division with rounding


def check_divisor(ctx: Context, divisor: Array) -> None:
    if not is_inexact(divisor.dtype):
        ctx.check(divisor == 0, divisor, RuntimeError, f"ZeroDivisionError: {ctx.name} divides an integer by 0")


def signs_differ(rest: Array, divisor: Array) -> Array:
    """Where C's remainder `rest` is not Python's, which has the sign of the divisor."""
    return (rest != 0) & ((rest < 0) != (divisor < 0))


@lowering("fmod.Tensor", "fmod.Scalar")
def fmod(ctx: Context, x: Array, y: Array) -> Array:
    x, y = rounded_to(x, ctx.out.dtype), rounded_to(y, ctx.out.dtype)
    check_divisor(ctx, y)
    return lax.rem(*jnp.broadcast_arrays(x, y))


@lowering("remainder.Tensor", "remainder.Scalar", "remainder.Scalar_Tensor")
def remainder(ctx: Context, x: Array, y: Array) -> Array:
    rest, y = fmod(ctx, x, y), rounded_to(y, ctx.out.dtype)
    return jnp.where(signs_differ(rest, y), rest + y, rest)


@lowering("floor_divide", "floor_divide.Scalar")
def floor_divide(ctx: Context, x: Array, y: Array) -> Array:
    x, y = rounded_to(x, ctx.out.dtype), to_opmath(y, ctx.out.dtype)
    check_divisor(ctx, y)
    x, y = jnp.broadcast_arrays(x, y)
    rest = lax.rem(x, y)
    borrow = cast(signs_differ(rest, y), x.dtype)
    if not is_inexact(x.dtype):
        return lax.div(x, y) - borrow
    # Python's algorithm: `floor(x / y)` is one too large where the quotient rounds up to an integer.
    nearly = exact_divide(x - rest, y) - borrow
    whole = jnp.floor(nearly) + (nearly - jnp.floor(nearly) > 0.5)
    return jnp.where(y == 0, x / y, jnp.where(whole == 0, jnp.copysign(whole, x / y), whole))


@lowering("div.Tensor_mode", "div.Scalar_mode")
def divide(ctx: Context, x: Array, y: Array, rounding_mode: str | None) -> Array:
    if rounding_mode == "floor":
        return floor_divide(ctx, x, y)
    x, y = rounded_to(x, ctx.out.dtype), to_opmath(y, ctx.out.dtype)
    if rounding_mode is None:
        return exact_divide(x, y)
    check_divisor(ctx, y)
    if not is_inexact(x.dtype):
        return lax.div(*jnp.broadcast_arrays(x, y))
    # The CPU rounds a quotient of two tensors to their half type before it truncates.
    return jnp.trunc(exact_divide(x, y) if y.size == 1 else rounded_to(exact_divide(x, y), ctx.out.dtype))


# Powers


def integer_power(base: Array, exponent: Array) -> Array:
    """By squaring, wrapping around on overflow. `jnp.power` reads only six bits of the exponent."""

    def square(state: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        product, factor, bits = state
        return jnp.where(bits & 1, product * factor, product), factor * factor, bits >> 1

    base, exponent = jnp.broadcast_arrays(base, exponent)
    start = jnp.ones_like(base), base, jnp.where(exponent < 0, exponent & 1, exponent)
    product, _, _ = lax.while_loop(lambda state: jnp.any(state[2] != 0), square, start)
    return jnp.where((exponent < 0) & (jnp.abs(base) != 1), 0, product)


@pointwise("pow.Tensor_Tensor", "pow.Scalar")
def power(base: Array, exponent: Array) -> Array:
    if base.dtype == jnp.bool_:
        return base | ~exponent
    if is_complex(base.dtype):
        return jnp.where((base == 0) & (exponent.real > 0), 0, jnp.power(base, exponent))
    return jnp.power(base, exponent) if is_inexact(base.dtype) else integer_power(base, exponent)


POWER_SHORTCUTS: dict[float, Callable[[Array], Array]] = {
    0: jnp.ones_like,
    1: lambda x: x,
    2: lambda x: x * x,
    3: lambda x: x * x * x,
    -1: jnp.reciprocal,
    -2: lambda x: 1 / (x * x),
    0.5: lax.sqrt,
    -0.5: lax.rsqrt,
}


@lowering("pow.Tensor_Scalar", specialized=("exponent",))
def power_of_number(ctx: Context, base: Array, exponent: Array) -> Array:
    base = to_opmath(base, ctx.out.dtype)
    # Unlike other numbers, an exponent is rounded to a half type.
    result = power(base, rounded_to(exponent, ctx.out.dtype))
    if not is_inexact(base.dtype):
        message = "pow: Integers to negative integer powers are not allowed, got {value}"
        ctx.check(exponent < 0, exponent, RuntimeError, message)
        return result
    # The CPU's shortcuts, which differ from `pow` at infinity. For a constant exponent, XLA keeps just one branch.
    for value, shortcut in POWER_SHORTCUTS.items():
        result = jnp.where(exponent == value, shortcut(base), result)
    return result
