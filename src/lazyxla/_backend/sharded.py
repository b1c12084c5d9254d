"""Arrays that span the devices under SPMD. The data op of a node that is not simply replicated has its placement."""

import functools
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding

from lazyxla._backend import platform
from lazyxla._ir.cut import Step
from lazyxla._ir.node import DATA, Node, Op, intern
from lazyxla._lowering.placement import SHARD, Placement, prime_factors


def everywhere(rank: int) -> Placement:
    """The placement of a plain data op."""
    count = len(platform.current().mesh_devices)
    return Placement(tuple(range(count)), prime_factors(count), ((),) * rank)


def declared(op: Op) -> Placement | None:
    return op.args[-1] if op.args and op.name in (DATA, SHARD) else None


def placement_of(op: Op) -> Placement:
    return declared(op) or everywhere(len(op.spec.shape))


@functools.lru_cache(4096)
def data_op(plain: Op, placement: Placement) -> Op:
    is_plain = not any(placement.axes) and placement.devices == everywhere(0).devices
    return plain if is_plain else intern(DATA, (placement,), (plain.spec,))


@functools.lru_cache(4096)
def sharding(placement: Placement) -> NamedSharding:
    devices = np.array(platform.current().mesh_devices)[list(placement.devices)].reshape(placement.factors)
    return NamedSharding(Mesh(devices, placement.names), placement.partition_spec)


def put(host: np.ndarray[Any, Any], placement: Placement) -> jax.Array:
    """Sends each device its own part. The result may alias `host`."""
    shape = placement.buffer_shape(host.shape)
    if shape != host.shape:
        host = np.pad(host, [(0, full - size) for size, full in zip(host.shape, shape)])
    with jax.enable_x64(True):
        return jax.make_array_from_callback(shape, sharding(placement), host.__getitem__)


def move(node: Node, placement: Placement) -> Node:
    """A computed node's value in another placement."""
    op = data_op(node.op.data, placement)
    if op is node.op:
        return node
    moved = Node(op, (), _moved(node.value, node.op, placement))
    moved.origin = node.origin
    return moved


def _moved(array: jax.Array, op: Op, placement: Placement) -> jax.Array:
    old, shape = placement_of(op), op.spec.shape
    with jax.enable_x64(True):
        if old.devices != placement.devices:
            old = replace(old, devices=placement.devices)
            array = jax.device_put(array, sharding(old), may_alias=False)
        return array if old == placement else _mover(shape, old, placement)(array)


@functools.lru_cache(4096)
def _mover(shape: tuple[int, ...], old: Placement, new: Placement) -> Any:
    return jax.jit(lambda buffer: new.pad(old.unpad(buffer, shape)), out_shardings=sharding(new))


def whole(node: Node) -> np.ndarray[Any, Any]:
    """A computed node's value on the host. If other processes hold parts of it, they must ask too."""
    placement, shape = declared(node.op), node.op.spec.shape
    if placement and not node.value.is_fully_addressable:
        return np.asarray(_moved(node.value, node.op, placement.replicated(len(shape))))
    return np.asarray(node.value)[tuple(map(slice, shape))] if placement and shape else np.asarray(node.value)


class Partitioning:
    """The placements of one program's inputs and outputs. JAX wants one order of the devices for them all."""

    def __init__(self, steps: Sequence[Step], arrays: Sequence[int], outputs: Sequence[int], donated: int) -> None:
        self._inputs = [steps[slot].op for slot in arrays]
        self._outputs = [steps[slot].op for slot in outputs]
        self._mesh = next(filter(None, (declared(step.op) for step in steps)), everywhere(0))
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

    def arrange(self, packed: list[Any], arrays: list[Any]) -> list[Any]:
        for at in self._misordered:
            arrays[at] = _moved(arrays[at], self._inputs[at], self.inputs[at])
        return [*(put(numbers, self._mesh.replicated(1)) for numbers in packed), *arrays]

    def result_ops(self, shardings: Sequence[Any]) -> list[Op]:
        """The data ops of the outputs, given the shardings that they were compiled with."""
        ops = []
        for op, placement, found in zip(self._outputs, self.outputs, shardings):
            if placement is None:
                placement = self._from_sharding(found, len(op.spec.shape))
            ops.append(data_op(op.data, placement))
        return ops

    def _from_sharding(self, found: Any, rank: int) -> Placement:
        if found.is_fully_replicated:
            return self._mesh.replicated(rank)
        entries = [*found.spec, *[None] * (rank - len(found.spec))]
        axes = tuple(tuple(map(int, (entry,) if isinstance(entry, str) else entry or ())) for entry in entries)
        return Placement(self._mesh.devices, tuple(found.mesh.axis_sizes), axes)
