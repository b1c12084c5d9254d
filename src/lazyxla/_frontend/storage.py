"""Reads and writes tensors of fixed size through their storages' slots, which makes views and aliases work."""

import functools

import torch
from torch import UntypedStorage

from lazyxla import _torch_private
from lazyxla._engine.engine import engine
from lazyxla._engine.node import Node
from lazyxla._frontend import callers, scalars
from lazyxla._frontend.layout import LAYOUTS, Layout, Symbolic, contiguous, layout_of
from lazyxla._frontend.sizes.geometry import Geometry
from lazyxla._frontend.slot import Slot, attach, slot_of
from lazyxla._ir.op import CONVERT, Op, engine_op
from lazyxla._ir.window import find_window
from lazyxla._tables import TABLE_LIMIT
from lazyxla._torch_private import claim_bytes, create_empty_tensor

DEVICE = create_empty_tensor((0,), torch.uint8).device
#: The types that kernels may take at face value. A subclass may override any op.
PLAIN_TYPES = (torch.Tensor, torch.nn.Parameter)

_OFFSET = scalars.INDEX[int]


def new_tensor(layout: Layout, node: Node | None) -> torch.Tensor:
    """A tensor on a new storage. Without a node its values are unspecified, and read as zeros."""
    tensor = create_empty_tensor(layout.shape, layout.dtype)
    memory = tensor.untyped_storage()
    claim_bytes(memory, DEVICE, layout.nbytes)
    if layout.is_contiguous:
        # `attach`, inlined, because nearly every op comes here.
        slot = memory._xla = Slot()  # type: ignore[attr-defined]
        slot.node, slot.layout = node, layout
        slot.mark = slot.nonzero_count = None
        return tensor
    _torch_private.set_storage(tensor, memory, 0, layout.shape, layout.stride)
    if layout.is_dense:
        attach(memory, node, layout)
        return tensor
    attach(memory, None, contiguous((layout.extent,), layout.dtype))
    if node is not None:
        write(tensor, node)
    return tensor


def from_node(node: Node) -> torch.Tensor:
    """A new contiguous tensor with the node's value."""
    return new_tensor(_contiguous_layout(node.op.leaf_op), node)


def is_xla(tensor: torch.Tensor) -> bool:
    return not tensor.is_cpu and tensor.device == DEVICE


def as_bytes(memory: UntypedStorage) -> torch.Tensor:
    """A tensor over the whole storage."""
    return torch.empty(0, dtype=torch.uint8, device=memory.device).set_(memory)


def is_padded(tensor: torch.Tensor) -> bool:
    """Whether a plain device tensor, or the value on its storage, has a dynamic size."""
    return _torch_private.is_symbolic(tensor) or type(slot_of(tensor).layout) is not Layout


def overwrite(slot: Slot, node: Node, layout: Layout | Geometry, is_new: bool = True) -> None:
    """Completes a write, under the lock. If `node` may fail, the storage's earlier value stays within its reach.

    `is_new` says that the node was recorded for this write, and so is no other tensor's value.
    """
    old = slot.node
    if old is not None and node is not old and may_fail(node) and slot.layout == layout:
        # The write needs a node that is no other tensor's value, and that comes after the one it replaces.
        if not (is_new and node.result is None and node.serial > old.serial):
            node = engine.record(engine_op(CONVERT, (node.op.leaf_op,), node.op.leaf_op), (node,))
        node.replaces, node.writes_state = old, callers.is_in_module_or_optimizer()
    repoint(slot, node, layout)


def repoint(slot: Slot, node: Node | None, layout: Layout | Geometry) -> None:
    """Gives a storage another value. One with a sharding mark keeps the layout that the mark refers to, if it can."""
    marked = slot.mark and slot.mark.layout
    if node and type(marked) is Layout and type(layout) is Layout and _holds_the_same(layout, marked):
        node, layout = view(node, layout, marked, 0), marked
    slot.node, slot.layout = node, layout


def _holds_the_same(a: Layout, b: Layout) -> bool:
    return (a.nbytes, a.dtype) == (b.nbytes, b.dtype)


def locate(tensor: torch.Tensor) -> tuple[Node | None, Layout, Layout, int]:
    """The storage's node and layout, and the tensor's layout and offset."""
    try:
        slot = slot_of(tensor)
    except AttributeError:
        raise wrong_device(tensor) from None
    node, base = slot.node, slot.layout
    layout, offset = layout_of(tensor), tensor.storage_offset()
    if type(base) is not Layout or type(offset) is not int:
        raise Symbolic
    if layout.numel and offset * layout.dtype.itemsize + layout.nbytes > base.nbytes:
        raise RuntimeError(f"A tensor of shape {list(layout.shape)} does not fit its storage of {base.nbytes} bytes")
    return node, base, layout, offset


def read(tensor: torch.Tensor) -> tuple[Layout, Node]:
    """The tensor's layout, and a node with its value. A 0-d CPU tensor is taken as well, as on CUDA."""
    try:
        slot = tensor.untyped_storage()._xla  # type: ignore[attr-defined]  # `slot_of`, inlined: every op comes here.
        node, base = slot.node, slot.layout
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
    """The value of a view, with this layout and offset, on a storage whose value is `node`."""
    if node is None or layout.numel == 0:
        return zeros(layout)
    if base.dtype != layout.dtype:
        node, base = reinterpret(node, base, layout.dtype, base.nbytes)
    op, moves = _view_op(base, layout, offset)
    if op is None:
        return node
    return engine.record(op, (node, Node(_OFFSET, (), offset)) if moves else (node,))


def write(tensor: torch.Tensor, value: Node, is_new: bool = False) -> None:
    """Gives the tensor, and so every tensor that shares those bytes, this value, broadcast and cast.

    `is_new` is as for `overwrite`.
    """
    with engine.lock:
        node, base, layout, offset = locate(tensor)
        slot = slot_of(tensor)
        if layout.numel == 0:
            return
        new = value if value.op.leaf_op is layout.leaf_op else convert(value, layout)
        if tensor.is_neg() or tensor.is_conj():
            new = resolve_flags(new, tensor)
        if not layout.is_dense or layout.nbytes != base.nbytes:
            overwrite(slot, update(node, base, layout, offset, new), base)
            return
        if node is not None and base is not layout and may_fail(new):
            # A write that is skipped keeps the earlier value, so the two need one layout.
            if base.dtype == layout.dtype:
                new, layout = view(new, layout, base, 0), base
            else:
                repoint(slot, view(node, base, layout, 0), layout)
        overwrite(slot, new, layout, is_new or new is not value)


def write_result(tensor: torch.Tensor, value: Node, known: Layout, writes_state: bool) -> None:
    """`write` for a recorded op, under the lock. The tensor is `known` to have this layout, which saves a look."""
    slot: Slot | None = getattr(tensor.untyped_storage(), "_xla", None)
    is_plain = value.op.leaf_op is known.leaf_op and not (known.is_complex or tensor.is_neg())
    old = slot.node if slot and is_plain and slot.layout is known else None
    if slot and old is not None and value.result is None and value.serial > old.serial:
        # `overwrite`, for the case of every optimizer's every tensor.
        value.replaces, value.writes_state = old, writes_state
        slot.node = value
    else:
        write(tensor, value, is_new=True)


def may_fail(node: Node) -> bool:
    """Whether the node is pending, or comes from a run that could leave it with no value."""
    return node.result is None or node.can_be_lost


def update(node: Node | None, base: Layout, layout: Layout, offset: int, value: Node) -> Node:
    """The storage's value after a write through a view."""
    node = zeros(base) if node is None else node
    if base.dtype == layout.dtype:
        return engine.record(_update_op(base, layout, offset), (node, Node(_OFFSET, (), offset), value))
    node, row = reinterpret(node, base, layout.dtype, base.nbytes)
    node, row = reinterpret(update(node, row, layout, offset, value), row, base.dtype, base.nbytes)
    return view(node, row, base, 0)


def reinterpret(node: Node, base: Layout, dtype: torch.dtype, nbytes: int) -> tuple[Node, Layout]:
    """The storage as one row of `dtype` that has at least `nbytes` bytes."""
    row = contiguous((-(-nbytes // dtype.itemsize),), dtype)
    return engine.record(engine_op("xla::reinterpret", (base.leaf_op, base.stride), row.leaf_op), (node,)), row


def resize(memory: UntypedStorage, nbytes: int) -> None:
    """Changes the size of a storage in place, keeping the bytes that remain."""
    with engine.lock:
        slot = slot_of(memory)
        node, base = slot.node, slot.layout
        if type(base) is not Layout:
            raise Symbolic
        if nbytes == base.nbytes:
            return
        dtype = base.dtype if nbytes % base.dtype.itemsize == 0 else torch.uint8
        if node is None or nbytes == 0 or base.nbytes == 0:
            repoint(slot, None, contiguous((nbytes // dtype.itemsize,), dtype))
        else:
            repoint(slot, *reinterpret(node, base, dtype, nbytes))
        set_nbytes(memory, nbytes)


def set_nbytes(memory: UntypedStorage, nbytes: int) -> None:
    """Sets the size that a storage reports."""
    _torch_private.release_bytes(memory, DEVICE)
    claim_bytes(memory, DEVICE, nbytes)


def zeros(layout: Layout) -> Node:
    return engine.record(engine_op("xla::zeros", (), layout.leaf_op), ())


def convert(node: Node, layout: Layout) -> Node:
    """The value, cast and broadcast to the layout's type."""
    return engine.record(engine_op(CONVERT, (node.op.leaf_op,), layout.leaf_op), (node,))


def resolve_flags(node: Node, tensor: torch.Tensor) -> Node:
    """Applies the tensor's conjugate and negative bits, each of which is its own inverse."""
    return engine.record(
        engine_op("xla::resolve", (node.op.leaf_op, tensor.is_conj(), tensor.is_neg()), node.op.leaf_op), (node,)
    )


def wrong_device(tensor: torch.Tensor) -> RuntimeError:
    return RuntimeError(
        f"Expected all tensors to be on the same device, but found at least two devices, {DEVICE} and {tensor.device}!"
    )


@functools.lru_cache(TABLE_LIMIT)
def _contiguous_layout(leaf_op: Op) -> Layout:
    return contiguous(leaf_op.spec.shape, leaf_op.spec.dtype)


@functools.lru_cache(TABLE_LIMIT)
def _view_op(base: Layout, layout: Layout, offset: int) -> tuple[Op | None, bool]:
    """The op that reads a view, or None if it is the base itself, and whether the op takes the offset."""
    if base.shape == layout.shape and all(a == b or n == 1 for n, a, b in zip(base.shape, base.stride, layout.stride)):
        return None, False
    window = find_window(base, layout, offset)
    start = 0 if window.is_whole else _OFFSET
    return engine_op("xla::view", (base.leaf_op, base.stride, window, start), layout.leaf_op), not window.is_whole


@functools.lru_cache(TABLE_LIMIT)
def _update_op(base: Layout, layout: Layout, offset: int) -> Op:
    window = find_window(base, layout, offset)
    return engine_op("xla::update_view", (base.leaf_op, base.stride, window, _OFFSET, layout.leaf_op), base.leaf_op)


def clone(memory: UntypedStorage) -> UntypedStorage:
    """A new storage with the same contents. Values never change, so the two share theirs until one is written."""
    other, slot = create_empty_tensor((0,), torch.uint8).untyped_storage(), slot_of(memory)
    claim_bytes(other, DEVICE, memory.nbytes())
    attach(other, slot.node, slot.layout)
    return other
