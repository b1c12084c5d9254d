"""The error, gamma and logistic families of special functions."""

import math
from collections.abc import Callable
from functools import partial

import jax.numpy as jnp
from jax import Array, lax
from jax.scipy import special

from lazyxla._lowering.elementwise import in_float64, pointwise


def weighted_log(weight: Array, argument: Array, log: Array) -> Array:
    """`weight * log`, which is 0 for a weight of 0 unless the logarithm's `argument` is NaN."""
    return jnp.where((weight == 0) & ~jnp.isnan(argument), 0, weight * log)


FORMULAS: dict[str, Callable[..., Array]] = {
    "erf": lax.erf,
    "erfc": lax.erfc,
    "erfinv": lax.erf_inv,
    "special_entr": lambda x: jnp.where(x < 0, -math.inf, weighted_log(-x, x, jnp.log(x))),
    "special_erfcx": special.erfcx,
    "special_ndtri": special.ndtri,
    "special_xlog1py special_xlog1py.self_scalar special_xlog1py.other_scalar": (
        lambda x, y: weighted_log(x, y, jnp.log1p(y))
    ),
    "xlogy.Tensor xlogy.Scalar_Self xlogy.Scalar_Other": lambda x, y: weighted_log(x, y, jnp.log(y)),
}
for names, formula in FORMULAS.items():
    pointwise(*names.split())(formula)


@pointwise("special_log_ndtr")
def log_ndtr(x: Array) -> Array:
    t = x * math.sqrt(0.5)
    return jnp.where(x < -1, jnp.log(special.erfcx(-t) / 2) - t * t, jnp.log1p(-lax.erfc(t) / 2))


@pointwise("logit")
def logit(x: Array, eps: Array | None) -> Array:
    if eps is not None:
        x = jnp.where(eps < 0, x, jnp.where(x < eps, eps, jnp.minimum(x, 1 - eps)))
    return jnp.log(x / (1 - x))


@pointwise("logit_backward")
def logit_backward(grad: Array, x: Array, eps: Array | None) -> Array:
    slope = jnp.where((x < 0) | (x > 1), math.nan, grad / (x * (1 - x)))
    return slope if eps is None else jnp.where((eps >= 0) & ((x < eps) | (x > 1 - eps)), 0, slope)


# Gamma functions. XLA's float32 forms lose several digits to cancellation.


@pointwise("lgamma")
@in_float64
def lgamma(x: Array) -> Array:
    return jnp.where((x == 1) | (x == 2), 0, lax.lgamma(x))


@pointwise("mvlgamma")
def mvlgamma(x: Array, order: int) -> Array:
    return lgamma(x[..., None] - lax.iota(x.dtype, order) / 2).sum(-1) + order * (order - 1) * math.log(math.pi) / 4


@pointwise("digamma")
@in_float64
def digamma(x: Array) -> Array:
    return jnp.where(x == 0, jnp.copysign(math.inf, -x), jnp.where(x == math.inf, x, lax.digamma(x)))


#: (2k)! / B(2k), for the Bernoulli numbers B.
EULER_MACLAURIN = (12, -720, 30240, -1209600, 47900160, -1307674368000 / 691, 74724249600, -10670622842880000 / 3617)


@pointwise("special_zeta", "special_zeta.self_scalar", "special_zeta.other_scalar")
@in_float64
def zeta(s: Array, q: Array) -> Array:
    """Hurwitz's zeta: a direct sum up to where the Euler-Maclaurin formula is good for the rest."""
    s, q = jnp.broadcast_arrays(s, q)
    pole = (q <= 0) & (q == jnp.floor(q))
    start = jnp.where(pole, 1, q)
    stop = jnp.maximum(start, 0) + 12

    def add_term(state: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        total, base, count = state
        active = base < stop
        return jnp.where(active, total + base**-s, total), jnp.where(active, base + 1, base), count + 1

    # The loop counts its terms, because adding one no longer moves a base above 2 ** 53.
    terms = 12 + jnp.max(jnp.where(start < 0, -start, 0))
    total, base, _ = lax.while_loop(lambda state: state[2] < terms, add_term, (jnp.zeros_like(q), start, 0.0 * terms))
    last = base**-s
    total += last * (base / (s - 1) + 0.5)
    derivative = last * s / base
    for k, divisor in enumerate(EULER_MACLAURIN):
        total += derivative / divisor
        derivative = derivative * (s + 2 * k + 1) / base * (s + 2 * k + 2) / base
    total = jnp.where(pole, math.inf, jnp.where((q < 0) & (s != jnp.floor(s)), math.nan, total))
    return jnp.where(s == 1, math.inf, jnp.where(s < 1, math.nan, total))


def trigamma(x: Array) -> Array:
    """Reflects in the dtype of `x`, whose rounding of pi decides the CPU's finite values at the poles."""
    series = jnp.where(jnp.isinf(x), 0, zeta(jnp.full_like(x, 2), jnp.where(x < 0.5, 1 - x, x)))
    return jnp.where(x < 0.5, (math.pi / jnp.sin(math.pi * x)) ** 2 - series, series)


@pointwise("polygamma")
def polygamma(order: int, x: Array) -> Array:
    if order < 2:
        return trigamma(x) if order else digamma(x)
    factorial = jnp.exp(math.lgamma(order + 1)).astype(x.dtype)
    return (factorial if order % 2 else -factorial) * zeta(jnp.full_like(x, order + 1), x)


#: XLA's series take about `sqrt(a)` terms, so above this `a` an asymptotic form takes over.
LARGE_SHAPE = 1e5


def temme(upper: bool, a: Array, x: Array) -> Array:
    """Temme's asymptotic form of the incomplete gamma function: the first term of DLMF 8.12.3 and 8.12.4."""
    excess = (x - a) / a
    central = jnp.abs(excess) < 1e-3
    near_eta = excess * (1 - excess / 3 + 7 * excess**2 / 36)
    eta = jnp.where(central, near_eta, jnp.sign(excess) * jnp.sqrt(2 * (excess - jnp.log1p(excess))))
    rest = jnp.where(central, eta / 12 - 1 / 3, 1 / excess - 1 / eta) * jnp.exp(-a * eta**2 / 2)
    side = 1 if upper else -1
    return lax.erfc(side * eta * jnp.sqrt(a / 2)) / 2 + side * rest / jnp.sqrt(2 * math.pi * a)


@in_float64
def incomplete_gamma(upper: bool, a: Array, x: Array) -> Array:
    undefined = ~((a >= 0) & (x >= 0)) | ((a == 0) & (x == 0)) | (jnp.isinf(a) & jnp.isinf(x))
    empty, complete, large = (x == 0) | jnp.isinf(a), (a == 0) | jnp.isinf(x), a > LARGE_SHAPE
    tame = (jnp.where(undefined | empty | complete | large, 1, value) for value in (a, x))
    value = jnp.where(large, temme(upper, a, x), (lax.igammac if upper else lax.igamma)(*tame))
    return jnp.where(undefined, math.nan, jnp.where(empty, upper, jnp.where(complete, not upper, value)))


pointwise("igamma")(partial(incomplete_gamma, False))
pointwise("igammac")(partial(incomplete_gamma, True))
