"""PyTorch's order of numbers, in which NaN is the largest and the two zeros are equal."""

import jax.numpy as jnp
from jax import Array, lax

from lazyxla._lowering.algorithms.subscripts import read_along
from lazyxla._lowering.axes import is_symbolic, position_dtype, positions
from lazyxla._lowering.context import Context
from lazyxla._lowering.dtypes import cast, is_float, widen


def order_key(x: Array, descending: bool = False) -> Array:
    """Integers that ascend as `x` does, or as it descends. Unlike XLA's float comparisons, they see denormals."""
    if is_float(x.dtype):
        x = widen(x)
        integer = jnp.iinfo(f"int{8 * x.dtype.itemsize}")
        bits = lax.bitcast_convert_type(x, integer.dtype)
        magnitude = bits & integer.max
        key = jnp.where(jnp.isnan(x), integer.max, jnp.where(bits < 0, -magnitude, magnitude))
        return -key if descending else key
    key = x.astype(jnp.int32) if x.dtype.itemsize < 4 else x
    return ~key if descending else key


def argsort(ctx: Context, x: Array, axis: int, descending: bool = False) -> Array:
    """The positions that sort `x`. Equal elements keep their order."""
    key, position = order_key(x, descending), positions(x.shape, axis)
    if ctx.platform == "cpu" and key.dtype == position.dtype == jnp.int32:
        # XLA:CPU sorts one array much faster than a pair.
        packed = key.astype(jnp.int64) << 32 | position.astype(jnp.int64)
        return lax.sort(packed, dimension=axis, is_stable=False).astype(jnp.int32)
    return lax.sort((key, position), dimension=axis, is_stable=True, num_keys=1)[1]


def first_true(mask: Array, axis: int) -> Array:
    """The first position along `axis` at which `mask` holds, or the last position if there is none. Keeps the axis."""
    return jnp.where(mask, positions(mask.shape, axis), mask.shape[axis] - 1).min(axis, keepdims=True)


def bisect(sequence: Array, values: Array, right: bool, real_size: int | Array | None = None) -> Array:
    """`searchsorted`, with the same probes as the CPU's, so that NaN and unsorted sequences give the same answers.

    `real_size` is for a sequence that is padded.
    """
    size = sequence.shape[-1]
    if size == 0:
        return jnp.zeros(values.shape, jnp.int32)
    wanted = values.reshape(*sequence.shape[:-1], -1)

    def halve(_: int, bounds: tuple[Array, Array]) -> tuple[Array, Array]:
        start, end = bounds
        middle = start + ((end - start) >> 1)
        probe = read_along(sequence, jnp.minimum(middle, size - 1), -1)
        before = (probe > wanted if right else probe >= wanted) | (start == end)
        return jnp.where(before, start, middle + 1), jnp.where(before, middle, end)

    start = jnp.zeros(wanted.shape, position_dtype(size))
    probes = 64 - lax.clz(cast(size, jnp.int64)) if is_symbolic(size) else size.bit_length()
    end = start + (size if real_size is None else cast(real_size, start.dtype))
    return lax.fori_loop(0, probes, halve, (start, end))[0].reshape(values.shape)
