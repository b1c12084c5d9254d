"""Random bits, and the uniform and normal numbers that every distribution starts from.

The generator is SplitMix64 (Steele, Lea and Flood, 2014), which passes BigCrush. An element is a hash of its
position, so XLA fuses a draw into the op that uses it. JAX's Threefry would be a loop of its own on the CPU.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike, DTypeLike

from lazyxla._lowering.dtypes import cast, opmath

_GOLDEN_GAMMA = np.uint64(0x9E3779B97F4A7C15)


class Seed(NamedTuple):
    """What an op draws from."""

    #: A uint64 scalar that differs with every draw. Nearby values must give unrelated numbers.
    value: Array
    #: For a padded op, the real sizes of the last dimensions of what it draws.
    real_sizes: Sequence[int | Array] = ()


def _mix(state: Array) -> Array:
    state = (state ^ (state >> 30)) * np.uint64(0xBF58476D1CE4E5B9)
    state = (state ^ (state >> 27)) * np.uint64(0x94D049BB133111EB)
    return state ^ (state >> 31)


def fork(seed: Seed, branch: ArrayLike) -> Seed:
    """The seed of an unrelated stream, for an op that draws more than once."""
    return seed._replace(value=_mix(_mix(~seed.value) + cast(branch, jnp.uint64)))


def _flat_positions(shape: Sequence[int], real_sizes: Sequence[int | Array]) -> Array:
    """Padding takes up no positions, or a seed's numbers would depend on the bounds."""
    sizes = [*shape[: len(shape) - len(real_sizes)], *real_sizes]
    if not any(isinstance(size, Array) for size in sizes[1:]):
        return lax.iota(jnp.uint64, math.prod(shape)).reshape(shape)
    position = lax.broadcasted_iota(jnp.uint64, shape, 0)
    for axis, size in enumerate(sizes[1:], 1):
        position = position * cast(size, jnp.uint64) + lax.broadcasted_iota(jnp.uint64, shape, axis)
    return position


def bits(seed: Seed, shape: Sequence[int]) -> Array:
    """64 random bits for each element."""
    return _mix(_mix(seed.value + _GOLDEN_GAMMA) + _flat_positions(shape, seed.real_sizes) * _GOLDEN_GAMMA)


def _fraction(seed: Seed, shape: Sequence[int], digits: int, dtype: DTypeLike) -> Array:
    """Multiples of `2 ** -digits` in [0, 1)."""
    # Signed and as narrow as possible: that is the conversion to float that every CPU has a vector form of.
    whole = cast(bits(seed, shape) >> (64 - digits), jnp.int32 if digits < 32 else jnp.int64)
    return cast(whole, dtype) * 2.0**-digits


def uniform(seed: Seed, shape: Sequence[int], dtype: DTypeLike) -> Array:
    """Numbers in [0, 1) that `dtype` holds exactly, in the dtype that PyTorch computes in."""
    return _fraction(seed, shape, jnp.finfo(dtype).nmant + 1, opmath(dtype))


def open_uniform(seed: Seed, shape: Sequence[int], dtype: DTypeLike) -> Array:
    """Numbers in (0, 1), symmetric about one half, in the dtype that PyTorch computes in."""
    digits = jnp.finfo(opmath(dtype)).nmant
    return _fraction(seed, shape, digits, opmath(dtype)) + 2.0 ** -(digits + 1)


def exponential(seed: Seed, shape: Sequence[int], dtype: DTypeLike) -> Array:
    """Exponentially distributed numbers with a rate of 1."""
    return -jnp.log(open_uniform(seed, shape, dtype))


def normal(seed: Seed, shape: Sequence[int], dtype: DTypeLike) -> Array:
    """Normally distributed numbers with a mean of 0 and a variance of 1."""
    return math.sqrt(2) * lax.erf_inv(2 * open_uniform(seed, shape, dtype) - 1)
