"""A dynamic tensor's value as rules see it: a buffer of fixed shape, and the real sizes."""

import functools
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, UntypedStorage

from lazyxla import _torch_private
from lazyxla._backend import platform
from lazyxla._engine.engine import engine
from lazyxla._engine.node import Node
from lazyxla._frontend import storage
from lazyxla._frontend.layout import Layout, contiguous, layout
from lazyxla._frontend.sizes import expr, sizes, strides, windows
from lazyxla._frontend.sizes.expr import Dim, Expr, bound
from lazyxla._frontend.sizes.geometry import Geometry, geometry, geometry_of
from lazyxla._frontend.sizes.strides import Dims
from lazyxla._frontend.sizes.sym_node import dims, from_torch, to_torch
from lazyxla._frontend.slot import attach, slot_of
from lazyxla._ir.window import storage_order
from lazyxla._torch_private import has_python_dispatch

_as_strided = _torch_private.kernel_at(torch.ops.aten.as_strided.default, "Meta")


class NoRule(Exception):
    """These arguments are beyond the rule, or are not valid. The op runs on the exact shapes, as on the CPU."""


class Padded(NamedTuple):
    """Along each dimension the real elements come first. The rest may hold anything, NaN included."""

    node: Node
    layout: Layout
    shape: Dims

    @property
    def data(self) -> Tensor:
        """The buffer, as a tensor of its own."""
        return storage.new_tensor(self.layout, self.node)

    @property
    def dtype(self) -> torch.dtype:
        return self.layout.dtype

    @property
    def rank(self) -> int:
        return len(self.shape)

    def masked(self, fill: Any, along: Iterable[int] | None = None) -> "Padded":
        """With `fill` in the padding of all dimensions, or of those in `along`."""
        chosen = range(self.rank) if along is None else set(along)
        real = [size if dim in chosen else None for dim, size in enumerate(windows.dynamic_sizes(self.shape))]
        if not any(real):
            return self
        return Padded(sizes.record("xla::mask", (self.node, real, fill), self.layout.leaf_op), self.layout, self.shape)

    def resized(self, shape: Sequence[Dim]) -> "Padded":
        """With other expressions for sizes that are equal to its own, or smaller."""
        bounds = tuple(map(bound, shape))
        if bounds == self.layout.shape:
            return Padded(self.node, self.layout, tuple(shape))
        fitted = dense_like(bounds, self.layout)
        return Padded(sizes.record("xla::fit", (self.node,), fitted.leaf_op), fitted, tuple(shape))


def dense_like(shape: tuple[int, ...], like: Layout) -> Layout:
    return layout(shape, strides.dense_strides(shape, storage_order(like.stride)), like.dtype)  # type: ignore[arg-type]


def of_buffer(buffer: Tensor, shape: Sequence[Dim]) -> Padded:
    found, node = storage.read(buffer)
    if len(shape) != len(found.shape):
        raise NoRule
    return Padded(node, found if found.is_dense else contiguous(found.shape, found.dtype), ()).resized(shape)


def is_symbolic(tensor: Tensor) -> bool:
    """Whether the tensor has our dynamic sizes or strides. Those of Dynamo's fake tensors are not ours."""
    return _torch_private.is_symbolic(tensor) and (type(tensor) is Tensor or not has_python_dispatch(tensor))


def is_dynamic(tensor: Tensor) -> bool:
    """Whether the kernels for fixed sizes cannot read the tensor."""
    return storage.is_xla(tensor) and storage.is_padded(tensor)


def place(tensor: Tensor) -> tuple[Geometry, Dim]:
    return geometry(dims(tensor.shape), dims(tensor.stride()), tensor.dtype), from_torch(tensor.storage_offset())


def read(tensor: Tensor) -> Padded:
    if not is_dynamic(tensor):
        return of_buffer(tensor, tensor.shape)
    view, offset = place(tensor)
    node, base = _storage_as(tensor)
    if node is None or offset != 0 or (base.shape, base.stride) != (view.shape, view.stride):
        node = windows.read(node, base, view, offset)
    if tensor.is_neg() or tensor.is_conj():
        node = storage.resolve_flags(node, tensor)
    return Padded(node, view.padded, view.shape)


def write(tensor: Tensor, value: Padded, is_new: bool = False) -> None:
    """`value` has the tensor's sizes, or sizes of 1 to broadcast. `is_new` is as for `storage.write`."""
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
        whole = view if any(windows.dynamic_sizes(view.shape)) else view.padded
        storage.overwrite(slot_of(tensor), new, whole, is_new or new is not value.node)
    else:
        new = windows.update(node, base, view, offset, new)
        storage.overwrite(slot_of(tensor), new, base if any(windows.dynamic_sizes(base.shape)) else base.padded)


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
    sizes.read_all(base.shape)
    shape = tuple(map(sizes.read, base.shape))
    exact = layout(shape, strides.dense_strides(shape, base.order), base.dtype)  # type: ignore[arg-type]
    storage.repoint(slot, node and Padded(node, base.padded, base.shape).resized(shape).node, exact)
    storage.set_nbytes(memory, exact.nbytes)
    return slot.node, exact


def strided_parts(tensor: Tensor) -> tuple[Dims, Dims, Dim]:
    """The tensor's sizes, strides and offset, which `alias` takes."""
    return dims(tensor.shape), dims(tensor.stride()), from_torch(tensor.storage_offset())


def alias(tensor: Tensor, shape: Sequence[Dim], stride: Sequence[Dim], offset: Dim) -> Tensor:
    return _as_strided(tensor, list(map(to_torch, shape)), list(map(to_torch, stride)), to_torch(offset))


def wrap(value: Padded, maker: str) -> Tensor:
    """A new tensor with this value, which the op `maker` computed."""
    if not any(isinstance(size, Expr) for size in value.shape):
        return value.data
    return new_tensor(value.node, value.shape, storage_order(value.layout.stride), value.dtype, maker)


def new_tensor(node: Node | None, shape: Dims, order: Sequence[int] | None, dtype: torch.dtype, maker: str) -> Tensor:
    base = _dense_geometry(shape, order and tuple(order), dtype)
    if base.padded.nbytes > _memory():
        raise _too_large(base, maker)
    holder = _torch_private.create_empty_tensor((0,), dtype)
    memory = holder.untyped_storage()
    _torch_private.claim_bytes(memory, storage.DEVICE, base.padded.nbytes)
    attach(memory, node, base)
    return alias(holder, base.shape, base.stride, 0)


@expr.memoised
def _dense_geometry(shape: Dims, order: Sequence[int] | None, dtype: torch.dtype) -> Geometry:
    return geometry(shape, strides.dense_strides(shape, order), dtype)


@functools.cache
def _memory() -> int:
    return platform.current().memory_usage()["bytes_limit"]


def _too_large(base: Geometry, maker: str) -> torch.OutOfMemoryError:
    sources = sorted({symbol.source for size in base.shape for symbol in expr.symbols(size)})
    return torch.OutOfMemoryError(
        f"{maker} would make a tensor of shape {list(base.shape)}, which is padded to its bounds and so needs "
        f"{base.padded.nbytes / 2**30:,.1f} GiB of the {_memory() / 2**30:,.1f} GiB there are. The bounds come from "
        f"{' and '.join(sources)}. Lower them by slicing to the most that you expect, as in x[:1000], or make the "
        "selection inside `with lazyxla.dynamic_shapes(False):`, which reads the real size back."
    )
