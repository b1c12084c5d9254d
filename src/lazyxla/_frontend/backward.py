"""Ties a backward pass to its loss, so that no gradient outlives a check that the forward pass failed."""

from collections.abc import Iterable, Sequence

import torch
from torch import Tensor

from lazyxla import _torch_private
from lazyxla._engine.engine import engine
from lazyxla._engine.node import Node
from lazyxla._engine.scope import scope
from lazyxla._frontend import storage
from lazyxla._frontend.slot import Slot, slot_of
from lazyxla._ir.op import GRADIENT_OF, engine_op


def prepare(roots: Sequence[object], seeds: Sequence[Tensor | None]) -> tuple[Tensor | None, ...]:
    """The gradients that a backward pass from `roots` is to start with, in place of `seeds`."""
    if scope.is_tracing or torch.compiler.is_compiling() or len(roots) != len(seeds):
        return tuple(seeds)
    if engine.failures.alive:
        drop_lost_gradients(leaves_behind(roots))
    return tuple(map(_tied, seeds, roots))


def _tied(seed: Tensor | None, root: object) -> Tensor | None:
    """A copy of `seed` that depends on `root`. Most gradient ops never read the loss, which would then not run."""
    if seed is None or _node(seed) is None or (loss := _node(root)) is None:
        return seed
    is_plain = type(seed) is Tensor and not (seed.requires_grad or _torch_private.is_transformed())
    if is_plain and not seed.ndim and not storage.is_padded(seed):
        layout, value = storage.read(seed)  # The usual seed, a plain 1, needs no call to the dispatcher.
        return storage.new_tensor(layout, _depending_on(loss, value))
    # A clone keeps the seed's own history, for gradients of gradients.
    copy = seed.clone()
    if (node := _node(copy)) is not None:
        plain = _torch_private.without_transforms(copy)
        storage.repoint(slot_of(plain), _depending_on(loss, node), slot_of(plain).layout)
    return copy


def _depending_on(loss: Node, seed: Node) -> Node:
    return engine.record(engine_op(GRADIENT_OF, (seed.op.leaf_op, loss.op.leaf_op), seed.op.leaf_op), (seed, loss))


def _node(tensor: object) -> Node | None:
    slot = own_slot(tensor)
    return slot.node if slot else None


def own_slot(tensor: object) -> Slot | None:
    """The slot of a tensor's storage, if that is a plain one on the device."""
    if not (isinstance(tensor, Tensor) and storage.is_xla(tensor)):
        return None
    tensor = _torch_private.without_transforms(tensor)
    return slot_of(tensor) if _torch_private.has_own_storage(tensor) else None


def leaves_behind(roots: Iterable[object]) -> list[Tensor]:
    """The tensors that a backward pass from `roots` would give a gradient."""
    functions = [root.grad_fn for root in roots if isinstance(root, Tensor) and root.grad_fn]
    seen = set(functions)
    for function in functions:
        following = {each for each, _ in function.next_functions if each is not None} - seen
        seen |= following
        functions += following
    return [function.variable for function in functions if hasattr(function, "variable")]


def drop_lost_gradients(parameters: Iterable[Tensor]) -> None:
    """Once the error has been raised, a gradient of the failed pass is as if that pass had never run."""
    for parameter in parameters:
        node = _node(parameter.grad)
        if node is not None and node.is_lost and not any(failure.is_unreported for failure in node.errors):
            parameter.grad = None
