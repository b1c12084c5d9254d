"""Gradients of gamma and Dirichlet samples with respect to their concentration.

These are approximations, so they follow PyTorch's (Jankowiak and Obermeyer, 2018) region by region, with its
fitted coefficients.
"""

import jax.numpy as jnp
import numpy as np
from jax import Array

from lazyxla._lowering.elementwise import in_float64, pointwise
from lazyxla._lowering.ops.special import digamma

#: Each fit is a ratio of two polynomials. The first half of the rows is the numerator's.
_GAMMA_ROWS = [
    [0.16009398, -0.094634809, 0.025146376, -0.0030648343],
    [0.53487893, 0.1298071, 0.065735949, -0.0015649758],
    [0.040121004, -0.0065914022, -0.0026286047, -0.0013441777],
    [1, 0.32668115, 0.10406089, 0.0014179084],
    [0.16639465, 0.020070113, -0.0035938915, -0.00058392623],
    [0.017050642, -0.0021309326, 0.00085092367, -1.5247877e-07],
]
_BETA_ROWS = [
    [1.003668233, -0.01061107488, -0.0657888334, 0.01201642863],
    [0.6336835991, -0.3557432599, 0.05486251648, -0.001465281033],
    [-0.03276231906, 0.004474107445, 0.002429354597, -0.0001557569013],
    [0.221950385, -0.3187676331, 0.01799915743, 0.01074823814],
    [-0.2951249643, 0.06219954479, 0.01535556598, 0.001550077057],
    [0.02155310298, 0.004170831599, 0.001292462449, 6.976601077e-05],
    [-0.05980841433, 0.008441916499, 0.01085618172, 0.002319392565],
    [0.02911413504, 0.01400243777, -0.002721828457, 0.000751041181],
    [0.005900514878, -0.001936558688, -9.495446725e-06, 5.385558597e-05],
    [1, -0.02924021934, -0.04438342661, 0.007285809825],
    [0.6357567472, -0.3473456711, 0.05454656494, -0.002407477521],
    [-0.03301322327, 0.004845219414, 0.00231480583, -0.0002307248149],
    [0.5925320577, -0.1757678135, 0.01505928619, 0.000564515273],
    [0.1014815858, -0.06589186703, 0.01272886114, -0.0007316646956],
    [-0.007258481865, 0.001096195486, 0.0003934994223, -4.12701925e-05],
    [0.06469649321, -0.0236701437, 0.002902096474, -5.896963079e-05],
    [0.001925008108, -0.002869809258, 0.0008000589141, -6.063713228e-05],
    [-0.0003477407336, 6.959756487e-05, 1.097287507e-05, -1.650964693e-06],
]
GAMMA_FIT, BETA_FIT = np.reshape(_GAMMA_ROWS, (2, 3, 4)), np.reshape(_BETA_ROWS, (2, 3, 3, 4))


def polynomial(coefficients: np.ndarray, *variables: Array) -> Array:
    """Axis `i` of `coefficients` counts the powers of variable `i`."""
    if not variables:
        return jnp.asarray(coefficients)
    total = polynomial(coefficients[-1], *variables[1:])
    for lower in coefficients[-2::-1]:
        total = total * variables[0] + polynomial(lower, *variables[1:])
    return total


def fitted(fit: np.ndarray, *variables: Array) -> Array:
    return polynomial(fit[0], *variables) / polynomial(fit[1], *variables)


def nan_to_zero(x: Array) -> Array:
    return jnp.where(jnp.isnan(x), 0, x)


def gamma_near_zero(alpha: Array, x: Array) -> Array:
    factor = digamma(alpha) - jnp.log(x)
    term, series = jnp.ones_like(x), (factor + 1 / alpha) / alpha
    for i in range(1, 6):
        term *= -x / i
        series += term / (alpha + i) * (factor + 1 / (alpha + i))
    return nan_to_zero(x * jnp.exp(x) * series)


def gamma_saddle_point(alpha: Array, x: Array) -> Array:
    central = 1440 * alpha**2 + 6 * x * (53 - 120 * x) - 65 * x * x / alpha + alpha * (107 + 3600 * x)
    central *= (1 + 24 * alpha * (1 + 12 * alpha)) / (1244160 * alpha**4)
    log_ratio, root, gap = jnp.log(x / alpha), jnp.sqrt(8 * alpha), alpha - x
    tail = log_ratio * (root / gap - jnp.sign(gap) * (-gap - alpha * log_ratio) ** -1.5)
    tail -= jnp.sqrt(2 / alpha) * (alpha + x) / gap**2
    stirling = 1 + (1 + 1 / (24 * alpha)) / (12 * alpha)
    return jnp.where((0.9 * alpha <= x) & (x <= 1.1 * alpha), central, -stirling * x * tail / root)


@pointwise("_standard_gamma_grad")
@in_float64
def gamma_gradient(alpha: Array, x: Array) -> Array:
    middle = jnp.exp(fitted(GAMMA_FIT, jnp.log(x / alpha), jnp.log(alpha)))
    return jnp.where(x < 0.8, gamma_near_zero(alpha, x), jnp.where(alpha > 8, gamma_saddle_point(alpha, x), middle))


def beta_near_zero(x: Array, alpha: Array, beta: Array, digamma_gap: Array) -> Array:
    factor = -digamma_gap - jnp.log(x)
    term, series = jnp.ones_like(x), (factor + 1 / alpha) / alpha
    for i in range(1, 11):
        term *= (i - beta) * x / i
        series += term / (alpha + i) * (factor + 1 / (alpha + i))
    return nan_to_zero(x * (1 - x) ** -beta * series)


def beta_near_one(x: Array, alpha: Array, beta: Array, digamma_gap: Array) -> Array:
    term, falling, falling_slope, series = jnp.ones_like(x), jnp.ones_like(x), jnp.zeros_like(x), digamma_gap / beta
    for i in range(1, 9):
        term *= (x - 1) / i
        falling, falling_slope = falling * (alpha - i), falling_slope * (alpha - i) + falling
        series += term / (beta + i) * (falling_slope + digamma_gap * falling)
    return nan_to_zero(x ** (1 - alpha) * series)


def beta_saddle_point(x: Array, alpha: Array, beta: Array) -> Array:
    total = alpha + beta
    mean, spread = alpha / total, jnp.sqrt(alpha * beta / (total + 1)) / total
    central = (453 + 1620 * beta * (1 - x) - 455 * x) * beta + alpha * 8 * (1 - x) * (135 * beta - 11)
    central = 3 * (59 + 180 * beta - 90 * x) * beta**2 + alpha * central
    central = 47 * x * beta**4 + alpha * ((43 + 20 * (16 + 27 * beta) * x) * beta**3 + alpha * central)
    central *= (1 + 12 * alpha) * (1 + 12 * beta) / (total**2 * (1 - x) * 12960 * alpha**3 * beta**2 * (1 + 12 * total))

    def stirling(z: Array) -> Array:
        return 1 + 1 / (12 * z) + 1 / (288 * z * z)

    gap, root, log_ratio = total * x - alpha, jnp.sqrt(2 * alpha * beta / total), jnp.log(mean / x)
    divergence = beta * jnp.log((1 - mean) / (1 - x)) + alpha * log_ratio
    tail = (alpha * (2 * alpha + beta) * (x - 1) - x * beta**2) / (jnp.sqrt(2 * alpha / beta) * total**1.5 * gap**2)
    tail += log_ratio / 2 * (2 * root / gap - jnp.sign(gap) * divergence**-1.5)
    tail *= -x / root * stirling(alpha) * stirling(beta) / stirling(total)
    return jnp.where(jnp.abs(x - mean) <= 0.1 * spread, central, tail)


@pointwise("_dirichlet_grad")
@in_float64
def dirichlet_gradient(x: Array, alpha: Array, total: Array) -> Array:
    beta, boundary, digamma_gap = total - alpha, total * x * (1 - x), digamma(total) - digamma(alpha)
    log_ratio = jnp.log(alpha / x)
    value = fitted(BETA_FIT, jnp.log(x), log_ratio, jnp.log(total) - log_ratio) * x * digamma_gap / beta
    value = jnp.where((alpha > 6) & (beta > 6), beta_saddle_point(x, alpha, beta), value)
    value = jnp.where((x >= 0.5) & (boundary < 0.75), beta_near_one(x, alpha, beta, digamma_gap), value)
    return jnp.where((x <= 0.5) & (boundary < 2.5), beta_near_zero(x, alpha, beta, digamma_gap), value)
