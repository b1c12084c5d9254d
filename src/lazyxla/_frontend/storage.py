"""Lazy state on the storage.

A tensor is a plain tensor with its own sizes, strides and offset. Its storage holds `(node, layout)`: the
current value of all of its bytes, and the dense layout in which that value lies. Reading a tensor takes a
view of that node, and writing one repoints the storage at a new node. Nothing else is needed for aliasing.
"""

import functools
from typing import Any

import torch

from lazyxla import _torch_private
from lazyxla._engine import interrupts
from lazyxla._engine.run import can_be_lost
from lazyxla._frontend import callers, scalars
from lazyxla._frontend.layout import LAYOUTS, TABLE_LIMIT, Layout, Symbolic, contiguous, layout_of
from lazyxla._ir.node import CONVERT, Node, Op, Spec, intern, map_entries
from lazyxla._ir.tape import record
from lazyxla._ir.window import find_window
from lazyxla._torch_private import claim_bytes, create_empty_tensor

DEVICE = create_empty_tensor((0,), torch.uint8).device
#: The types that kernels may take at face value. A subclass may override any op.
PLAIN_TYPES = (torch.Tensor, torch.nn.Parameter)

_OFFSET = scalars.CONSTANT_INTEGER[int]


def new_tensor(layout: Layout, node: Node | None) -> torch.Tensor:
    """A tensor on a new storage. Without a node its values are unspecified, and read as zeros."""
    tensor = create_empty_tensor(layout.shape, layout.dtype)
    storage: Any = tensor.untyped_storage()
    claim_bytes(storage, DEVICE, layout.nbytes)
    if layout.is_contiguous:
        storage._xla = (node, layout)
        return tensor
    _torch_private.set_storage(tensor, storage, 0, layout.shape, layout.stride)
    storage._xla = (node, layout) if layout.is_dense else (None, contiguous((layout.extent,), layout.dtype))
    if not layout.is_dense and node is not None:
        write(tensor, node)
    return tensor


def from_node(node: Node) -> torch.Tensor:
    return new_tensor(_contiguous_layout(node.op.data), node)


def is_xla(tensor: torch.Tensor) -> bool:
    return not tensor.is_cpu and tensor.device == DEVICE


def contents(tensor: torch.Tensor) -> tuple[Node | None, Any]:
    return tensor.untyped_storage()._xla  # type: ignore[attr-defined]


def is_padded(tensor: torch.Tensor) -> bool:
    """Whether a plain device tensor, or the value on its storage, has a dynamic size."""
    return _torch_private.is_symbolic(tensor) or type(contents(tensor)[1]) is not Layout


def set_contents(tensor: torch.Tensor, node: Node, layout: Any, is_new: bool = True) -> None:
    """Completes a write, under the lock. If `node` may fail, the storage's earlier value stays within its reach."""
    old, base = contents(tensor)
    if old is not None and node is not old and _may_fail(node) and base == layout:
        # The write needs a node that is no other tensor's value, and that comes after the one it replaces.
        if not (is_new and node.value is None and node.serial > old.serial):
            node = record(engine_op(CONVERT, (node.op.data,), node.op.data), (node,))
        node.replaces, node.writes_state = old, callers.is_in_module_or_optimizer()
    replace_contents(tensor, node, layout)


def replace_contents(tensor: torch.Tensor, node: Node | None, layout: Any) -> None:
    """Gives the storage another form of the value that it has."""
    tensor.untyped_storage()._xla = (node, layout)  # type: ignore[attr-defined]


def locate(tensor: torch.Tensor) -> tuple[Node | None, Layout, Layout, int]:
    """The storage's node and layout, and the tensor's layout and offset."""
    try:
        node, base = contents(tensor)
    except AttributeError:
        raise wrong_device(tensor) from None
    layout, offset = layout_of(tensor), tensor.storage_offset()
    if type(base) is not Layout or type(offset) is not int:
        raise Symbolic
    if layout.numel and offset * layout.dtype.itemsize + layout.nbytes > base.nbytes:
        raise RuntimeError(f"A tensor of shape {list(layout.shape)} does not fit its storage of {base.nbytes} bytes")
    return node, base, layout, offset


def read(tensor: torch.Tensor) -> tuple[Layout, Node]:
    """The tensor's layout, and a node with its value. A 0-d CPU tensor is taken as well, as on CUDA."""
    try:
        node, base = tensor.untyped_storage()._xla  # type: ignore[attr-defined]
        if type(base) is not Layout:  # Dynamic sizes are slow to fetch.
            raise Symbolic
        layout = LAYOUTS[tensor.shape, tensor.stride(), tensor.dtype]
    except TypeError:  # A SymInt has no hash.
        raise Symbolic from None
    except (KeyError, AttributeError):
        if tensor.is_cpu and tensor.dim() == 0:
            layout = layout_of(tensor)
            return layout, convert(scalars.number(tensor.item()), layout)
        base = None
    if base is None or layout is not base or node is None:
        node, base, layout, offset = locate(tensor)
        node = view(node, base, layout, offset)
    if tensor.is_neg() or (layout.is_complex and tensor.is_conj()):
        node = resolve_flags(node, tensor)
    return layout, node


def view(node: Node | None, base: Layout, layout: Layout, offset: int) -> Node:
    if node is None or layout.numel == 0:
        return zeros(layout)
    if base.dtype != layout.dtype:
        node, base = reinterpret(node, base, layout.dtype, base.nbytes)
    op, moves = _view_op(base, layout, offset)
    if op is None:
        return node
    return record(op, (node, Node(_OFFSET, (), offset)) if moves else (node,))


def write(tensor: torch.Tensor, value: Node, is_new: bool = False) -> None:
    """Gives the tensor, and so every tensor that shares those bytes, this value, broadcast and cast.

    `is_new` says that the node was recorded for this write, and so is no other tensor's value.
    """
    with interrupts.lock:
        node, base, layout, offset = locate(tensor)
        if layout.numel == 0:
            return
        new = value if value.op.data is layout.data else convert(value, layout)
        if tensor.is_neg() or tensor.is_conj():
            new = resolve_flags(new, tensor)
        if not layout.is_dense or layout.nbytes != base.nbytes:
            set_contents(tensor, update(node, base, layout, offset, new), base)
            return
        if node is not None and base is not layout and _may_fail(new):
            # A write that is skipped keeps the earlier value, so the two need one layout.
            if base.dtype == layout.dtype:
                new, layout = view(new, layout, base, 0), base
            else:
                replace_contents(tensor, view(node, base, layout, 0), layout)
        set_contents(tensor, new, layout, is_new or new is not value)


def write_result(tensor: torch.Tensor, value: Node, known: Layout, writes_state: bool) -> None:
    """`write` for a recorded op, under the lock. The tensor is `known` to have this layout, which saves a look."""
    storage: Any = tensor.untyped_storage()
    old, base = getattr(storage, "_xla", (None, None))
    is_plain = base is known and value.op.data is known.data and not (known.is_complex or tensor.is_neg())
    if is_plain and old is not None and value.value is None and value.serial > old.serial:
        value.replaces, value.writes_state = old, writes_state
        storage._xla = (value, base)
    else:
        write(tensor, value, is_new=True)


def _may_fail(node: Node) -> bool:
    return node.value is None or can_be_lost(node)


def update(node: Node | None, base: Layout, layout: Layout, offset: int, value: Node) -> Node:
    """The storage's value after a write through a view."""
    node = zeros(base) if node is None else node
    if base.dtype == layout.dtype:
        return record(_update_op(base, layout, offset), (node, Node(_OFFSET, (), offset), value))
    node, row = reinterpret(node, base, layout.dtype, base.nbytes)
    node, row = reinterpret(update(node, row, layout, offset, value), row, base.dtype, base.nbytes)
    return view(node, row, base, 0)


def reinterpret(node: Node, base: Layout, dtype: torch.dtype, nbytes: int) -> tuple[Node, Layout]:
    """The storage as one row of `dtype` that has at least `nbytes` bytes."""
    row = contiguous((-(-nbytes // dtype.itemsize),), dtype)
    return record(engine_op("xla::reinterpret", (base.data, base.stride), row.data), (node,)), row


def resize(storage: Any, nbytes: int) -> None:
    """Changes the size of a storage in place, keeping the bytes that remain."""
    with interrupts.lock:
        _resize(storage, nbytes)


def _resize(storage: Any, nbytes: int) -> None:
    node, base = storage._xla
    if type(base) is not Layout:
        raise Symbolic
    if nbytes == base.nbytes:
        return
    dtype = base.dtype if nbytes % base.dtype.itemsize == 0 else torch.uint8
    if node is None or nbytes == 0 or base.nbytes == 0:
        storage._xla = (None, contiguous((nbytes // dtype.itemsize,), dtype))
    else:
        storage._xla = reinterpret(node, base, dtype, nbytes)
    set_nbytes(storage, nbytes)


def set_nbytes(storage: Any, nbytes: int) -> None:
    _torch_private.release_bytes(storage, DEVICE)
    claim_bytes(storage, DEVICE, nbytes)


def zeros(layout: Layout) -> Node:
    return record(engine_op("xla::zeros", (), layout.data), ())


def convert(node: Node, layout: Layout) -> Node:
    return record(engine_op(CONVERT, (node.op.data,), layout.data), (node,))


def resolve_flags(node: Node, tensor: torch.Tensor) -> Node:
    """Applies the tensor's conjugate and negative bits, each of which is its own inverse."""
    return record(engine_op("xla::resolve", (node.op.data, tensor.is_conj(), tensor.is_neg()), node.op.data), (node,))


def wrong_device(tensor: torch.Tensor) -> RuntimeError:
    return RuntimeError(
        f"Expected all tensors to be on the same device, but found at least two devices, {DEVICE} and {tensor.device}!"
    )


@functools.lru_cache(TABLE_LIMIT)
def engine_op(name: str, args: tuple[Any, ...], result: Op | None) -> Op:
    """One of the engine's own ops. Data ops give the types of its inputs and of its result."""
    template = map_entries(lambda arg: arg.spec if isinstance(arg, Op) else arg, args)
    return intern(name, template, (result.spec,) if result else ())


@functools.lru_cache(TABLE_LIMIT)
def _contiguous_layout(data: Op) -> Layout:
    spec: Spec = data.spec
    return contiguous(spec.shape, spec.dtype)


@functools.lru_cache(TABLE_LIMIT)
def _view_op(base: Layout, layout: Layout, offset: int) -> tuple[Op | None, bool]:
    """The op that reads a view, or None if it is the base itself, and whether the op takes the offset."""
    if base.shape == layout.shape and all(a == b or n == 1 for n, a, b in zip(base.shape, base.stride, layout.stride)):
        return None, False
    window = find_window(base.numel, layout.shape, layout.stride, offset)
    start = 0 if window.is_whole else _OFFSET
    return engine_op("xla::view", (base.data, base.stride, window, start), layout.data), not window.is_whole


@functools.lru_cache(TABLE_LIMIT)
def _update_op(base: Layout, layout: Layout, offset: int) -> Op:
    window = find_window(base.numel, layout.shape, layout.stride, offset)
    return engine_op("xla::update_view", (base.data, base.stride, window, _OFFSET, layout.data), base.data)


def clone(memory: Any) -> torch.UntypedStorage:
    """A new storage with the same contents. Values never change, so the two share theirs until one is written."""
    other: Any = create_empty_tensor((0,), torch.uint8).untyped_storage()
    claim_bytes(other, DEVICE, memory.nbytes())
    other._xla = memory._xla
    return other
