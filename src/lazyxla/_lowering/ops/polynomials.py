"""Orthogonal polynomials, whose degree is a tensor."""

import math
from collections.abc import Callable
from functools import partial

import jax.numpy as jnp
from jax import Array, lax

from lazyxla._lowering.dtypes import cast
from lazyxla._lowering.elementwise import pointwise

State = tuple[Array, Array, Array]


def whole_degree(degree: Array) -> Array:
    """The degree, truncated. A degree that does not fit in an int64 counts as negative, as on the CPU."""
    return jnp.where(jnp.abs(degree) < 2.0**63, jnp.trunc(degree), -1)


def recurrence(degree: Array, first: Array, advance: Callable[[Array, Array, Array], Array]) -> Array:
    """P(degree), where P(0) = 1, P(1) = `first` and P(k + 1) = `advance(k, P(k), P(k - 1))`. Zero below P(0)."""
    degree, first = jnp.broadcast_arrays(degree, first)

    def unfinished(state: State) -> Array:
        k, current, _ = state
        return (k < cast(degree, jnp.int64)) & ~jnp.isnan(current)

    def step(state: State) -> State:
        k, current, previous = state
        return k + 1, jnp.where(unfinished(state), advance(cast(k, first.dtype), current, previous), current), current

    _, value, _ = lax.while_loop(
        lambda state: unfinished(state).any(), step, (jnp.int64(1), first, jnp.ones_like(first))
    )
    return jnp.where(degree < 0, 0, jnp.where(degree == 0, 1, value))


def chebyshev(kind: str, recurrence_limit: int, shifted: bool, x: Array, degree: Array) -> Array:
    """Above `recurrence_limit`, the CPU takes the trigonometric form between -1 and 1."""
    x, n = x + x - 1 if shifted else x, whole_degree(degree)
    angle, one = jnp.arccos(x), jnp.ones_like(n)
    if kind == "t":
        first, wave, at_one, at_minus_one = x, jnp.cos(n * angle), one, one
    elif kind == "u":
        first, wave, at_one, at_minus_one = x + x, jnp.sin((n + 1) * angle) / jnp.sin(angle), n + 1, n + 1
    elif kind == "v":
        first, wave, at_one, at_minus_one = x + x - 1, jnp.cos((n + 0.5) * angle) / jnp.cos(angle / 2), one, n + n + 1
    else:
        first, wave, at_one, at_minus_one = x + x + 1, jnp.sin((n + 0.5) * angle) / jnp.sin(angle / 2), n + n + 1, one
    closed = jnp.where(x == 1, at_one, jnp.where(x == -1, minus_one_to_the(n) * at_minus_one, wave))
    is_closed = (jnp.abs(x) <= 1) & ((n > recurrence_limit) | ((n >= 0) & (jnp.abs(x) == 1)))
    recurred = recurrence(jnp.where(is_closed, 0, n), first, lambda k, now, before: (x + x) * now - before)
    return jnp.where(is_closed, closed, recurred)


def minus_one_to_the(n: Array) -> Array:
    return 1 - 2 * (n % 2)


def hermite(scale: int, x: Array, degree: Array) -> Array:
    n = whole_degree(degree)
    overflows = n > (128 if x.dtype == jnp.float32 else 512)
    steps = jnp.where(overflows, 0, n)
    value = recurrence(steps, scale * x, lambda k, now, before: scale * x * now - scale * k * before)
    return jnp.where(overflows, math.nan, value)


def laguerre(x: Array, degree: Array) -> Array:
    n = whole_degree(degree)
    n = jnp.where(x == 0, jnp.minimum(n, 0), n)
    return recurrence(n, 1 - x, lambda k, current, previous: ((k + k + (1 - x)) * current - k * previous) / (k + 1))


def legendre(x: Array, degree: Array) -> Array:
    n = whole_degree(degree)
    at_end = jnp.abs(x) == 1
    steps = jnp.where(at_end, jnp.minimum(n, n % 2), n)
    return recurrence(steps, x, lambda k, current, previous: ((k + k + 1) * x * current - k * previous) / (k + 1))


FAMILIES: dict[str, Callable[[Array, Array], Array]] = {
    "chebyshev_polynomial_t": partial(chebyshev, "t", 6, False),
    "chebyshev_polynomial_u": partial(chebyshev, "u", 8, False),
    "chebyshev_polynomial_v": partial(chebyshev, "v", 8, False),
    "chebyshev_polynomial_w": partial(chebyshev, "w", 8, False),
    "shifted_chebyshev_polynomial_t": partial(chebyshev, "t", 6, True),
    "shifted_chebyshev_polynomial_u": partial(chebyshev, "u", 6, True),
    "shifted_chebyshev_polynomial_v": partial(chebyshev, "v", 6, True),
    "shifted_chebyshev_polynomial_w": partial(chebyshev, "w", 4, True),
    "hermite_polynomial_h": partial(hermite, 2),
    "hermite_polynomial_he": partial(hermite, 1),
    "laguerre_polynomial_l": laguerre,
    "legendre_polynomial_p": legendre,
}
for name, family in FAMILIES.items():
    pointwise(f"special_{name}", f"special_{name}.x_scalar", f"special_{name}.n_scalar")(family)
