"""Keeps XLA from merging a checkpoint's second forward pass with the first, which would keep the activations."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

from lazyxla import _torch_private
from lazyxla._engine import calls
from lazyxla._engine.engine import engine
from lazyxla._frontend import backward


def behind_a_barrier(function: Callable[..., Any]) -> Callable[..., Any]:
    """`function`, reading its tensor arguments through an optimization barrier."""

    def again(*args: object, **kwargs: object) -> Any:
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
