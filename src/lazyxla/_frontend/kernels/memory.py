"""The kernels that allocate, copy, resize and alias tensors."""

import functools
import math
from collections.abc import Sequence

import torch
from torch import Tensor, UntypedStorage

from lazyxla import _torch_private
from lazyxla._backend import platform
from lazyxla._diagnostics.registry import counters
from lazyxla._engine import transfer
from lazyxla._engine.engine import engine
from lazyxla._frontend import aliasing, device_index, host, rebinding, storage
from lazyxla._frontend.kernel_table import declare, decomposition
from lazyxla._frontend.layout import MAX_ELEMENTS, Layout, Symbolic, contiguous, layout_of, like
from lazyxla._frontend.op_modes import under_modes
from lazyxla._frontend.op_rules import AUTOGRAD_KEY, DEVICE_KEY
from lazyxla._ir.op import Number
from lazyxla._tables import TABLE_LIMIT

_TO_COPY, _COPY = torch.ops.aten._to_copy.default, torch.ops.aten.copy_.default

#: The CPU's kernels for these touch only sizes, strides and offsets.
METADATA_OPS = ("as_strided", "view", "_reshape_alias", "unfold", "view_as_real", "view_as_complex", "is_set_to")

for _name in METADATA_OPS:
    declare(_name, _torch_private.kernel_at(_torch_private.find_op(f"aten::{_name}"), "CPU"), needs_fixed_sizes=True)


def check_placement(layout: torch.layout | None, device: torch.device | None) -> None:
    platform.name()
    device_index.check(device)
    if layout not in (None, torch.strided):
        raise host.unsupported_kind(layout)


@functools.lru_cache(TABLE_LIMIT)
def _new_layout(
    size: tuple[int, ...], stride: tuple[int, ...] | None, dtype: torch.dtype, memory_format: torch.memory_format | None
) -> Layout:
    is_plain = stride is None and memory_format in (None, torch.contiguous_format)
    if is_plain and min(size, default=1) > 0 and math.prod(size) < MAX_ELEMENTS:
        return contiguous(size, dtype)
    with _torch_private.plain_dispatch():
        if stride is not None:
            return layout_of(torch.empty_strided(size, stride, dtype=dtype, device="meta"))
        return layout_of(torch.empty(size, dtype=dtype, device="meta", memory_format=memory_format))


def new_layout(
    size: Sequence[int],
    stride: Sequence[int] | None,
    dtype: torch.dtype | None,
    memory_format: torch.memory_format | None = None,
) -> Layout:
    """The layout of a new tensor, with PyTorch's errors for sizes and strides that are not valid."""
    if not all(type(number) is int for number in (*size, *(stride or ()))):
        raise Symbolic
    strides = None if stride is None else tuple(stride)
    return _new_layout(tuple(size), strides, dtype or torch.get_default_dtype(), memory_format)


@decomposition("empty.memory_format", "empty_strided", "_efficientzerotensor")
def empty(
    size: Sequence[int],
    stride: Sequence[int] | None = None,
    *,
    dtype: torch.dtype | None = None,
    layout: torch.layout | None = None,
    device: torch.device | None = None,
    pin_memory: bool | None = None,
    memory_format: torch.memory_format | None = None,
) -> Tensor:
    check_placement(layout, device)
    if pin_memory:
        raise RuntimeError("Only dense CPU tensors can be pinned")
    return storage.new_tensor(new_layout(size, stride, dtype, memory_format), None)


@decomposition("clone", "_to_copy")
def to_copy(
    source: Tensor,
    *,
    dtype: torch.dtype | None = None,
    layout: torch.layout | None = None,
    device: torch.device | None = None,
    pin_memory: bool | None = None,
    non_blocking: bool = False,
    memory_format: torch.memory_format | None = None,
) -> Tensor:
    """Neither `pin_memory` nor `non_blocking` can matter: a transfer is complete when it returns."""
    if device is not None and device.type != "xla":
        if device.type == "meta":
            return torch.empty_like(source, dtype=dtype, device=device, memory_format=memory_format)
        return host.download_for(source, device).to(device, dtype, memory_format=memory_format or torch.preserve_format)
    check_placement(layout, device)
    if not storage.is_xla(source):
        host.refuse_unless_strided(source)
        return host.upload(source, like(layout_of(source), dtype or source.dtype, memory_format))
    old, node = storage.read(source)
    new = like(old, dtype or old.dtype, memory_format)
    if new.dtype == old.dtype:
        return storage.new_tensor(new, node)
    return under_modes(
        _TO_COPY, (source,), {"dtype": dtype}, lambda: storage.new_tensor(new, storage.convert(node, new))
    )


@decomposition("copy_")
def copy_(target: Tensor, source: Tensor, non_blocking: bool = False) -> Tensor:
    if not storage.is_xla(target):
        return target.copy_(host.download_for(source, target.device))
    if not isinstance(source, Tensor):
        source = torch.tensor(source, dtype=target.dtype, device="cpu")
    host.refuse_unless_strided(source)
    layout = storage.locate(target)[2]
    if not _broadcasts(layout_of(source).shape, layout.shape):
        torch.empty(source.shape, device="meta").expand(layout.shape)  # For its error.
    if not layout.is_dense and layout.overlaps_itself:
        raise aliasing.overlap_error()
    if storage.is_xla(source):
        aliasing.check_overlap(target, (source,))
        under_modes(_COPY, (target, source), {}, lambda: _copy_on_device(target, source))
    elif layout.numel:
        storage.write(target, transfer.upload(source, contiguous(source.shape, layout.dtype).leaf_op))
    return target


def _broadcasts(shape: tuple[int, ...], to: tuple[int, ...]) -> bool:
    return shape == to or (len(shape) <= len(to) and all(a in (1, b) for a, b in zip(shape[::-1], to[::-1])))


def _copy_on_device(target: Tensor, source: Tensor) -> Tensor:
    with engine.lock:
        storage.write(target, storage.read(source)[1])
    return target


@decomposition("_local_scalar_dense")
def item(tensor: Tensor) -> Number:
    value = host.download(tensor).item()
    counters["aten::_local_scalar_dense"] += 1
    return value


@decomposition("equal")
def equal(a: Tensor, b: Tensor) -> bool:
    for tensor in (a, b):
        storage.locate(tensor)
    return a.shape == b.shape and bool((a == b).all())


@decomposition("resize_")
def resize_(tensor: Tensor, size: Sequence[int], *, memory_format: torch.memory_format | None = None) -> Tensor:
    layout = new_layout(size, None, tensor.dtype, memory_format)
    if storage.locate(tensor)[2].shape == layout.shape and memory_format is None:
        return tensor
    return aliasing.restride(tensor, layout)


@decomposition("set_.source_Storage_storage_offset")
def set_window(
    tensor: Tensor, memory: UntypedStorage, offset: int | torch.SymInt, size: Sequence[int], stride: Sequence[int] = ()
) -> Tensor:
    return aliasing.restride(tensor, new_layout(size, stride or None, tensor.dtype), memory, offset)


@decomposition("set_.source_Storage")
def set_storage(tensor: Tensor, memory: UntypedStorage) -> Tensor:
    return set_window(tensor, memory, 0, [memory.nbytes() // tensor.dtype.itemsize])


@decomposition("set_.source_Tensor")
def set_tensor(tensor: Tensor, source: Tensor) -> Tensor:
    if source.dtype != tensor.dtype:
        raise RuntimeError(f"Could not set tensor of type {source.dtype} to a tensor of type {tensor.dtype}")
    return set_window(tensor, source.untyped_storage(), source.storage_offset(), source.shape, source.stride())


@decomposition("set_")
def set_empty(tensor: Tensor) -> Tensor:
    return set_tensor(tensor, empty([0], dtype=tensor.dtype))


@decomposition("record_stream")
def record_stream(tensor: Tensor, stream: object) -> None:
    """Cannot matter: the device has one stream, and a buffer lives as long as a program needs it."""


def _shares_tensor_type(a: Tensor, b: Tensor) -> bool:
    """Lets `.data =` cross between the CPU and the device, so that `Module.to` keeps each Parameter."""
    rebinding.note(a, b)  # Of an assignment to `.data`, this question is all that a device sees.
    return all(
        tensor.device.type in ("cpu", "xla")
        and tensor.layout == torch.strided
        and not (tensor.is_quantized or tensor.is_nested or _torch_private.has_python_dispatch(tensor))
        for tensor in (a, b)
    ) or _default_shares_tensor_type(a, b)


_default_shares_tensor_type = _torch_private.composite_kernel(torch.ops.aten._has_compatible_shallow_copy_type.default)
for _key in (AUTOGRAD_KEY, DEVICE_KEY):
    declare("_has_compatible_shallow_copy_type", _shares_tensor_type, _key)
