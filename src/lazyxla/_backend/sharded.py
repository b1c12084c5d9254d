"""Arrays that span the devices under SPMD. The leaf op of an array that is divided carries its placement."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import replace

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding

from lazyxla._backend import platform
from lazyxla._backend.devices import HostArray
from lazyxla._ir.graph import Graph
from lazyxla._ir.op import DATA, SHARD, Op, intern
from lazyxla._ir.padding import Padding
from lazyxla._lowering.placement import Placement, prime_factors


def everywhere(rank: int) -> Placement:
    """The placement of a plain leaf op: whole on every device."""
    count = len(platform.current().mesh_devices)
    return Placement(tuple(range(count)), prime_factors(count) or (1,), ((),) * rank)


def declared(op: Op) -> Placement | None:
    """The placement that a leaf op or a sharding op carries."""
    last = op.args[-1] if op.args and op.name in (DATA, SHARD) else None
    if isinstance(last, Padding):
        last = last.args[-1]
    return last if isinstance(last, Placement) else None


def placement_of(op: Op) -> Placement:
    """The placement of a leaf op's array."""
    return declared(op) or everywhere(len(op.spec.shape))


@functools.lru_cache(4096)
def placed_op(plain: Op, placement: Placement) -> Op:
    """The leaf op of an array with this type and placement. The placement is thereby a part of every graph."""
    is_plain = not any(placement.axes) and placement.devices == everywhere(0).devices
    return plain if is_plain else intern(DATA, (placement,), (plain.spec,))


@functools.lru_cache(4096)
def sharding(placement: Placement) -> NamedSharding:
    """The placement as JAX spells it."""
    devices = np.array(platform.current().mesh_devices)[list(placement.devices)].reshape(placement.factors)
    return NamedSharding(Mesh(devices, placement.names), placement.partition_spec)


def put(host: HostArray, placement: Placement) -> jax.Array:
    """Sends each device its own part. The result may alias `host`."""
    shape = placement.buffer_shape(host.shape)
    if shape != host.shape:
        host = np.pad(host, [(0, full - size) for size, full in zip(host.shape, shape)])
    return platform.current().put_divided(host, sharding(placement))


def moved(array: jax.Array, op: Op, placement: Placement) -> jax.Array:
    """The array of the leaf op `op`, in another placement."""
    old, shape, target = placement_of(op), op.spec.shape, platform.current()
    if not target.runs_programs:  # Most of its arrays are one zero, broadcast, which must not be written out.
        host, new_shape = np.asarray(array), placement.buffer_shape(shape)
        if any(host.strides):
            return put(whole(array, op), placement)
        return target.put_divided(np.broadcast_to(host.flat[0] if host.size else host, new_shape), sharding(placement))
    with jax.enable_x64(True):
        if old.devices != placement.devices:
            old = replace(old, devices=placement.devices)
            array = jax.device_put(array, sharding(old), may_alias=False)
        return array if old == placement else _mover(shape, old, placement)(array)


@functools.lru_cache(4096)
def _mover(shape: tuple[int, ...], old: Placement, new: Placement) -> Callable[[jax.Array], jax.Array]:
    return jax.jit(lambda buffer: new.pad(old.unpad(buffer, shape)), out_shardings=sharding(new))


def whole(array: jax.Array, op: Op) -> HostArray:
    """The array of the leaf op `op` on the host. If other processes hold parts of it, they must ask too."""
    placement, shape = declared(op), op.spec.shape
    if placement and not array.is_fully_addressable:
        return np.asarray(moved(array, op, placement.replicated(len(shape))))
    return np.asarray(array)[tuple(map(slice, shape))] if placement and shape else np.asarray(array)


class Partitioning:
    """The placements of one program's inputs and outputs. JAX wants one order of the devices for them all."""

    def __init__(self, graph: Graph, arrays: Sequence[int], outputs: Sequence[int], donated: int) -> None:
        self._inputs = [graph.ops[position] for position in arrays]
        self._outputs = [graph.ops[position] for position in outputs]
        self._mesh = next(filter(None, map(declared, graph.ops)), everywhere(0))
        self.replicated = sharding(self._mesh.replicated(0))
        self.inputs = [self._in_order(placement_of(op)) for op in self._inputs]
        #: None where XLA chooses. A value keeps the placement of the one that it overwrites.
        self.outputs = [placement and self._in_order(placement) for placement in map(declared, self._outputs)]
        self.outputs[:donated] = self.inputs[:donated]
        self._misordered = [at for at, op in enumerate(self._inputs) if placement_of(op).devices != self._mesh.devices]

    def _in_order(self, placement: Placement) -> Placement:
        return replace(placement, devices=self._mesh.devices) if any(placement.axes) else self._chosen(placement.axes)

    def _chosen(self, axes: tuple[tuple[int, ...], ...]) -> Placement:
        return replace(self._mesh, axes=axes)

    def arrange(self, packed: list[HostArray], arrays: list[jax.Array]) -> list[jax.Array]:
        """The arguments of a launch, all in the program's order of the devices."""
        for at in self._misordered:
            arrays[at] = moved(arrays[at], self._inputs[at], self.inputs[at])
        return [*(put(numbers, self._mesh.replicated(1)) for numbers in packed), *arrays]

    def result_ops(self, shardings: Sequence[NamedSharding]) -> list[Op]:
        """The leaf ops of the outputs, given the shardings that they were compiled with."""
        ops = []
        for op, placement, found in zip(self._outputs, self.outputs, shardings):
            if placement is None:
                placement = self._from_sharding(found, len(op.spec.shape))
            ops.append(placed_op(op.leaf_op, placement))
        return ops

    def _from_sharding(self, found: NamedSharding, rank: int) -> Placement:
        if found.is_fully_replicated:
            return self._mesh.replicated(rank)
        entries = [*found.spec, *[None] * (rank - len(found.spec))]
        axes = tuple(tuple(map(int, (entry,) if isinstance(entry, str) else entry or ())) for entry in entries)
        return Placement(self._mesh.devices, tuple(found.mesh.axis_sizes), axes)
