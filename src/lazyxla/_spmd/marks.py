"""Placements that last. A mark is on the storage, and is put back on each new value before the graph runs."""

import weakref
from typing import Any

import torch
from torch import Tensor

from lazyxla._backend import platform, sharded
from lazyxla._engine import executor
from lazyxla._frontend import steps, storage
from lazyxla._frontend.layout import Layout
from lazyxla._frontend.sizes import padded
from lazyxla._ir import tape
from lazyxla._ir.node import Node
from lazyxla._lowering.placement import SHARD, Placement

#: Each marked storage's placement, and the layout whose dimensions that refers to.
_marks: weakref.WeakKeyDictionary[Any, tuple[Placement, Any]] = weakref.WeakKeyDictionary()

#: For each optimizer, the ids of the state that has been made whole, as its parameter is.
_started: weakref.WeakKeyDictionary[Any, set[int]] = weakref.WeakKeyDictionary()


def _placed(node: Node, placement: Placement) -> Node:
    if executor.has_array(node) and not executor.thread.tracing:
        return sharded.move(node, placement)
    if node.value is not None and not executor.has_array(node):
        return node  # It failed, and must stay an error of whoever uses it.
    if sharded.declared(node.op) == placement:
        return node
    placed = tape.record(storage.engine_op(SHARD, (node.op.data, placement), node.op.data), (node,))
    placed.replaces = node.replaces and node
    return placed


def _is_whole(tensor: Tensor) -> bool:
    base = storage.contents(tensor)[1]
    if padded.is_dynamic(tensor):
        return padded.place(tensor) == (base, 0)
    layout = storage.locate(tensor)[2]
    return layout.is_dense and (layout.nbytes, layout.dtype) == (base.nbytes, base.dtype)


def hint(tensor: Tensor, placement: Placement) -> None:
    with executor.lock:
        value = padded.read(tensor)
        if value.layout.numel and (node := _placed(value.node, placement)) is not value.node:
            padded.write(tensor, value._replace(node=node), is_new=True)


def mark(tensor: Tensor, placement: Placement) -> None:
    """On a view of a part of a storage, or another view of a marked one, this is only a hint."""
    hint(tensor, placement)
    remember(tensor, placement)


def remember(tensor: Tensor, placement: Placement) -> None:
    if _is_whole(tensor) and (tensor.untyped_storage() not in _marks or placement_of(tensor)):
        _marks[tensor.untyped_storage()] = placement, storage.contents(tensor)[1]


def clear(tensor: Tensor) -> None:
    mark(tensor, sharded.everywhere(tensor.dim()))
    _marks.pop(tensor.untyped_storage(), None)


def placement_of(tensor: Tensor) -> Placement | None:
    """The tensor's mark, or else how the partitioner left its value."""
    if not storage.is_xla(tensor) or not _is_whole(tensor):
        return None
    node, base = storage.contents(tensor)
    placement, layout = _marks.get(tensor.untyped_storage()) or (sharded.declared(node.op) if node else None, base)
    is_same_view = padded.is_dynamic(tensor) or (layout.shape, layout.stride) == (tensor.shape, tensor.stride())
    return placement if is_same_view else None


def _restore_marks() -> None:
    for memory, (placement, layout) in list(_marks.items()) if _marks and not executor.thread.tracing else ():
        node, base = memory._xla
        if node is None:
            continue
        if base is not layout:
            if not type(base) is type(layout) is Layout or (base.nbytes, base.dtype) != (layout.nbytes, layout.dtype):
                del _marks[memory]
                continue
            node = storage.view(node, base, layout, 0)
        memory._xla = _placed(node, placement), layout


def _follow_parameters(optimizer: torch.optim.Optimizer) -> None:
    """Gives gradients and the optimizer's state their parameter's placement."""
    for group in optimizer.param_groups if platform.is_spmd() else ():
        for parameter in group["params"]:
            placement = placement_of(parameter)
            for other in *optimizer.state.get(parameter, {}).values(), placement and parameter.grad:
                if not (isinstance(other, Tensor) and storage.is_xla(other) and other.shape == parameter.shape):
                    continue
                if placement and _marks.get(other.untyped_storage(), (None,))[0] != placement:
                    mark(other, placement)
                elif not placement and id(other) not in _started.setdefault(optimizer, set()):
                    # Once is enough, as a value keeps the placement of the one that it overwrites.
                    _started[optimizer].add(id(other))
                    clear(other)


executor.before_cut.append(_restore_marks)
steps.after_optimizer_step.append(_follow_parameters)
