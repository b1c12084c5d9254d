"""Elementary functions of one tensor."""

import math
from collections.abc import Callable
from functools import partial

import jax.numpy as jnp
from jax import Array, lax

from lazyxla._lowering import cpu_habits
from lazyxla._lowering.context import Context
from lazyxla._lowering.dtypes import cast, is_complex, is_float, widen
from lazyxla._lowering.elementwise import arctan2, exact_divide, pointwise, to_opmath
from lazyxla._lowering.fusion import not_repeated
from lazyxla._lowering.registry import lowering


def log_to_base(base: int, x: Array) -> Array:
    """Exact at the powers of `base`, because programs take the floor or the ceiling of `log2(x)`."""
    natural = jnp.log(x)
    if is_complex(x.dtype):
        return lax.complex(natural.real / math.log(base), natural.imag / math.log(base))
    estimate = natural / math.log(base)
    nearest = jnp.round(estimate)
    return jnp.where(jnp.power(base, nearest) == x, nearest, estimate)


def exp2(x: Array) -> Array:
    """Exact at whole numbers, unlike `jnp.exp2`, which goes through `exp`."""
    return jnp.exp(x * math.log(2)) if is_complex(x.dtype) else jnp.power(2, x)


def sinh_or_cosh(near_zero: Callable[[Array], Array], parity: int, x: Array) -> Array:
    """XLA's own form serves `near_zero` only. It halves by adding to the exponent, which costs digits further out."""
    if is_complex(x.dtype):
        return near_zero(x)
    root = jnp.exp(jnp.abs(x) / 2)
    far = root / 2 * root
    return jnp.where(jnp.abs(x) < 4, near_zero(x), jnp.where(x < 0, parity, 1) * (far + parity / (4 * far)))


def sign(x: Array) -> Array:
    """Zero for NaN, unlike XLA's."""
    return x if x.dtype == jnp.bool_ else cast(x > 0, x.dtype) - cast(x < 0, x.dtype)


def sinc(x: Array) -> Array:
    return jnp.where(x == 0, 1, jnp.sin(math.pi * x) / (math.pi * x))


FORMULAS: dict[str, Callable[[Array], Array]] = {
    "_conj_physical": jnp.conj,
    "acos": lax.acos,
    "acosh": lax.acosh,
    "asin": lax.asin,
    "asinh": lax.asinh,
    "atan": lambda x: lax.atan(x) if is_complex(x.dtype) else arctan2(x, jnp.ones_like(x)),
    "atanh": lax.atanh,
    "bitwise_not": lax.bitwise_not,
    "ceil": jnp.ceil,
    "cosh": partial(sinh_or_cosh, lax.cosh, 1),
    "deg2rad": jnp.deg2rad,
    "exp": lax.exp,
    "exp2": exp2,
    "expm1": lax.expm1,
    "floor": jnp.floor,
    "frac": lambda x: x - jnp.trunc(x),
    "log": lax.log,
    "log10": partial(log_to_base, 10),
    "log1p": lax.log1p,
    "log2": partial(log_to_base, 2),
    "neg": lax.neg,
    "rad2deg": jnp.rad2deg,
    "reciprocal": jnp.reciprocal,
    "round": jnp.round,
    "rsqrt": lax.rsqrt,
    "sgn": lambda x: lax.sign(x) if is_complex(x.dtype) else sign(x),
    "sign": sign,
    "sinc": sinc,
    "sinh": partial(sinh_or_cosh, lax.sinh, -1),
    "sqrt": lax.sqrt,
    "tanh": lax.tanh,
    "trunc": jnp.trunc,
}
for name, formula in FORMULAS.items():
    pointwise(name)(formula)


def trigonometric(formula: Callable[[Array], Array], ctx: Context, x: Array) -> Array:
    """XLA:CPU takes these to be cheap, and would compute a table of positions again for every row that reads it."""
    y = formula(to_opmath(x, ctx.out.dtype))
    return not_repeated(y) if ctx.platform == "cpu" and is_float(y.dtype) else y


for name, formula in {"cos": lax.cos, "sin": lax.sin, "tan": lax.tan}.items():
    lowering(name)(partial(trigonometric, formula))


@lowering("abs")
def absolute(ctx: Context, x: Array) -> Array:
    return jnp.abs(x)


@lowering("angle")
def angle(ctx: Context, x: Array) -> Array:
    if is_complex(x.dtype):
        return arctan2(x.imag, x.real)
    x = cast(x, ctx.out.dtype)
    is_negative = jnp.signbit(x) if cpu_habits.angle_of_negative_zero_is_pi() else x < 0
    return jnp.where(jnp.isnan(x), x, jnp.where(is_negative, math.pi, jnp.zeros_like(x)))


@pointwise("round.decimals")
def round_decimals(x: Array, decimals: int) -> Array:
    if decimals == 0:
        return jnp.round(x)
    scale = cast(10.0 ** abs(decimals), x.dtype)
    return exact_divide(jnp.round(x * scale), scale) if decimals > 0 else jnp.round(exact_divide(x, scale)) * scale


@lowering("frexp.Tensor")
def frexp(ctx: Context, x: Array) -> tuple[Array, Array]:
    return jnp.frexp(widen(x))


@lowering("nan_to_num")
def nan_to_num(ctx: Context, x: Array, nan: Array | None, posinf: Array | None, neginf: Array | None) -> Array:
    if is_complex(x.dtype):
        return lax.complex(*(nan_to_num(ctx, part, nan, posinf, neginf) for part in (x.real, x.imag)))
    if not is_float(x.dtype):
        return x
    limits = jnp.finfo(x.dtype)
    cases = (jnp.isnan(x), nan, 0), (x == math.inf, posinf, limits.max), (x == -math.inf, neginf, limits.min)
    for found, given, default in cases:
        x = jnp.where(found, cast(default if given is None else given, x.dtype), x)
    return x
