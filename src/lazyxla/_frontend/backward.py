"""Ties a backward pass to its loss, so that no gradient outlives a check that the forward pass failed."""

from collections.abc import Iterable, Sequence

import torch
from torch import Tensor

from lazyxla import _torch_private
from lazyxla._engine import executor, failures
from lazyxla._engine.run import errors_of, is_lost
from lazyxla._frontend import storage
from lazyxla._ir import tape
from lazyxla._ir.node import GRADIENT_OF, Node


def prepare(roots: Sequence[object], seeds: Sequence[Tensor | None]) -> tuple[Tensor | None, ...]:
    """The gradients that a backward pass from `roots` is to start with, in place of `seeds`."""
    if executor.thread.tracing or torch.compiler.is_compiling() or len(roots) != len(seeds):
        return tuple(seeds)
    if failures.alive:
        drop_lost_gradients(_leaves(roots))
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
        storage.replace_contents(plain, _depending_on(loss, node), storage.contents(plain)[1])
    return copy


def _depending_on(loss: Node, seed: Node) -> Node:
    return tape.record(storage.engine_op(GRADIENT_OF, (seed.op.data, loss.op.data), seed.op.data), (seed, loss))


def _node(tensor: object) -> Node | None:
    """The node on the storage of a tensor, if that is a plain one on the device."""
    if not (isinstance(tensor, Tensor) and storage.is_xla(tensor)):
        return None
    tensor = _torch_private.without_transforms(tensor)
    return storage.contents(tensor)[0] if _torch_private.has_own_storage(tensor) else None


def _leaves(roots: Iterable[object]) -> list[Tensor]:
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
        if node is not None and is_lost(node) and not any(map(failures.unreported.__contains__, errors_of(node))):
            parameter.grad = None
