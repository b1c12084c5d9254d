"""Tensors that share memory: the overlaps that PyTorch refuses, and moving a tensor to another place."""

import warnings
from collections.abc import Iterable

from torch import SymInt, Tensor, UntypedStorage

from lazyxla import _torch_private
from lazyxla._frontend import storage
from lazyxla._frontend.layout import Layout, Symbolic, layout_of
from lazyxla._frontend.slot import slot_of


def overlap_error() -> RuntimeError:
    return RuntimeError(
        "unsupported operation: more than one element of the written-to tensor refers to a single memory location. "
        "Please clone() the tensor before performing the operation."
    )


def partial_overlap_error() -> RuntimeError:
    return RuntimeError(
        "unsupported operation: some elements of the input tensor and the written-to tensor refer to a "
        "single memory location. Please clone() the tensor before performing the operation."
    )


def check_overlap(target: Tensor, sources: Iterable[object]) -> None:
    """Refuses, as the CPU does, an elementwise write whose input is a different part of the same bytes."""
    memory = target.untyped_storage()
    for source in sources:
        if source is target or not isinstance(source, Tensor) or source.untyped_storage() is not memory:
            continue
        ours, theirs = layout_of(target), layout_of(source)
        if not (ours.is_dense and theirs.is_dense and ours.numel and theirs.numel):
            continue
        start, other = target.storage_offset() * ours.dtype.itemsize, source.storage_offset() * theirs.dtype.itemsize
        is_same = (start, ours.nbytes, ours.stride) == (other, theirs.nbytes, theirs.stride)
        if not is_same and start < other + theirs.nbytes and other < start + ours.nbytes:
            raise partial_overlap_error()


def restride(
    tensor: Tensor, layout: Layout, memory: UntypedStorage | None = None, offset: int | SymInt | None = None
) -> Tensor:
    """Gives the tensor this layout on `memory` or on its own storage, which grows if it must."""
    memory = tensor.untyped_storage() if memory is None else memory
    start = tensor.storage_offset() if offset is None else offset
    if _torch_private.is_symbolic(tensor):
        raise Symbolic
    if memory.device.type != "xla":
        raise RuntimeError(f'Attempted to set the storage of an xla tensor to a storage on device "{memory.device}".')
    if not isinstance(base := slot_of(memory).layout, Layout):
        raise Symbolic
    if not isinstance(start, int):
        raise Symbolic
    if start < 0:
        raise RuntimeError(f"Tensor: invalid storage offset {start}")
    needed = start * layout.dtype.itemsize + layout.nbytes
    if layout.numel and needed > base.nbytes:
        storage.resize(memory, needed)
    _torch_private.set_storage(tensor, memory, start, layout.shape, layout.stride)
    return tensor


def write_out(out: Tensor, result: Tensor) -> Tensor:
    """Writes an op's result to its `out=` argument. An `out` of another shape takes the result's layout."""
    if out.shape != result.shape:
        if out.numel():
            warnings.warn(
                f"An output with one or more elements was resized since it had shape {list(out.shape)}, which does "
                f"not match the required output shape {list(result.shape)}. This behavior is deprecated.",
                stacklevel=2,
            )
        restride(out, layout_of(result))
    return out.copy_(result)
