"""Keeps XLA from merging a checkpoint's second forward pass with the first, which would keep the activations."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import torch

from lazyxla import _torch_private
from lazyxla._engine import calls
from lazyxla._engine.engine import engine
from lazyxla._frontend import backward


def checkpoint(original: Callable[..., object], function: Callable[..., object], /, *args: Any, **kwargs: Any) -> Any:
    """For the part of a checkpoint that is given the function to call again."""
    return original(function if torch.compiler.is_compiling() else _behind_a_barrier(function), *args, **kwargs)


def reentrant_checkpoint(original: Callable[..., object], ctx: Any, *args: object) -> object:
    outputs = original(ctx, *args)
    ctx.run_function = _behind_a_barrier(ctx.run_function)
    return outputs


def _behind_a_barrier(function: Callable[..., object]) -> Callable[..., object]:
    def again(*args: object, **kwargs: object) -> object:
        with _barrier_on(_torch_private.tree_leaves((args, kwargs))):
            return function(*args, **kwargs)

    return again


@contextlib.contextmanager
def _barrier_on(arguments: list[object]) -> Iterator[None]:
    """The tensors get their own nodes back afterwards, or each would count as written and become a result."""
    before = {slot: slot.node for slot in map(backward.own_slot, arguments) if slot and slot.node}
    with engine.lock:
        nodes = list(before.values())
        behind = calls.record_call("xla::optimization_barrier", [nodes], [x.op.leaf_op for x in nodes]) if nodes else []
        for slot, node in zip(before, behind):
            slot.node = node
    try:
        yield
    finally:
        with engine.lock:
            for (slot, original), node in zip(before.items(), behind):
                if slot.node is node:
                    slot.node = original
