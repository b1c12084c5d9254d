"""Reads and writes dynamic tensors, as `storage` does those of fixed size.

A storage's `Slot` holds a node and a `Geometry`. `read` takes one tensor's view of that as a `Padded`.
"""

import functools
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor, UntypedStorage

from lazyxla import _torch_private
from lazyxla._engine import calls
from lazyxla._engine.engine import engine
from lazyxla._engine.node import Node
from lazyxla._frontend import storage
from lazyxla._frontend.layout import Layout, contiguous, layout
from lazyxla._frontend.sizes import expr, on_host, padded_views, strides
from lazyxla._frontend.sizes.expr import Dim, Dims, bound, has_dynamic
from lazyxla._frontend.sizes.geometry import Geometry, geometry, geometry_of
from lazyxla._frontend.sizes.memo import memoised
from lazyxla._frontend.sizes.sym_node import dims, from_torch, to_torch
from lazyxla._frontend.slot import attach, slot_of
from lazyxla._ir.window import storage_order
from lazyxla._torch_private import has_python_dispatch

_as_strided: Callable[..., Tensor] = _torch_private.kernel_at(torch.ops.aten.as_strided.default, "Meta")


class NoRule(Exception):
    """These arguments are beyond the rule, or are not valid. The op runs on the exact shapes, as on the CPU."""


class Padded(NamedTuple):
    """A tensor's value: a node, the dense layout of its buffer, and the real sizes.

    Along each dimension the real elements come first. The rest is padding, which may hold anything, NaN included.
    """

    node: Node
    layout: Layout
    shape: Dims

    def to_buffer(self) -> Tensor:
        """A new tensor of fixed size, with the real elements and the padding."""
        return storage.new_tensor(self.layout, self.node)

    @property
    def dtype(self) -> torch.dtype:
        return self.layout.dtype

    @property
    def rank(self) -> int:
        return len(self.shape)

    def resized(self, shape: Sequence[Dim]) -> "Padded":
        """The value with other sizes, often equal ones in another form. The buffer is cut or padded to fit."""
        if tuple(shape) == self.shape:
            return self
        bounds = tuple(map(bound, shape))
        if bounds == self.layout.shape:
            return Padded(self.node, self.layout, tuple(shape))
        fitted = dense_like(bounds, self.layout)
        (node,) = calls.record_call("xla::fit", (self.node,), [fitted.leaf_op])
        return Padded(node, fitted, tuple(shape))


def dense_like(shape: tuple[int, ...], like: Layout) -> Layout:
    """A dense layout for `shape`, with the dtype and the order of dimensions of `like`."""
    return layout(shape, strides.dense_strides(shape, storage_order(like.stride)), like.dtype)


def from_buffer(buffer: Tensor, shape: Sequence[Dim]) -> Padded:
    """The inverse of `Padded.to_buffer`. `shape` has the real sizes."""
    value = _without_padding(buffer)
    if len(shape) != value.rank:
        raise NoRule
    return value.resized(shape)


def _without_padding(tensor: Tensor) -> Padded:
    found, node = storage.read(tensor)
    return Padded(node, found if found.is_dense else contiguous(found.shape, found.dtype), found.shape)


def is_symbolic(tensor: Tensor) -> bool:
    """Whether the tensor has our dynamic sizes or strides. Those of Dynamo's fake tensors are not ours."""
    return _torch_private.is_symbolic(tensor) and (type(tensor) is Tensor or not has_python_dispatch(tensor))


def is_dynamic(tensor: Tensor) -> bool:
    """Whether the tensor or its storage has padding, so that the kernels for fixed sizes cannot read the tensor."""
    return storage.is_xla(tensor) and storage.is_padded(tensor)


def place(tensor: Tensor) -> tuple[Geometry, Dim]:
    """Where the tensor lies in its storage: its geometry and its offset."""
    return geometry(dims(tensor.shape), dims(tensor.stride()), tensor.dtype), from_torch(tensor.storage_offset())


def read(tensor: Tensor) -> Padded:
    """The value of any tensor on the device. A tensor of fixed size just has no padding."""
    if not is_dynamic(tensor):
        return _without_padding(tensor)
    view, offset = place(tensor)
    node, base = _storage_as(tensor)
    if node is None or offset != 0 or (base.shape, base.stride) != (view.shape, view.stride):
        node = padded_views.read(node, base, view, offset)
    if tensor.is_neg() or tensor.is_conj():
        node = storage.resolve_flags(node, tensor)
    return Padded(node, view.padded, view.shape)


def write(tensor: Tensor, value: Padded, is_new: bool = False) -> None:
    """Gives a tensor a value that has its sizes, or sizes of 1 to broadcast. `is_new` is as for `storage.write`."""
    with engine.lock:
        if is_dynamic(tensor):
            _write_dynamic(tensor, value, is_new)
        else:
            storage.write(tensor, value.node, is_new)


def _write_dynamic(tensor: Tensor, value: Padded, is_new: bool) -> None:
    view, offset = place(tensor)
    if view.padded.numel == 0:
        return
    new = value.node if value.node.op.leaf_op is view.padded.leaf_op else storage.convert(value.node, view.padded)
    if tensor.is_neg() or tensor.is_conj():
        new = storage.resolve_flags(new, tensor)
    node, base = _storage_as(tensor)
    is_whole = offset == 0 and strides.numel(view.shape) == strides.numel(base.shape)
    if is_whole and strides.is_dense(view.shape, view.stride):
        whole = view if has_dynamic(view.shape) else view.padded
        storage.overwrite(slot_of(tensor), new, whole, is_new or new is not value.node)
    else:
        new = padded_views.update(node, base, view, offset, new)
        storage.overwrite(slot_of(tensor), new, base if has_dynamic(base.shape) else base.padded)


def _storage_as(tensor: Tensor) -> tuple[Node | None, Geometry]:
    """The contents of the tensor's storage, in the tensor's dtype."""
    slot = slot_of(tensor)
    node, base = slot.node, slot.layout
    if base.dtype != tensor.dtype:
        node, base = fix_storage(tensor.untyped_storage())
        node, base = storage.reinterpret(node or storage.zeros(base), base, tensor.dtype, base.nbytes)
    return node, geometry_of(base)


def fix_storage(memory: UntypedStorage) -> tuple[Node | None, Layout]:
    """Reads a storage's sizes and drops its padding, for the ops that treat it as bytes."""
    slot = slot_of(memory)
    node, base = slot.node, slot.layout
    if isinstance(base, Layout):
        return node, base
    on_host.read_all(base.shape)
    shape = tuple(map(on_host.read, base.shape))
    exact = layout(shape, strides.dense_strides(shape, base.order), base.dtype)
    if node is not None:
        node = Padded(node, base.padded, base.shape).resized(shape).node
    storage.repoint(slot, node, exact)
    storage.set_nbytes(memory, exact.nbytes)
    return slot.node, exact


def strided_parts(tensor: Tensor) -> tuple[Dims, Dims, Dim]:
    """The tensor's sizes, strides and offset, which `alias` takes."""
    return dims(tensor.shape), dims(tensor.stride()), from_torch(tensor.storage_offset())


def alias(tensor: Tensor, shape: Sequence[Dim], stride: Sequence[Dim], offset: Dim) -> Tensor:
    """`as_strided`, which accepts dynamic sizes and which autograd does not see."""
    return _as_strided(tensor, list(map(to_torch, shape)), list(map(to_torch, stride)), to_torch(offset))


def to_tensor(value: Padded, op_name: str) -> Tensor:
    """A new tensor with this value. `op_name` is for the error if the bounds are too large."""
    if not has_dynamic(value.shape):
        return value.to_buffer()
    return new_tensor(value.node, value.shape, storage_order(value.layout.stride), value.dtype, op_name)


def new_tensor(node: Node | None, shape: Dims, order: Sequence[int], dtype: torch.dtype, op_name: str) -> Tensor:
    """A tensor on a new storage, dense with its dimensions in `order`. Without a node it reads as zeros."""
    base = _dense_geometry(shape, tuple(order), dtype)
    if base.padded.nbytes > _device_bytes():
        raise _too_large(base, op_name)
    holder = _torch_private.create_empty_tensor((0,), dtype)
    memory = holder.untyped_storage()
    _torch_private.claim_bytes(memory, storage.DEVICE, base.padded.nbytes)
    attach(memory, node, base)
    return alias(holder, base.shape, base.stride, 0)


@memoised
def _dense_geometry(shape: Dims, order: Sequence[int], dtype: torch.dtype) -> Geometry:
    return geometry(shape, strides.dense_strides(shape, order), dtype)


@functools.cache
def _device_bytes() -> int:
    return engine.start().memory_usage()["bytes_limit"]


def _too_large(base: Geometry, op_name: str) -> torch.OutOfMemoryError:
    sources = sorted({symbol.source for size in base.shape for symbol in expr.symbols(size)})
    return torch.OutOfMemoryError(
        f"{op_name} would make a tensor of shape {list(base.shape)}, which is padded to its bounds and so needs "
        f"{base.padded.nbytes / 2**30:,.1f} GiB of the {_device_bytes() / 2**30:,.1f} GiB there are. The bounds "
        f"come from {' and '.join(sources)}. Lower them by slicing to the most that you expect, as in x[:1000], or "
        "make the selection inside `with lazyxla.dynamic_shapes(False):`, which reads the real size back."
    )
