"""Marks tensors, and shows which part of one each device holds."""

import enum
import weakref
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np
import torch
from torch import Tensor

from lazyxla._backend import platform, sharded
from lazyxla._engine import transfer
from lazyxla._engine.engine import engine
from lazyxla._engine.node import Buffer, Node
from lazyxla._frontend import storage
from lazyxla._frontend.layout import layout_of
from lazyxla._frontend.sizes import padded
from lazyxla._frontend.slot import Slot, slot_of
from lazyxla._lowering.placement import Placement
from lazyxla._spmd import marks, mesh
from lazyxla._spmd.mesh import Mesh, PartitionSpec, placement_on

#: The mesh and the spec that the user gave for each marked storage.
_marked_as: weakref.WeakKeyDictionary[Slot, tuple[Mesh, tuple[Any, ...]]] = weakref.WeakKeyDictionary()


class ShardingType(enum.IntEnum):
    REPLICATED = 0
    TILED = 3
    PARTIAL = 5


@dataclass
class Shard:
    """A CPU copy of one device's buffer."""

    #: It ends in padding where the mesh does not divide the tensor.
    data: Tensor
    indices: list[slice]
    shard_device: str
    #: Which of the devices that hold this part it is.
    replica_id: int

    @property
    def unpadded_data(self) -> Tensor:
        return self.data[tuple(slice(part.stop - part.start) for part in self.indices)]


def placement_or_whole(tensor: Tensor) -> Placement:
    mesh.devices()
    return marks.placement_of(tensor) or sharded.everywhere(tensor.dim())


def parts(placement: Placement, shape: Sequence[int]) -> list[tuple[int, list[slice], int]]:
    """For each of this process's devices, its id, the part of the tensor that it holds, and which replica it is."""
    grid, local = placement.grid(), map(mesh.devices().index, platform.current().devices)
    steps = [full // count for full, count in zip(placement.buffer_shape(shape), placement.tiles)]
    found = []
    for device in local:
        *tile, replica = np.argwhere(grid == device)[0].tolist()
        bounds = [
            slice(min(at * step, size), min((at + 1) * step, size), 1) for at, step, size in zip(tile, steps, shape)
        ]
        found.append((device, bounds, replica))
    return found


def local_shards(tensor: Tensor) -> list[Shard]:
    """The buffers of this process's devices. Runs what the tensor needs."""
    engine.compute([padded.read(tensor).node])
    node = padded.read(tensor).node
    engine.compute([node])
    buffers = {shard.device: shard.data for shard in node.buffer.get().addressable_shards}
    return [
        Shard(
            transfer.to_torch(buffers[mesh.devices()[device]]), bounds, f"{platform.name().upper()}:{device}", replica
        )
        for device, bounds, replica in parts(sharded.placement_of(node.op), node.op.spec.shape)
    ]


def load_local_shards(tensor: Tensor, shards: Sequence[Tensor]) -> None:
    """Gives the tensor these buffers, one for each of this process's devices, padded or not."""
    placement, layout = placement_or_whole(tensor), layout_of(tensor)
    shape = placement.buffer_shape(layout.shape)
    each = [size // count for size, count in zip(shape, placement.tiles)]
    wanted, buffers = parts(placement, layout.shape), []
    if len(shards) != len(wanted):
        raise ValueError(f"This process has {len(wanted)} devices, but got {len(shards)} shards")
    with jax.enable_x64(True):
        for (device, bounds, _), data in zip(wanted, shards):
            if list(data.shape) not in (each, [part.stop - part.start for part in bounds]):
                raise ValueError(f"A shard must have shape {each}, but got {list(data.shape)}")
            buffer = torch.zeros(each, dtype=tensor.dtype, device="cpu")
            buffer[tuple(map(slice, data.shape))] = data
            buffers.append(jax.device_put(transfer.as_numpy(buffer), mesh.devices()[device]))
        array = jax.make_array_from_single_device_arrays(shape, sharded.sharding(placement), buffers)
    storage.write(tensor, Node(sharded.placed_op(layout.leaf_op, placement), (), Buffer(array)))


def sharding_text(tensor: Tensor) -> str:
    """XLA's text for the tensor's sharding. It is empty for a tensor that was never marked and is not divided."""
    placement = marks.placement_of(tensor)
    return placement.text() if placement else ""


def _sharding_type(tensor: Tensor) -> ShardingType:
    grid = placement_or_whole(tensor).grid()
    if grid.shape[-1] == grid.size:
        return ShardingType.REPLICATED
    return ShardingType.TILED if grid.shape[-1] == 1 else ShardingType.PARTIAL


def _full_copy(tensor: Tensor) -> Tensor:
    return clear_sharding(tensor.clone())


def _as_marked(tensor: Tensor) -> tuple[Mesh, tuple[Any, ...]]:
    """The mesh and the spec of the mark, or for a sharding that XLA chose a mesh with an axis for each dimension."""
    grid = placement_or_whole(tensor).grid()
    return _marked_as.get(slot_of(tensor)) or (
        Mesh(grid, grid.shape),
        (*range(tensor.dim()),),
    )


#: What PyTorch/XLA's tensor subclass offers. As in that, `to_local` gives the whole tensor.
_ATTRIBUTES: dict[str, Callable[[Tensor], Any]] = {
    "global_tensor": lambda x: x,
    "local_shards": local_shards,
    "sharding_spec": sharding_text,
    "sharding_type": _sharding_type,
    "mesh_shape": lambda x: _as_marked(x)[0].mesh_shape,
    "partition_spec": lambda x: _as_marked(x)[1],
    "load_local_shards_": lambda x: lambda shards: load_local_shards(x, [shard.data for shard in shards]),
    "full_tensor": lambda x: lambda: _full_copy(x),
    "to_local": lambda x: lambda: x,
}


def _is_sharded(x: Any) -> bool:
    if type(x) not in storage.PLAIN_TYPES or not storage.is_xla(x):
        return False
    return slot_of(x) in _marked_as or marks.placement_of(x) is not None


class _AnySharded(type):
    def __instancecheck__(cls, x: Any) -> bool:
        return _is_sharded(x)


class ShardedTensor(metaclass=_AnySharded):
    """For `isinstance`. A sharded tensor is a plain one that also has `local_shards`, `sharding_spec` and the like."""


def mark_sharding(t: Tensor, mesh: Mesh, partition_spec: PartitionSpec) -> Tensor:
    """Divides the tensor over the mesh, and returns it. It stays so through later writes, until it is marked again.

    Args:
        partition_spec: for each dimension, None, an axis of the mesh by name or number, or a tuple of axes. The
            tensor is replicated along the axes that are not named.
    """
    placement = _placement_for(t, mesh, partition_spec)
    marks.mark(t, placement)
    _add_attributes(_ATTRIBUTES, _is_sharded)
    if marks.placement_of(t) == placement or slot_of(t) not in _marked_as:
        _marked_as[slot_of(t)] = mesh, tuple(partition_spec)
    return t


def hint_sharding(t: Tensor, mesh: Mesh, partition_spec: PartitionSpec) -> Tensor:
    """Asks for this sharding of the tensor's present value, and leaves any mark as it is."""
    marks.hint(t, _placement_for(t, mesh, partition_spec))
    return t


def _placement_for(tensor: Tensor, on: Mesh, spec: PartitionSpec) -> Placement:
    if not isinstance(tensor, Tensor) or not storage.is_xla(tensor):
        raise TypeError(f"Only a tensor on the xla device can be sharded, but got {tensor!r:.80}")
    return placement_on(on, spec, tensor.dim())


def clear_sharding(t: Tensor) -> Tensor:
    """Makes the tensor whole on every device."""
    mesh.devices()
    marks.clear(t)
    _marked_as.pop(slot_of(t), None)
    return t


class _WithGradients(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, tensor: Tensor, placement: Placement) -> Tensor:
        ctx.placement, copy = placement, tensor.clone()
        marks.mark(copy, placement)
        return copy

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return _WithGradients.apply(grad, ctx.placement), None


def mark_sharding_with_gradients(t: Tensor, mesh: Mesh, partition_spec: PartitionSpec) -> Tensor:
    """A copy with this sharding, whose gradient has it too."""
    return _WithGradients.apply(t, _placement_for(t, mesh, partition_spec))


def _add_attributes(attributes: dict[str, Callable[[Tensor], Any]], is_sharded: Callable[[Tensor], bool]) -> None:
    """Sharded tensors get these attributes. A subclass could not be a leaf's own alias, or pass through Dynamo."""
    for name in attributes.keys() - vars(Tensor).keys():
        setattr(Tensor, name, _OnlyWhen(is_sharded, name, attributes[name]))


class _OnlyWhen:
    def __init__(self, applies: Callable[[Tensor], bool], name: str, get: Callable[[Tensor], Any]) -> None:
        self._applies, self._name, self._get = applies, name, get

    def __get__(self, tensor: Any, owner: type) -> Any:
        if tensor is None:
            return self
        if not self._applies(tensor):
            raise AttributeError(f"{owner.__name__!r} object has no attribute {self._name!r}")
        return self._get(tensor)
