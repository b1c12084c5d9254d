"""Moves the values of tensors between the device and the CPU."""

import contextlib
from collections.abc import Iterable, Iterator

import numpy as np
import torch

from lazyxla._backend import platform
from lazyxla._backend.devices import HostArray
from lazyxla._diagnostics import events
from lazyxla._engine import transfer
from lazyxla._engine.engine import engine
from lazyxla._engine.node import Node
from lazyxla._frontend import storage
from lazyxla._frontend.layout import Layout, contiguous, layout_of, like
from lazyxla._frontend.slot import slot_of
from lazyxla._ir.window import storage_order
from lazyxla._lowering.dtypes import TO_NUMPY
from lazyxla._torch_private.sparse import parts_of

#: From an accelerator, a view is sliced on the device if that saves moving this many bytes.
_WORTH_A_PROGRAM = 16 << 20


def compute(tensors: Iterable[torch.Tensor]) -> None:
    """Runs what these tensors need as one program, ahead of reading each."""
    engine.compute(_nodes(tensors))


@contextlib.contextmanager
def reading(tensors: Iterable[torch.Tensor]) -> Iterator[None]:
    """Computes these tensors, or raises the error of one, and reports the reads in the block as a single read."""
    nodes = _nodes(tensors)
    if not nodes:
        yield
        return
    with events.host_read(runs_ops=any(node.result is None for node in nodes)):
        engine.compute(nodes)
        yield


def _nodes(tensors: Iterable[torch.Tensor]) -> list[Node]:
    return [node for tensor in tensors for part in parts_of(tensor) if (node := slot_of(part).node) is not None]


def download(tensor: torch.Tensor) -> torch.Tensor:
    """A new CPU tensor with this one's values, laid out as its clone would be."""
    return with_flags_of(tensor, _download_view(*storage.locate(tensor)))


def download_for(tensor: torch.Tensor, device: torch.device) -> torch.Tensor:
    """`download`, but straight to `device` if that is a GPU beside the platform's own."""
    if device.type == "cpu" or not tensor.numel() or not engine.start().is_beside(device):
        return download(tensor)
    old, node = storage.read(tensor)
    new = like(old, old.dtype)
    result = torch.empty_strided(new.shape, new.stride, dtype=new.dtype, device=device)
    transfer.download_beside(node, result)
    return result


def download_bytes(tensor: torch.Tensor, start: int, stop: int) -> torch.Tensor:
    """A range of the bytes of the tensor's storage, on a CPU storage of just that size."""
    node, base, _, _ = storage.locate(tensor)
    if stop - start == base.nbytes:
        whole = _download_view(node, base, base, 0)
        return torch.empty(0, dtype=torch.uint8, device="cpu").set_(whole.untyped_storage())
    return _download_view(node, base, contiguous((stop - start,), torch.uint8), start)


def _download_view(node: Node | None, base: Layout, layout: Layout, offset: int) -> torch.Tensor:
    result = empty_on_cpu(like(layout, layout.dtype))
    if node is None or layout.numel == 0:
        return result.zero_()
    if layout is base:
        transfer.download(node, result)
    elif platform.name() != "cpu" and base.nbytes - result.nbytes > _WORTH_A_PROGRAM:
        transfer.download(storage.view(node, base, layout, offset), result)
    else:
        # The storage's value is kept anyway, and a view taken on the host needs no program.
        transfer.download(node, result, lambda value: strided(value, base.stride, layout, offset))
    return result


def strided(value: HostArray, base_stride: tuple[int, ...], layout: Layout, offset: int) -> HostArray:
    """A view on the bytes of a storage whose value is `value`."""
    memory = np.ascontiguousarray(value.transpose(storage_order(base_stride))).reshape(-1).view(np.uint8)
    itemsize = layout.dtype.itemsize
    strides = [step * itemsize for step in layout.stride]
    return np.ndarray(layout.shape, TO_NUMPY[layout.dtype], memory.data, offset * itemsize, strides)


def with_flags_of(tensor: torch.Tensor, result: torch.Tensor) -> torch.Tensor:
    """Applies the tensor's conjugate and negative bits to `result`, in place."""
    if tensor.is_conj():
        result.conj_physical_()
    return result.neg_() if tensor.is_neg() else result


def empty_on_cpu(layout: Layout) -> torch.Tensor:
    return torch.empty_strided(layout.shape, layout.stride, dtype=layout.dtype, device="cpu")


def upload(source: torch.Tensor, layout: Layout | None = None) -> torch.Tensor:
    """A new device tensor with the values of a CPU tensor."""
    refuse_unless_strided(source)
    layout = layout or like(layout_of(source), source.dtype)
    return storage.new_tensor(layout, transfer.upload(source, layout.leaf_op) if layout.numel else None)


def refuse_unless_strided(tensor: torch.Tensor) -> None:
    kind = "nested" if tensor.is_nested else "quantized" if tensor.is_quantized else tensor.layout
    if kind != torch.strided:
        raise unsupported_kind(kind)


def unsupported_kind(kind: object) -> RuntimeError:
    return RuntimeError(
        f"The xla device holds only dense and sparse tensors, not {kind} ones. Keep this tensor on the CPU."
    )
