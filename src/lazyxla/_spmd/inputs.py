"""Uploads batches already divided among the devices."""

import copy
from collections.abc import Mapping, MutableMapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from lazyxla._backend import sharded
from lazyxla._containers import Data, map_tensors
from lazyxla._engine import transfer
from lazyxla._engine.engine import engine
from lazyxla._frontend import storage
from lazyxla._frontend.layout import layout_of, like
from lazyxla._spmd import marks, mesh
from lazyxla._spmd.mesh import Mesh, PartitionSpec, placement_on
from lazyxla._spmd.shards import load_local_shards, local_parts
from lazyxla._spmd.tensors import mark_sharding


@dataclass
class ShardingSpec:
    """How a loader shards the tensors of a batch that have as many dimensions as the spec has entries.

    With `minibatch`, each process's loader gives only that process's rows of the batch.
    """

    mesh: Mesh
    partition_spec: PartitionSpec
    minibatch: bool = False

    def __post_init__(self) -> None:
        self._placement = placement_on(self.mesh, self.partition_spec, len(self.partition_spec))

    def can_apply(self, t: Tensor) -> bool:
        """Whether the tensor has as many dimensions as the spec has entries."""
        return t.dim() == len(self.partition_spec)

    def apply(self, t: Tensor) -> None:
        """Marks a device tensor with this mesh and spec."""
        mark_sharding(t, self.mesh, self.partition_spec)

    def upload(self, source: Tensor) -> Tensor:
        """Moves a tensor to the device, and sends each device only its part."""
        if not self.can_apply(source):
            return source.to("xla")
        processes = len(mesh.devices()) // len(engine.start().devices)
        if self.minibatch and processes > 1:
            return self._upload_own_rows(source, processes)
        if not source.is_cpu or source.requires_grad or not source.numel():
            return mark_sharding(source.to("xla"), self.mesh, self.partition_spec)
        layout = like(layout_of(source), source.dtype)
        return storage.new_tensor(layout, transfer.upload(source, sharded.placed_op(layout.leaf_op, self._placement)))

    def _upload_own_rows(self, source: Tensor, processes: int) -> Tensor:
        result = torch.empty(len(source) * processes, *source.shape[1:], dtype=source.dtype, device="xla")
        parts = local_parts(self._placement, result.shape)
        starts, rows = sorted({part.offsets[0] for part in parts}), len(result) // self._placement.tiles[0]
        if len(result) % self._placement.tiles[0] or len(starts) * rows != len(source):
            raise ValueError(
                f"With minibatch=True each process's devices must hold exactly its {len(source)} rows, but the spec "
                f"{self.partition_spec} divides the {len(result)} rows of the batch {self._placement.tiles[0]} ways"
            )
        marks.remember(result, self._placement)
        pieces = [source.narrow(0, starts.index(part.offsets[0]) * rows, rows)[:, *part.indices[1:]] for part in parts]
        load_local_shards(result, pieces)
        return result


Sharding = ShardingSpec | Mapping[Any, ShardingSpec] | None


def upload(batch: Data, sharding: Sharding) -> Data:
    """The batch with its tensors on the device, divided as `sharding` says."""
    if sharding is None:
        return map_tensors(batch, lambda tensor: tensor.to("xla"))
    if isinstance(sharding, ShardingSpec):
        return map_tensors(batch, sharding.upload)
    if not isinstance(sharding, Mapping):
        raise TypeError(f"Expected a ShardingSpec or a dict of them, but got {type(sharding).__name__}")
    if not isinstance(batch, MutableMapping) or not batch.keys() <= sharding.keys():
        raise ValueError(f"The batch must be a dict whose keys all have a ShardingSpec, and those are {list(sharding)}")
    result = copy.copy(batch)
    result.update({key: upload(value, sharding[key]) for key, value in batch.items()})
    return result
