"""Planners for `torch.distributed.checkpoint`, with which each process moves only its own shards."""

import io
from collections import Counter
from typing import Any, TypeGuard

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
from lazyxla._spmd import shards

Offsets = tuple[int, ...]


class _Chunks(Tensor):
    """Stands in a state dict for a device tensor: its shape, and CPU tensors for this process's distinct parts."""

    __torch_function__ = _torch_private.no_torch_function

    chunks: dict[Offsets, Tensor]

    def __create_chunk_list__(self) -> list[ChunkStorageMetadata]:
        return [ChunkStorageMetadata(torch.Size(at), data.shape) for at, data in self.chunks.items() if data.numel()]

    def __create_write_items__(self, fqn: str, _: object) -> list[WriteItem]:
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


def _parts_of(tensor: Tensor) -> list[shards.Part]:
    return shards.local_parts(shards.placement_or_whole(tensor), tensor.shape)


def _is_sharded(value: object) -> TypeGuard[Tensor]:
    return isinstance(value, Tensor) and storage.is_xla(value) and platform.is_spmd() and value.numel() > 0


def snapshot(tensor: Tensor) -> Tensor:
    """A copy on the CPU of what this process has to save."""
    if not _is_sharded(tensor):
        return tensor if isinstance(tensor, _Chunks) else tensor.detach().to("cpu", copy=True)
    chunks = {tuple(at.start for at in x.indices): x.unpadded_data.contiguous() for x in shards.local_shards(tensor)}
    return _stand_in(tensor, chunks)


class SavePlanner(DefaultSavePlanner):
    """Pass it as `planner` to `torch.distributed.checkpoint.save`, and each process writes only its own shards."""

    def set_up_planner(
        self, state_dict: dict[str, Any], storage_meta: Any = None, is_coordinator: bool = False
    ) -> None:
        """Runs what is pending, and copies this process's shards to the CPU."""
        super().set_up_planner(state_dict, storage_meta, is_coordinator)
        if any(map(_is_sharded, self.state_dict.values())):
            engine.launch_all()
        self.state_dict = {key: snapshot(x) if _is_sharded(x) else x for key, x in self.state_dict.items()}


class LoadPlanner(DefaultLoadPlanner):
    """Pass it as `planner` to `torch.distributed.checkpoint.load`, and each process reads only its own shards.

    Each tensor keeps its own sharding, whatever mesh the checkpoint was saved on.
    """

    def set_up_planner(self, state_dict: dict[str, Any], *args: Any, **kwargs: Any) -> None:
        """Makes a CPU tensor to read each of this process's shards into."""
        super().set_up_planner(state_dict, *args, **kwargs)
        self._targets = {key: x for key, x in self.state_dict.items() if _is_sharded(x)}
        self.state_dict = self.state_dict | {key: _to_fill(x) for key, x in self._targets.items()}

    def finish_plan(self, new_plan: LoadPlan) -> LoadPlan:
        """Counts the reads that each tensor waits for."""
        plan = super().finish_plan(new_plan)
        self._unread = Counter(item.dest_index.fqn for item in plan.items)
        for key in self._targets.keys() - self._unread.keys():
            # This process may hold only padding of the tensor, and must still take part in the write.
            if self.metadata and key in self.metadata.state_dict_metadata:
                self._send(key)
        return plan

    def load_bytes(self, read_item: ReadItem, value: io.BytesIO) -> None:
        """Loads a value that is no tensor into the caller's state dict."""
        super().load_bytes(read_item, value)
        if not self.flatten_state_dict:
            self.original_state_dict[read_item.dest_index.fqn] = self.state_dict[read_item.dest_index.fqn]

    def commit_tensor(self, read_item: ReadItem, tensor: Tensor) -> None:
        """Sends a tensor's shards to the devices once the last has been read."""
        key = read_item.dest_index.fqn
        self._unread[key] -= 1
        if key in self._targets and not self._unread[key]:
            self._send(key)

    def _send(self, key: str) -> None:
        target, chunks = self._targets[key], self.state_dict.pop(key).chunks
        shards.load_local_shards(target, [chunks[part.offsets] for part in _parts_of(target)])


def _to_fill(tensor: Tensor) -> _Chunks:
    chunks = {part.offsets: torch.empty(part.shape, dtype=tensor.dtype, device="cpu") for part in _parts_of(tensor)}
    return _stand_in(tensor, chunks)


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
