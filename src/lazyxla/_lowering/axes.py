"""Axes, sizes and positions: PyTorch's `dim` arguments, the symbolic sizes of an export, and small reshapes."""

import math
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from lazyxla._lowering.context import Context

Ints = Sequence[int]
#: The `dim` argument of a reduction.
Dims = int | Ints | None


def reduced_axes(x: Array, dims: Dims) -> tuple[int, ...]:
    """The axes that a reduction over `dims` removes. None and an empty list both stand for all axes."""
    named = [dims] if isinstance(dims, int) else dims
    return tuple(sorted(dim % x.ndim for dim in named) if named and x.ndim else range(x.ndim))


def other_axes(x: Array, dim: int) -> tuple[int, ...]:
    """Every axis of `x` but `dim`, which may be negative."""
    return tuple(axis for axis in range(x.ndim) if axis != dim % x.ndim)


def reduced_count(x: Array, axes: Ints) -> int:
    """How many elements a reduction over `axes` combines."""
    return math.prod(x.shape[axis] for axis in axes)


def array_and_axis(x: Array, dim: int | None) -> tuple[Array, int]:
    """`x` and the axis that `dim` names. A 0-d array counts as a vector, and None flattens."""
    if dim is None or x.ndim == 0:
        return x.reshape(x.size), 0
    return x, dim % x.ndim


def is_symbolic(*sizes: int) -> bool:
    """Whether any size is a dynamic size of an export. `==` on such a size is False unless JAX can prove it True."""
    return any(map(jax.export.is_symbolic_dim, sizes))


def surely_at_most(size: int, limit: int) -> bool:
    """`size <= limit`, or False if symbolic sizes leave the answer open."""
    try:
        return bool(size <= limit)
    except jax.errors.InconclusiveDimensionOperation:
        return False


def assume_shape(ctx: Context, x: Array, shape: Ints) -> Array:
    """Gives `x` symbolic sizes that JAX cannot prove equal to its own, such as `n // 4` for `n // 2 // 2`.

    The program checks that the sizes are equal when it runs.
    """
    for axis, (old, new) in enumerate(zip(x.shape, shape)):
        if x.ndim == len(shape) and old not in (new, 1) and is_symbolic(old, new):
            ctx.fail_if(jnp.asarray(old) != jnp.asarray(new), [], ValueError, str)
            x = pad_axis(x, axis, 0, new - old)
    return x


def position_dtype(size: int) -> np.dtype:
    """The narrowest dtype for positions up to `size`: accelerators emulate 64-bit integers."""
    return jnp.dtype(jnp.int32 if surely_at_most(size, 2**31 - 1) else jnp.int64)


def positions(shape: Ints, axis: int) -> Array:
    """Each element's position along `axis`."""
    return lax.broadcasted_iota(position_dtype(shape[axis]), shape, axis % len(shape))


def pad_axis(x: Array, axis: int, before: int, after: int, between: int = 0) -> Array:
    """Adds zeros along one axis, or crops it by a negative amount."""
    widths = [(0, 0, 0)] * x.ndim
    widths[axis] = (before, after, between)
    return lax.pad(x, jnp.zeros((), x.dtype), widths)


def per_axis(values: Ints, rank: int) -> tuple[int, ...]:
    """An option such as `stride` for each of `rank` axes. PyTorch lets a single value stand for all axes."""
    return tuple(values) * rank if len(values) == 1 else tuple(values)


def as_rows(x: Array, rank: int = 1) -> Array:
    """`x` as a matrix whose rows hold its last `rank` dimensions."""
    return x.reshape(math.prod(x.shape[:-rank]), math.prod(x.shape[-rank:]))


def channels_last(x: Array, channel_axis: int = 1) -> Array:
    """Moves the channels to the end. XLA cancels the move back against the next op's, so a network transposes once."""
    return jnp.moveaxis(x, channel_axis, -1)


def from_order(elements: Array, shape: Ints, order: Ints) -> Array:
    """The array of `shape` that gives `elements` when it is transposed to `order` and flattened."""
    return elements.reshape([shape[dim] for dim in order]).transpose([order.index(dim) for dim in range(len(order))])
