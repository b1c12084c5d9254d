"""Padded arrays and their real sizes, as a padding rule sees them."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import TypeAlias

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike

from lazyxla._lowering.algorithms.subscripts import identity_of
from lazyxla._lowering.context import Counted
from lazyxla._lowering.dtypes import cast, is_complex, is_float
from lazyxla._lowering.registry import Unsupported


@dataclass(frozen=True, eq=False)
class Size:
    """An integer that the program gets when it runs. Sizes that are the same object are equal, and others may be."""

    value: Array
    #: None for an integer that is no size, such as a shift.
    bound: int | None


Dim: TypeAlias = int | Size
Shape: TypeAlias = tuple[Dim, ...]


def real(size: Dim) -> int | Array:
    return size.value if isinstance(size, Size) else size


def bound(size: Dim) -> int:
    """The length of a dimension of this size in a buffer."""
    length = size.bound if isinstance(size, Size) else size
    if length is None:
        raise Unsupported("an argument changes that the op needs as a constant")
    return length


def bounds(shape: Iterable[Dim]) -> tuple[int, ...]:
    return tuple(map(bound, shape))


def count(shape: Iterable[Dim]) -> int | Array:
    """The number of real elements."""
    return math.prod(map(real, shape))


def product(sizes: Sequence[Dim]) -> Dim:
    """The size of these dimensions when they are merged."""
    length = math.prod(bounds(sizes))
    return Size(jnp.asarray(count(sizes)), length) if is_dynamic(*sizes) else length


def is_dynamic(*sizes: Dim) -> bool:
    return any(isinstance(size, Size) for size in sizes)


def require_fixed(*sizes: Dim) -> None:
    """Declines the call, which then runs at its exact shape, if any of these sizes changes."""
    if is_dynamic(*sizes):
        raise Unsupported("it cannot ignore padding along one of the dimensions that change")


def line(length: int, axis: int = 0, rank: int = 1) -> Array:
    """The positions along one axis, in a shape that broadcasts against an array of this rank."""
    dtype = jnp.int32 if length < 2**31 else jnp.int64
    return lax.broadcasted_iota(dtype, [length if other == axis % rank else 1 for other in range(rank)], axis % rank)


def fitted(x: Array, shape: Sequence[int]) -> Array:
    """Cuts each dimension to this length, or pads it with zeros."""
    if x.shape == tuple(shape):
        return x
    return lax.pad(x, jnp.zeros((), x.dtype), [(0, new - old, 0) for new, old in zip(shape, x.shape, strict=True)])


def with_length(x: Array, axis: int, length: int) -> Array:
    """`fitted`, along one axis."""
    return fitted(x, [length if other == axis % x.ndim else size for other, size in enumerate(x.shape)])


def lowest(dtype: np.dtype) -> Array:
    """What loses to every value in a maximum, and sorts first."""
    if is_complex(dtype):
        raise Unsupported("complex numbers have no order")
    return identity_of("amax", dtype)


def highest(dtype: np.dtype) -> Array:
    """What loses to every value in a minimum."""
    if is_complex(dtype):
        raise Unsupported("complex numbers have no order")
    return identity_of("amin", dtype)


def last_in_order(dtype: np.dtype, descending: bool = False) -> Array:
    """What a stable sort leaves behind every value. NaN sorts above infinity."""
    return lowest(dtype) if descending else jnp.asarray(jnp.nan, dtype) if is_float(dtype) else highest(dtype)


@dataclass(frozen=True)
class Padded:
    """A tensor's buffer and its real sizes.

    Along each dimension the real elements come first. The rest is padding, which may hold anything, NaN included. For a
    result, and for an argument that gives only its shape, `array` is a `jax.ShapeDtypeStruct`.
    """

    array: Array
    shape: Shape

    @property
    def dtype(self) -> np.dtype:
        return self.array.dtype

    @property
    def ndim(self) -> int:
        return len(self.shape)

    def dynamic_axes(self, among: Iterable[int] | None = None) -> list[int]:
        """The axes that have padding, of all or of those in `among`, which may be negative."""
        chosen = range(self.ndim) if among is None or not self.ndim else sorted({axis % self.ndim for axis in among})
        return [axis for axis in chosen if isinstance(self.shape[axis], Size)]

    def is_real(self, along: Iterable[int] | None = None) -> Array:
        """Which elements lie before the padding of all axes, or of those in `along`."""
        mask = jnp.ones((1,) * self.ndim, bool)
        for axis in self.dynamic_axes(along):
            places = line(self.array.shape[axis], axis, self.ndim)
            mask &= places < cast(real(self.shape[axis]), places.dtype)
        return jnp.broadcast_to(mask, self.array.shape)

    def masked(self, fill: ArrayLike, along: Iterable[int] | None = None) -> "Padded":
        """With `fill`, which is broadcast, in the padding of all axes, or of those in `along`."""
        if not (axes := self.dynamic_axes(along)):
            return self
        return Padded(jnp.where(self.is_real(axes), self.array, cast(fill, self.dtype)), self.shape)

    def repeating_first(self, along: Iterable[int] | None = None) -> "Padded":
        """With copies of the first slice in the padding, for an op that might fail on any other value."""
        result = self
        for axis in self.dynamic_axes(along):
            result = result.masked(lax.slice_in_dim(result.array, 0, 1, axis=axis), [axis])
        return result

    def fitted(self, shape: Sequence[int]) -> "Padded":
        """In a buffer of another shape, which must hold the real elements."""
        return Padded(fitted(self.array, shape), self.shape)

    def counted(self, along: Sequence[int]) -> Counted | None:
        """The elements that a reduction along these axes takes in, or None if it takes all."""
        if not self.dynamic_axes(along):
            return None
        return Counted(count(self.shape[axis] for axis in along), self.is_real(along))
