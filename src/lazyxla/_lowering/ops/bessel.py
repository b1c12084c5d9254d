"""Bessel and Airy functions, from their series and integrals rather than from fitted tables."""

import math
from functools import partial

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from lazyxla._lowering.elementwise import in_float64, pointwise

#: Power series serve below this argument, and `scaled_k` above it.
SERIES_LIMIT = 2


def polynomial_at(coefficients: list[float], x: Array) -> Array:
    """The polynomial with these coefficients, the constant term first."""
    return jnp.polyval(np.array(coefficients[::-1]), x)


def power_series(order: int, x: Array, sign: int) -> tuple[Array, Array]:
    """J (`sign` -1) or I (`sign` 1), and the part without a pole of the second solution (DLMF 10.8.1, 10.31.1)."""
    plain = [1 / (math.factorial(k) * math.factorial(k + order)) for k in range(14)]
    digamma = np.cumsum([-np.euler_gamma, *(1 / k for k in range(1, 16))])
    weighted = [term * (digamma[k] + digamma[k + order]) / 2 for k, term in enumerate(plain)]
    first, tail = ((x / 2) ** order * polynomial_at(series, sign * x * x / 4) for series in (plain, weighted))
    return first, jnp.log(x / 2) * first - tail


def scaled_k(order: int, z: Array) -> Array:
    """exp(z) K(z), by the trapezoid rule on DLMF 10.32.8 written as a Gaussian integral."""
    step = 0.2
    squares = (step * np.arange(32)) ** 2
    weights = step * np.where(squares == 0, 1, 2) * np.exp(-squares) * (2 * squares) ** order
    root = jnp.sqrt(1 + squares / (2 * z[..., None]))
    return (weights * (root if order else 1 / root)).sum(-1) / jnp.sqrt(2 * z)


def hankel(order: int, x: Array) -> Array:
    """The Hankel function J + iY, whose parts are the two Bessel functions."""
    return 2 / math.pi * (-1j) ** (order + 1) * lax.complex(jnp.cos(x), jnp.sin(x)) * scaled_k(order, -1j * x)


@in_float64
def bessel_j(order: int, x: Array) -> Array:
    size = jnp.abs(x)
    value = jnp.where(size < SERIES_LIMIT, power_series(order, size, -1)[0], hankel(order, size).real)
    return jnp.where(x < 0, -value, value) if order else value


@in_float64
def bessel_y(order: int, x: Array) -> Array:
    near = 2 / math.pi * (power_series(order, x, -1)[1] - order / x)
    return jnp.where(x == 0, -math.inf, jnp.where(x < SERIES_LIMIT, near, hankel(order, x).imag))


@in_float64
def bessel_k(order: int, scaled: bool, x: Array) -> Array:
    regular = power_series(order, x, 1)[1]
    near, far = regular + 1 / x if order else -regular, scaled_k(order, x)
    near, far = (near * jnp.exp(x), far) if scaled else (near, far * jnp.exp(-x))
    return jnp.where(x == 0, math.inf, jnp.where(x < SERIES_LIMIT, near, far))


for order in (0, 1):
    pointwise(f"special_bessel_j{order}")(partial(bessel_j, order))
    pointwise(f"special_bessel_y{order}")(partial(bessel_y, order))
    pointwise(f"special_modified_bessel_k{order}")(partial(bessel_k, order, False))
    pointwise(f"special_scaled_modified_bessel_k{order}")(partial(bessel_k, order, True))

pointwise("special_i0e")(lax.bessel_i0e)
pointwise("special_i1e")(lax.bessel_i1e)


@pointwise("i0", "special_modified_bessel_i0")
def i0(x: Array) -> Array:
    return jnp.exp(jnp.abs(x)) * lax.bessel_i0e(x)


@pointwise("special_i1", "special_modified_bessel_i1")
def i1(x: Array) -> Array:
    return jnp.exp(jnp.abs(x)) * lax.bessel_i1e(x)


@pointwise("special_spherical_bessel_j0")
def spherical_bessel_j0(x: Array) -> Array:
    return jnp.where(x == 0, 1, jnp.where(jnp.isinf(x), 0, jnp.sin(x) / x))


@pointwise("special_airy_ai")
@in_float64
def airy_ai(x: Array) -> Array:
    """DLMF 9.4.1 near zero, and 9.7.5 and 9.7.9 where that series cancels. They meet with an error of 1e-11."""
    even, odd, asymptotic = [3 ** (-2 / 3) / math.gamma(2 / 3)], [3 ** (-1 / 3) / math.gamma(1 / 3)], [1.0]
    for k in range(1, 30):
        even.append(even[-1] / (3 * k * (3 * k - 1)))
        odd.append(odd[-1] / (3 * k * (3 * k + 1)))
        asymptotic.append(asymptotic[-1] * (6 * k - 5) * (6 * k - 1) / (72 * k))
    near = polynomial_at(even, x**3) - x * polynomial_at(odd, x**3)
    phase, scale = 2 / 3 * jnp.abs(x) ** 1.5, jnp.abs(x) ** -0.25 / math.sqrt(math.pi)
    decaying = jnp.exp(-phase) / 2 * polynomial_at(asymptotic[:18], -1 / phase)
    oscillating = (jnp.exp(1j * (phase - math.pi / 4)) * polynomial_at(asymptotic[:24], -1j / phase)).real
    value = jnp.where(x > 5.5, scale * decaying, jnp.where(x < -7, scale * oscillating, near))
    return jnp.where(jnp.isinf(x), math.nan, value)
