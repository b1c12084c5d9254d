"""Marks tensors, and shows which part of one each device holds."""

import enum
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np
import torch
from torch import Tensor

from lazyxla import _torch_private
from lazyxla._device import storage
from lazyxla._device.layout import layout_of
from lazyxla._dynamic import padded
from lazyxla._graph.node import Node
from lazyxla._lowering.placement import Placement
from lazyxla._runtime import executor, platform, sharded, transfer
from lazyxla._spmd import marks, mesh
from lazyxla._spmd.mesh import Mesh, PartitionSpec, placement_on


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
    executor.compute([padded.read(tensor).node])
    node = padded.read(tensor).node
    executor.compute([node])
    buffers = {shard.device: shard.data for shard in node.value.addressable_shards}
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
    storage.write(tensor, Node(sharded.data_op(layout.data, placement), (), array))


def sharding_text(tensor: Tensor) -> str:
    """XLA's text for the tensor's sharding. It is empty for a tensor that was never marked and is not divided."""
    placement = marks.placement_of(tensor)
    return placement.text() if placement else ""


class ShardedTensor(Tensor):
    """An alias of a marked tensor, with its shards to look at. Ops on it give plain tensors."""

    __torch_function__ = _torch_private.no_torch_function  # type: ignore[assignment]

    mesh: Mesh
    partition_spec: tuple[Any, ...]
    global_tensor: Tensor

    def detach(self) -> "ShardedTensor":
        """Keeps the type, as `nn.Parameter` demands."""
        return _wrap(self.global_tensor.detach(), self.mesh, self.partition_spec)

    def __deepcopy__(self, memo: dict[int, Any]) -> Tensor:
        copy = mark_sharding(Tensor.detach(self).clone(), self.mesh, self.partition_spec)
        copy.__dict__ = self.__dict__ | copy.__dict__
        return copy.requires_grad_(self.requires_grad)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return Tensor.detach(self).requires_grad_(self.requires_grad).__reduce_ex__(protocol)

    @property
    def mesh_shape(self) -> tuple[int, ...]:
        return self.mesh.mesh_shape

    @property
    def local_shards(self) -> list[Shard]:
        return local_shards(self)

    def load_local_shards_(self, shards: Sequence[Shard]) -> None:
        load_local_shards(self, [shard.data for shard in shards])

    @property
    def sharding_spec(self) -> str:
        return sharding_text(self)

    @property
    def sharding_type(self) -> ShardingType:
        grid = placement_or_whole(self).grid()
        if grid.shape[-1] == grid.size:
            return ShardingType.REPLICATED
        return ShardingType.TILED if grid.shape[-1] == 1 else ShardingType.PARTIAL

    def full_tensor(self) -> Tensor:
        """A copy that is whole on every device."""
        copy = self.clone()
        marks.clear(copy)
        return copy

    def to_local(self) -> Tensor:
        """As in PyTorch/XLA, the whole tensor: a program sees no single device."""
        return self.global_tensor


def _wrap(tensor: Tensor, on: Mesh, spec: PartitionSpec) -> ShardedTensor:
    alias = tensor.as_subclass(ShardedTensor)
    alias.global_tensor, alias.mesh, alias.partition_spec = unwrap(tensor), on, tuple(spec)
    return alias


def wrap_if_sharded(x: Any) -> Any:
    """A `ShardedTensor` for a tensor that has a sharding. Its mesh has an axis for each dimension, and one more."""
    placement = marks.placement_of(x) if isinstance(x, Tensor) and not isinstance(x, ShardedTensor) else None
    if placement is None:
        return x
    grid = placement.grid()
    return _wrap(x, Mesh(grid, grid.shape), tuple(range(x.dim())))


def unwrap(tensor: Tensor) -> Tensor:
    return tensor.global_tensor if isinstance(tensor, ShardedTensor) else tensor


def mark_sharding(t: Tensor, mesh: Mesh, partition_spec: PartitionSpec) -> ShardedTensor:
    """Divides the tensor over the mesh, in place. It stays so through later writes, until it is marked again.

    Args:
        partition_spec: for each dimension, None, an axis of the mesh by name or number, or a tuple of axes. The
            tensor is replicated along the axes that are not named.
    """
    if not isinstance(t, Tensor):
        raise TypeError(f"Only a tensor can be sharded, but got {type(t).__name__}")
    marks.mark(t, placement_on(mesh, partition_spec, t.dim()))
    return _wrap(t, mesh, partition_spec)


def clear_sharding(t: Tensor) -> Tensor:
    """Makes the tensor whole on every device."""
    mesh.devices()
    marks.clear(t)
    return unwrap(t)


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
    return _WithGradients.apply(t, placement_on(mesh, partition_spec, t.dim()))
