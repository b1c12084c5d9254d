"""Planners for `torch.distributed.checkpoint`, with which each process moves only its own shards."""

from collections import Counter
from typing import Any

import torch
from torch import Tensor
from torch.distributed.checkpoint import DefaultLoadPlanner, DefaultSavePlanner
from torch.distributed.checkpoint.metadata import ChunkStorageMetadata, MetadataIndex, TensorProperties
from torch.distributed.checkpoint.planner import LoadPlan, ReadItem, TensorWriteData, WriteItem, WriteItemType

from lazyxla import _torch_private
from lazyxla._backend import platform
from lazyxla._engine.engine import engine
from lazyxla._frontend import storage
from lazyxla._frontend.region import Region
from lazyxla._spmd import tensors

Offsets = tuple[int, ...]


class _Chunks(Tensor):
    """Stands in a state dict for a device tensor: its shape, and CPU tensors for this process's distinct parts."""

    __torch_function__ = _torch_private.no_torch_function  # type: ignore[assignment]

    chunks: dict[Offsets, Tensor]

    def __create_chunk_list__(self) -> list[ChunkStorageMetadata]:
        return [ChunkStorageMetadata(torch.Size(at), data.shape) for at, data in self.chunks.items() if data.numel()]

    def __create_write_items__(self, fqn: str, _: Any) -> list[WriteItem]:
        properties = TensorProperties(self.dtype)
        return [
            WriteItem(
                MetadataIndex(fqn, chunk.offsets),
                WriteItemType.SHARD,
                tensor_data=TensorWriteData(chunk, properties, self.shape),
            )
            for chunk in self.__create_chunk_list__()
        ]

    def __get_tensor_shard__(self, index: MetadataIndex) -> Tensor:
        return self.chunks[tuple(index.offset or ())]


def _stand_in(tensor: Tensor, chunks: dict[Offsets, Tensor]) -> _Chunks:
    result = torch.empty((), dtype=tensor.dtype, device="cpu").expand(tensor.shape).as_subclass(_Chunks)
    result.chunks = chunks
    return result


def _offsets(bounds: list[slice]) -> Offsets:
    return tuple(part.start for part in bounds)


def is_sharded(value: Any) -> bool:
    return isinstance(value, Tensor) and storage.is_xla(value) and platform.is_spmd() and value.numel() > 0


def snapshot(tensor: Tensor) -> Tensor:
    """A copy on the CPU of what this process has to save."""
    if not is_sharded(tensor):
        return tensor if isinstance(tensor, _Chunks) else tensor.detach().to("cpu", copy=True)
    shards = tensors.local_shards(tensor)
    return _stand_in(tensor, {_offsets(shard.indices): shard.unpadded_data.contiguous() for shard in shards})


class SavePlanner(DefaultSavePlanner):
    def set_up_planner(self, state_dict: Any, storage_meta: Any = None, is_coordinator: bool = False) -> None:
        super().set_up_planner(state_dict, storage_meta, is_coordinator)
        if any(map(is_sharded, self.state_dict.values())):
            engine.launch_all()
        self.state_dict = {key: snapshot(x) if is_sharded(x) else x for key, x in self.state_dict.items()}


class LoadPlanner(DefaultLoadPlanner):
    """Each tensor keeps its own sharding, whatever mesh the checkpoint was saved on."""

    def set_up_planner(self, state_dict: Any, *args: Any, **kwargs: Any) -> None:
        super().set_up_planner(state_dict, *args, **kwargs)
        self._targets = {key: x for key, x in self.state_dict.items() if is_sharded(x)}
        self.state_dict = self.state_dict | {key: _to_fill(x) for key, x in self._targets.items()}

    def finish_plan(self, new_plan: LoadPlan) -> LoadPlan:
        plan = super().finish_plan(new_plan)
        self._unread = Counter(item.dest_index.fqn for item in plan.items)
        for key in self._targets.keys() - self._unread.keys():
            # This process may hold only padding of it, and must still take part in the write.
            if self.metadata and key in self.metadata.state_dict_metadata:
                self._send(key)
        return plan

    def load_bytes(self, read_item: ReadItem, value: Any) -> None:
        super().load_bytes(read_item, value)
        if not self.flatten_state_dict:
            self.original_state_dict[read_item.dest_index.fqn] = self.state_dict[read_item.dest_index.fqn]

    def commit_tensor(self, read_item: ReadItem, tensor: Tensor) -> None:
        key = read_item.dest_index.fqn
        self._unread[key] -= 1
        if key in self._targets and not self._unread[key]:
            self._send(key)

    def _send(self, key: str) -> None:
        target, chunks = self._targets[key], self.state_dict.pop(key).chunks
        own = tensors.parts(tensors.placement_or_whole(target), target.shape)
        tensors.load_local_shards(target, [chunks[_offsets(bounds)] for _, bounds, _ in own])


def _to_fill(tensor: Tensor) -> _Chunks:
    own = [bounds for _, bounds, _ in tensors.parts(tensors.placement_or_whole(tensor), tensor.shape)]
    shapes = {_offsets(bounds): [part.stop - part.start for part in bounds] for bounds in own}
    return _stand_in(tensor, {at: torch.empty(shape, dtype=tensor.dtype, device="cpu") for at, shape in shapes.items()})


def prime_optimizer(optimizer: torch.optim.Optimizer) -> torch.optim.Optimizer:
    """Has the optimizer make its state, so that a checkpoint has something to load into. Parameters do not change."""
    parameters = [each for group in optimizer.param_groups for each in group["params"] if each.requires_grad]
    before = [(parameter.detach().clone(), parameter.grad) for parameter in parameters]
    with Region(), torch.no_grad():
        for parameter in parameters:
            parameter.grad = torch.zeros_like(parameter)
        optimizer.step()
        for parameter, (value, grad) in zip(parameters, before):
            parameter.copy_(value).grad = grad
    return optimizer
