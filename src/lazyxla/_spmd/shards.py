"""Reads and writes the part of a tensor that each of this process's devices holds."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import jax
import numpy as np
import torch
from torch import Tensor

from lazyxla._backend import platform, sharded
from lazyxla._engine import refitting, transfer
from lazyxla._engine.engine import engine
from lazyxla._engine.node import Buffer, Node
from lazyxla._frontend import storage
from lazyxla._frontend.layout import layout_of
from lazyxla._frontend.sizes import padded
from lazyxla._lowering.placement import Placement
from lazyxla._spmd import marks, mesh


@dataclass
class Shard:
    """A CPU copy of one device's buffer."""

    #: The copy ends in padding where the mesh does not divide the tensor.
    data: Tensor
    indices: list[slice]
    shard_device: str
    #: The device's number among those that hold the same part.
    replica_id: int

    @property
    def unpadded_data(self) -> Tensor:
        """`data` without the padding, which equals `tensor[indices]`."""
        return self.data[tuple(slice(part.stop - part.start) for part in self.indices)]


class Part(NamedTuple):
    """The block of a tensor that one device holds, without padding."""

    device: int
    offsets: tuple[int, ...]
    shape: tuple[int, ...]
    replica: int

    @property
    def indices(self) -> list[slice]:
        return [slice(start, start + size, 1) for start, size in zip(self.offsets, self.shape)]


def placement_or_whole(tensor: Tensor) -> Placement:
    mesh.devices()  # Raises unless SPMD is on.
    return marks.placement_of(tensor) or sharded.everywhere(tensor.dim())


def _tile_shape(placement: Placement, shape: Sequence[int]) -> tuple[int, ...]:
    return tuple(size // count for size, count in zip(placement.buffer_shape(shape), placement.tiles))


def local_parts(placement: Placement, shape: Sequence[int]) -> list[Part]:
    """The part for each of this process's devices."""
    grid, tile_shape, found = placement.grid(), _tile_shape(placement, shape), []
    for device in map(mesh.devices().index, engine.start().devices):
        *tile, replica = np.argwhere(grid == device)[0].tolist()
        offsets = tuple(min(at * step, size) for at, step, size in zip(tile, tile_shape, shape))
        sizes = tuple(min(step, size - start) for start, step, size in zip(offsets, tile_shape, shape))
        found.append(Part(device, offsets, sizes, replica))
    return found


def local_shards(tensor: Tensor) -> list[Shard]:
    """The buffers of this process's devices. Runs what the tensor needs."""
    # The first run puts the tensor's mark back, which can give the tensor another node.
    engine.compute([padded.read(tensor).node])
    node = padded.read(tensor).node
    engine.compute([node])
    with engine.lock:
        refitting.refit(node, node.op.spec.shape)
    buffers = {mesh.devices().index(shard.device): shard.data for shard in node.buffer.get().addressable_shards}
    kind = platform.name().upper()
    return [
        Shard(transfer.to_torch(buffers[part.device]), part.indices, f"{kind}:{part.device}", part.replica)
        for part in local_parts(sharded.placement_of(node.op), node.op.spec.shape)
    ]


def load_local_shards(tensor: Tensor, shards: Sequence[Tensor]) -> None:
    """Gives the tensor these buffers, one for each of this process's devices, padded or not."""
    placement, layout = placement_or_whole(tensor), layout_of(tensor)
    parts, tile_shape, buffers = local_parts(placement, layout.shape), _tile_shape(placement, layout.shape), []
    if len(shards) != len(parts):
        raise ValueError(f"This process has {len(parts)} devices, but got {len(shards)} shards")
    if not engine.start().runs_programs:
        return  # A preview's tensors have no values to replace.
    with jax.enable_x64(True):
        for part, data in zip(parts, shards):
            if data.shape not in (tile_shape, part.shape):
                raise ValueError(f"A shard must have shape {list(tile_shape)}, but got {list(data.shape)}")
            buffer = torch.zeros(tile_shape, dtype=tensor.dtype, device="cpu")
            buffer[tuple(map(slice, data.shape))] = data
            buffers.append(jax.device_put(transfer.as_numpy(buffer), mesh.devices()[part.device]))
        shape = placement.buffer_shape(layout.shape)
        array = jax.make_array_from_single_device_arrays(shape, sharded.sharding(placement), buffers)
    storage.write(tensor, Node(sharded.placed_op(layout.leaf_op, placement), (), Buffer(array)))
