"""Distributions that take an unknown number of draws, as loops that run until every element is done."""

import math
from collections.abc import Callable

import jax.numpy as jnp
from jax import Array, lax

from lazyxla._lowering.algorithms import bitstream
from lazyxla._lowering.algorithms.bitstream import Seed
from lazyxla._lowering.context import Context
from lazyxla._lowering.dtypes import cast, opmath
from lazyxla._lowering.registry import lowering

#: Counts with a smaller mean are found by inversion, and the others by transformed rejection.
INVERSION_LIMIT = 10


def until_accepted(seed: Seed, wanted: Array, propose: Callable[[Array, Array], tuple[Array, Array]]) -> Array:
    """Calls `propose(u, v) -> (value, accepted)` on new uniform numbers until each `wanted` element has a value."""

    def attempt(state: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        attempts, pending, values = state
        u, v = bitstream.open_uniform(bitstream.fork(seed, attempts), (2, *wanted.shape), jnp.float64)
        value, accepted = propose(u, v)
        return attempts + 1, pending & ~accepted, jnp.where(pending, value, values)

    # Most proposals are accepted, so the limit only keeps absurd parameters from hanging the device.
    start = jnp.int64(0), wanted, jnp.zeros(wanted.shape, jnp.float64)
    return lax.while_loop(lambda state: state[1].any() & (state[0] < 200), attempt, start)[2]


def by_inversion(seed: Seed, wanted: Array, first: Array, ratio: Callable[[Array], Array]) -> Array:
    """A count with P(0) = `first` and P(k + 1) = P(k) * `ratio(k)`."""

    def beyond(state: tuple[Array, Array, Array]) -> Array:
        _, mass, rest = state
        return wanted & (rest > mass) & (mass > 0)

    def advance(state: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        k, mass, rest = state
        return k + beyond(state), jnp.where(beyond(state), mass * ratio(k), 0), rest - mass

    start = jnp.zeros_like(first), first, bitstream.uniform(seed, first.shape, jnp.float64)
    return lax.while_loop(lambda state: beyond(state).any(), advance, start)[0]


@lowering("poisson", random=True)
def poisson(ctx: Context, rate: Array, generator: None) -> Array:
    """Hörmann, "The transformed rejection method for generating Poisson random variables", 1993."""
    rate = cast(rate, jnp.float64)
    ctx.check(~(rate >= 0), rate, RuntimeError, "invalid Poisson rate {value}, expected rate to be non-negative")
    b = 0.931 + 2.53 * jnp.sqrt(rate)
    a = -0.059 + 0.02483 * b

    def propose(u: Array, v: Array) -> tuple[Array, Array]:
        margin = 0.5 - jnp.abs(u - 0.5)
        k = jnp.floor((2 * a / margin + b) * (u - 0.5) + rate + 0.43)
        height = jnp.log(v * (1.1239 + 1.1328 / (b - 3.4)) / (a / margin**2 + b))
        surely = (margin >= 0.07) & (v <= 0.9277 - 3.6224 / (b - 2))
        return k, surely | ((k >= 0) & (height <= k * jnp.log(rate) - rate - lax.lgamma(k + 1)))

    small = rate < INVERSION_LIMIT
    few = by_inversion(ctx.seed, small, jnp.exp(-rate), lambda k: rate / (k + 1))
    return jnp.where(small, few, until_accepted(ctx.seed, rate >= INVERSION_LIMIT, propose))


@lowering("binomial", random=True)
def binomial(ctx: Context, trials: Array, chance: Array, generator: None) -> Array:
    """Hörmann, "The generation of binomial random variates", 1993."""
    trials, chance = jnp.broadcast_arrays(cast(trials, jnp.float64), cast(chance, jnp.float64))
    n, p = jnp.floor(trials), jnp.clip(jnp.minimum(chance, 1 - chance), 0)
    spread, odds = jnp.sqrt(n * p * (1 - p)), p / (1 - p)
    b = 1.15 + 2.53 * spread
    a = -0.0873 + 0.0248 * b + 0.01 * p

    def log_mass(k: Array) -> Array:
        return k * jnp.log(odds) - lax.lgamma(k + 1) - lax.lgamma(n - k + 1)

    def propose(u: Array, v: Array) -> tuple[Array, Array]:
        margin = 0.5 - jnp.abs(u - 0.5)
        k = jnp.floor((2 * a / margin + b) * (u - 0.5) + n * p + 0.5)
        height = jnp.log(v * (2.83 + 5.1 / b) * spread / (a / margin**2 + b))
        surely = (margin >= 0.07) & (v <= 0.92 - 4.2 / b)
        return k, (k >= 0) & (k <= n) & (surely | (height <= log_mass(k) - log_mass(jnp.floor((n + 1) * p))))

    small = n * p < INVERSION_LIMIT
    few = by_inversion(ctx.seed, small, jnp.exp(n * jnp.log1p(-p)), lambda k: (n - k) / (k + 1) * odds)
    rarer = jnp.where(small, few, until_accepted(ctx.seed, n * p >= INVERSION_LIMIT, propose))
    count = jnp.where(chance > 0.5, trials - rarer, rarer)
    return jnp.where(trials <= 0, 0, jnp.where(jnp.isnan(chance), math.nan, count))


def gamma_samples(seed: Seed, concentration: Array) -> Array:
    """Marsaglia and Tsang, "A simple method for generating gamma variables", 2000. In float64."""
    alpha = cast(concentration, jnp.float64)
    d = jnp.where(alpha < 1, alpha + 1, alpha) - 1 / 3

    def propose(u: Array, v: Array) -> tuple[Array, Array]:
        x = math.sqrt(2) * lax.erf_inv(2 * u - 1)
        cube = (1 + x / jnp.sqrt(9 * d)) ** 3
        return d * cube, ~(cube <= 0) & ~(jnp.log(v) >= x * x / 2 + d * (1 - cube + jnp.log(cube)))

    boost = jnp.where(alpha < 1, bitstream.open_uniform(seed, alpha.shape, jnp.float64) ** (1 / alpha), 1)
    return boost * until_accepted(seed, jnp.ones(alpha.shape, jnp.bool_), propose)


@lowering("_standard_gamma", random=True)
def standard_gamma(ctx: Context, concentration: Array, generator: None) -> Array:
    samples = cast(gamma_samples(ctx.seed, concentration), opmath(ctx.out.dtype))
    return jnp.maximum(samples, jnp.finfo(ctx.out.dtype).tiny)


@lowering("_sample_dirichlet", random=True)
def dirichlet(ctx: Context, concentration: Array, generator: None) -> Array:
    samples = jnp.maximum(gamma_samples(ctx.seed, concentration), jnp.finfo(jnp.float64).tiny)
    shares = samples / samples.sum(-1 if samples.ndim else None, keepdims=True)
    limits = jnp.finfo(ctx.out.dtype)
    return jnp.clip(cast(shares, limits.dtype), limits.tiny, 1 - limits.epsneg)
