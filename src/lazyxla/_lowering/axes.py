"""PyTorch's `dim` arguments, as axes of an array."""

import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from lazyxla._lowering.context import Context

Dims = int | Sequence[int] | None


def reduced_axes(x: Array, dims: Dims) -> tuple[int, ...]:
    """The axes that a reduction over `dims` removes: all of them if it names none."""
    named = [dims] if isinstance(dims, int) else dims
    return tuple(sorted(dim % x.ndim for dim in named) if named and x.ndim else range(x.ndim))


def other_axes(x: Array, dim: int) -> tuple[int, ...]:
    return tuple(axis for axis in range(x.ndim) if axis != dim % x.ndim)


def reduced_count(x: Array, axes: Sequence[int]) -> int:
    """How many elements a reduction over `axes` combines."""
    return math.prod(x.shape[axis] for axis in axes)


def array_and_axis(x: Array, dim: int | None) -> tuple[Array, int]:
    """`x` and the axis that `dim` names. A 0-d array counts as a vector, and None flattens."""
    if dim is None or x.ndim == 0:
        return x.reshape(x.size), 0
    return x, dim % x.ndim


def is_symbolic(*sizes: Any) -> bool:
    """Whether a size is one of an export's dynamic ones, which `==` takes for unequal unless it can prove otherwise."""
    return any(map(jax.export.is_symbolic_dim, sizes))


def surely_at_most(size: Any, limit: Any) -> bool:
    try:
        return bool(size <= limit)
    except jax.errors.InconclusiveDimensionOperation:
        return False


def assume_shape(ctx: Context, x: Array, shape: Sequence[Any]) -> Array:
    """`x` with symbolic sizes that equal its own, although JAX cannot prove it, as `n // 2 // 2` equals `n // 4`."""
    for axis, (old, new) in enumerate(zip(x.shape, shape)):
        if x.ndim == len(shape) and old not in (new, 1) and is_symbolic(old, new):
            ctx.fail_if(jnp.asarray(old) != jnp.asarray(new), [], ValueError, str)
            x = pad_axis(x, axis, 0, new - old)
    return x


def position_dtype(size: int) -> np.dtype[Any]:
    """The narrowest dtype for positions up to `size`: accelerators emulate 64-bit integers."""
    return jnp.dtype(jnp.int32 if surely_at_most(size, 2**31 - 1) else jnp.int64)


def positions(shape: Sequence[int], axis: int) -> Array:
    """Each element's position along `axis`."""
    return lax.broadcasted_iota(position_dtype(shape[axis]), shape, axis % len(shape))


def pad_axis(x: Array, axis: int, before: int, after: int, between: int = 0) -> Array:
    """Adds zeros along one axis, or crops it by a negative amount."""
    widths = [(0, 0, 0)] * x.ndim
    widths[axis] = (before, after, between)
    return lax.pad(x, jnp.zeros((), x.dtype), widths)
