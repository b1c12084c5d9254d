"""Indexing by boolean masks and by CPU tensors, reduced to what the lowerings take."""

from collections.abc import Sequence

import torch
from torch import Tensor

from lazyxla._frontend import storage
from lazyxla._frontend.kernel_table import declare, decomposition
from lazyxla._frontend.recorder import recording_kernel
from lazyxla._frontend.sizes import selections

Indices = Sequence[Tensor | None]


_index = recording_kernel("aten::index.Tensor", "aten::index.Tensor")
_index_out = recording_kernel("aten::index.Tensor_out", "aten::index.Tensor")


def is_mask(index: Tensor | None) -> bool:
    return index is not None and index.dtype in (torch.bool, torch.uint8)


def on_device(indices: Indices) -> list[Tensor | None]:
    return [index if index is None or storage.is_xla(index) else index.to("xla") for index in indices]


def check_masks(tensor: Tensor, indices: Indices) -> None:
    dim = 0
    for index in indices:
        width = index.dim() if index is not None and is_mask(index) else 1
        if dim + width > tensor.dim():
            raise IndexError(f"too many indices for tensor of dimension {tensor.dim()} (got {len(indices)})")
        if index is not None and is_mask(index):
            for at, size in enumerate(index.shape):
                if size != tensor.shape[dim + at]:
                    raise IndexError(
                        f"The shape of the mask {list(index.shape)} at index {at} does not match "
                        f"the shape of the indexed tensor {list(tensor.shape)} at index {dim + at}"
                    )
        dim += width


def without_masks(tensor: Tensor, indices: Indices) -> list[Tensor | None]:
    """The same selection by integer indices on the device. A mask on the CPU is counted there."""
    if not any(map(is_mask, indices)):
        return on_device(indices)
    check_masks(tensor, indices)
    expanded: list[Tensor | None] = []
    for index in indices:
        if index is None or not is_mask(index):
            expanded.append(index)
        else:
            expanded += (index.nonzero() if storage.is_xla(index) else selections.nonzero_of_cpu_mask(index)).unbind(1)
    return on_device(expanded)


def index(tensor: Tensor, indices: Indices) -> Tensor:
    if not storage.is_xla(tensor):
        raise RuntimeError(
            f"indices should be either on cpu or on the same device as the indexed tensor ({tensor.device})"
        )
    return _index(tensor, without_masks(tensor, indices))


@decomposition("index.Tensor_out")
def index_out(tensor: Tensor, indices: Indices, *, out: Tensor) -> Tensor:
    return _index_out(tensor, without_masks(tensor, indices), out=out)


def _fills_selection(tensor: Tensor, indices: Indices, values: Tensor) -> bool:
    """Whether one mask selects, and every position that it selects gets the same values."""
    given = [(dim, index) for dim, index in enumerate(indices) if index is not None]
    if len(given) != 1 or not is_mask(given[0][1]):
        return False
    check_masks(tensor, indices)
    dim, mask = given[0]
    after = tensor.dim() - dim - mask.dim()
    count = values.shape[-after - 1] if values.dim() > after else 1
    return type(count) is int and count == 1


def _index_put(name: str, lowered_name: str) -> None:
    record = recording_kernel(f"aten::{name}", f"aten::{lowered_name}")

    def index_put(tensor: Tensor, indices: Indices, values: Tensor, *flags: bool) -> object:
        if _fills_selection(tensor, indices, values):
            masks = [index if index is None else index.bool() for index in on_device(indices)]
            return record(tensor, masks, values, *flags)
        return record(tensor, without_masks(tensor, indices), values, *flags)

    declare(name, index_put)


declare("index.Tensor", index)
_index_put("index_put", "index_put")
_index_put("index_put_", "index_put")
_index_put("_index_put_impl_", "_index_put_impl_")
