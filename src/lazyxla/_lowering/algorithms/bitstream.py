"""Random bits, and the uniform and normal numbers that every distribution starts from.

The generator is SplitMix64 (Steele, Lea and Flood, 2014), which passes BigCrush. An element is a hash of its
position, so XLA fuses a draw into the op that uses it. JAX's Threefry would be a loop of its own on the CPU.

A TPU emulates 64-bit arithmetic, so there the hash is Threefry, of an element's row and column.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.extend.random import threefry2x32_p
from jax.typing import ArrayLike, DTypeLike

from lazyxla._lowering.axes import is_symbolic
from lazyxla._lowering.dtypes import cast, opmath

_GOLDEN_GAMMA = np.uint64(0x9E3779B97F4A7C15)


class Seed(NamedTuple):
    """What an op draws from."""

    #: A uint64 scalar that differs with every draw. Nearby values must give unrelated numbers.
    value: Array
    #: For a padded op, the real sizes of the last dimensions of what it draws.
    real_sizes: Sequence[int | Array] = ()
    #: The hash must do with 32-bit words.
    is_narrow: bool = False


def seed_for(platform: str, value: ArrayLike) -> Seed:
    return Seed(cast(value, jnp.uint64), is_narrow=platform == "tpu")


def _mix(state: Array) -> Array:
    state = (state ^ (state >> 30)) * np.uint64(0xBF58476D1CE4E5B9)
    state = (state ^ (state >> 27)) * np.uint64(0x94D049BB133111EB)
    return state ^ (state >> 31)


def fork(seed: Seed, branch: ArrayLike) -> Seed:
    """The seed of an unrelated stream, for an op that draws more than once."""
    return seed._replace(value=_mix(_mix(~seed.value) + cast(branch, jnp.uint64)))


def _flat_positions(shape: Sequence[int], sizes: Sequence[int | Array], dtype: DTypeLike) -> Array:
    """Padding takes up no positions, or a seed's numbers would depend on the bounds. `sizes` are the real ones."""
    if not any(isinstance(size, Array) for size in sizes[1:]):
        return lax.iota(dtype, math.prod(shape)).reshape(shape)
    position = lax.broadcasted_iota(dtype, shape, 0)
    for axis, size in enumerate(sizes[1:], 1):
        position = position * cast(size, dtype) + lax.broadcasted_iota(dtype, shape, axis)
    return position


def row_numbers(shape: Sequence[int], sizes: Sequence[int | Array]) -> Array:
    """A uint32 column with each row's number among the real rows, of an array with this padded shape."""
    return _flat_positions(shape[:-1], sizes[:-1], jnp.uint32)[..., None]


def _split_mix(seed: Seed, positions: Array) -> Array:
    return _mix(_mix(seed.value + _GOLDEN_GAMMA) + positions * _GOLDEN_GAMMA)


def _threefry(seed: Seed, rows: Array, columns: Array) -> list[Array]:
    """The high and the low word of each element's bits."""
    key = cast(seed.value >> 32, jnp.uint32), cast(seed.value, jnp.uint32)
    words: list[Array] = threefry2x32_p.bind(*jnp.broadcast_arrays(*key, rows, columns))
    return words


def _words(seed: Seed, shape: Sequence[int]) -> list[Array]:
    """64 random bits for each element: an array of uint64, or for a narrow seed two of uint32."""
    sizes = [*shape[: len(shape) - len(seed.real_sizes)], *seed.real_sizes]
    if not seed.is_narrow or not shape or not all(_fits_a_word(size) for size in (math.prod(shape[:-1]), shape[-1])):
        return [_split_mix(seed, _flat_positions(shape, sizes, jnp.uint64))]
    return _threefry(seed, row_numbers(shape, sizes), lax.iota(jnp.uint32, shape[-1]))


def _fits_a_word(count: int) -> bool:
    return is_symbolic(count) or count <= 2**32


def _joined(words: list[Array]) -> Array:
    return words[0] if len(words) == 1 else cast(words[0], jnp.uint64) << 32 | cast(words[1], jnp.uint64)


def bits(seed: Seed, shape: Sequence[int]) -> Array:
    """64 random bits for each element."""
    return _joined(_words(seed, shape))


def _as_fraction(words: list[Array], digits: int, dtype: DTypeLike) -> Array:
    """Multiples of `2 ** -digits` in [0, 1)."""
    high = words[0] if digits < 32 else _joined(words)
    # Signed and as narrow as possible: that is the conversion to float that every CPU has a vector form of.
    whole = cast(high >> (8 * high.dtype.itemsize - digits), jnp.int32 if digits < 32 else jnp.int64)
    return cast(whole, dtype) * 2.0**-digits


def _fraction(seed: Seed, shape: Sequence[int], digits: int, dtype: DTypeLike) -> Array:
    return _as_fraction(_words(seed, shape), digits, dtype)


def uniform_in_rows(seed: Seed, rows: Array, columns: int, row_length: int | Array) -> Array:
    """A part of the float32 `uniform` of an array whose last axis is `row_length` long.

    The part is the first `columns` elements of each row in `rows`, which is a part of the `row_numbers`.
    """
    if seed.is_narrow:
        words = _threefry(seed, rows, lax.iota(jnp.uint32, columns))
    else:
        words = [
            _split_mix(seed, cast(rows, jnp.uint64) * cast(row_length, jnp.uint64) + lax.iota(jnp.uint64, columns))
        ]
    return _as_fraction(words, jnp.finfo(jnp.float32).nmant + 1, jnp.float32)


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
