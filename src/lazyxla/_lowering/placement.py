"""How a value is divided among the devices under SPMD."""

import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from jax import Array, lax
from jax.sharding import AbstractMesh, AxisType, NamedSharding, PartitionSpec


@dataclass(frozen=True)
class Placement:
    """Which part of a value each device holds.

    A mesh is split into axes of prime size, so that meshes of shapes (2, 4) and (8,) are both (2, 2, 2) to XLA.
    """

    #: The devices' ids, in the mesh's row-major order.
    devices: tuple[int, ...]
    #: The sizes of the split mesh's axes. A single device has one of size 1, since JAX refuses a mesh with none.
    factors: tuple[int, ...]
    #: For each dimension of the value, the axes of `factors` that divide it.
    axes: tuple[tuple[int, ...], ...]

    @property
    def tiles(self) -> tuple[int, ...]:
        """Into how many parts each dimension is divided."""
        return tuple(math.prod(self.factors[axis] for axis in axes) for axes in self.axes)

    @property
    def names(self) -> tuple[str, ...]:
        return tuple(map(str, range(len(self.factors))))

    @property
    def abstract_mesh(self) -> AbstractMesh:
        return AbstractMesh(self.factors, self.names, (AxisType.Auto,) * len(self.factors))

    @property
    def partition_spec(self) -> PartitionSpec:
        return PartitionSpec(*(tuple(map(str, axes)) or None for axes in self.axes))

    def replicated(self, rank: int) -> "Placement":
        return Placement(self.devices, self.factors, ((),) * rank)

    def buffer_shape(self, shape: Sequence[int]) -> tuple[int, ...]:
        """`shape`, rounded up to even shards, since JAX takes no others in and out of a program."""
        return tuple(-(-size // count) * count for size, count in zip(shape, self.tiles, strict=True))

    def pad(self, x: Array) -> Array:
        shape = self.buffer_shape(x.shape)
        edges = [(0, full - size, 0) for size, full in zip(x.shape, shape)]
        return x if shape == x.shape else lax.pad(x, np.zeros((), x.dtype), edges)

    def unpad(self, buffer: Array, shape: tuple[int, ...]) -> Array:
        return buffer if buffer.shape == shape else self.constrain(lax.slice(buffer, [0] * len(shape), shape))

    def constrain(self, x: Array) -> Array:
        return lax.with_sharding_constraint(x, NamedSharding(self.abstract_mesh, self.partition_spec))

    def grid(self) -> np.ndarray[tuple[int, ...], np.dtype[np.int64]]:
        """The devices by tile, with a last dimension for the devices that hold the same tile."""
        used = [axis for axes in self.axes for axis in axes]
        order = used + [axis for axis in range(len(self.factors)) if axis not in used]
        return np.reshape(self.devices, self.factors).transpose(order).reshape(*self.tiles, -1)

    def text(self) -> str:
        """The placement as XLA writes a sharding, such as `{devices=[2,1]0,1}`."""
        grid = self.grid()
        if grid.shape[-1] == grid.size:
            return "{replicated}"
        shape, suffix = (grid.shape, " last_tile_dim_replicate") if grid.shape[-1] > 1 else (self.tiles, "")
        return f"{{devices=[{','.join(map(str, shape))}]{','.join(map(str, grid.flat))}{suffix}}}"


@functools.cache
def prime_factors(number: int) -> tuple[int, ...]:
    """The prime factors in ascending order: (2, 2, 3) for 12."""
    first = next((factor for factor in range(2, number + 1) if number % factor == 0), None)
    return () if first is None else (first, *prime_factors(number // first))
