"""Under SPMD, keeps each marked storage divided as its mark says, whatever has been written to it since."""

import weakref
from collections.abc import Callable, Sequence
from typing import NamedTuple, Protocol

import numpy as np

from lazyxla._backend import sharded
from lazyxla._engine.node import Buffer, Node
from lazyxla._engine.scope import scope
from lazyxla._engine.tape import Tape
from lazyxla._ir.op import SHARD, Op, engine_op
from lazyxla._lowering.placement import Placement


class Mark(NamedTuple):
    """What `mark_sharding` leaves on a storage."""

    placement: Placement
    #: The storage's layout at that time, whose dimensions the placement refers to.
    layout: object


class Markable(Protocol):
    """The part of a storage's slot that the engine needs."""

    node: Node | None
    mark: Mark | None

    @property
    def layout(self) -> object: ...


class Marks:
    """The storages that have a mark."""

    def __init__(self, tape: Tape) -> None:
        self._tape = tape
        # Not a set, whose order would change the graph from run to run.
        self._marked: weakref.WeakKeyDictionary[Markable, None] = weakref.WeakKeyDictionary()

    def add(self, slot: Markable, placement: Placement) -> None:
        slot.mark = Mark(placement, slot.layout)
        self._marked[slot] = None

    def remove(self, slot: Markable) -> None:
        slot.mark = None
        self._marked.pop(slot, None)

    def restore(self) -> None:
        """Puts each mark on its storage's present value. A storage of another size or dtype loses its mark."""
        for slot in list(self._marked) if self._marked and not scope.is_tracing else ():
            if slot.node is None or slot.mark is None:
                continue
            if slot.layout is slot.mark.layout:
                # Not `Engine.record`, which might launch in the middle of this cut.
                slot.node = placed(slot.node, slot.mark.placement, self._tape.add)
            else:
                self.remove(slot)


def placed(node: Node, placement: Placement, record: Callable[[Op, Sequence[Node]], Node]) -> Node:
    """The node's value with this placement. A computed array moves at once, unless the move must be replayed."""
    if isinstance(node.result, Buffer) and node.result.array is None:
        return node  # It failed, and must stay an error of whoever uses it.
    if node.result is not None and not (scope.is_tracing or scope.is_watched):
        return moved(node, placement)
    if sharded.declared(node.op) == placement:
        return node
    new = record(engine_op(SHARD, (node.op.leaf_op, placement), node.op.leaf_op), (node,))
    if node.replaces is not None:
        new.replaces = node
    return new


def moved(node: Node, placement: Placement) -> Node:
    """A computed node's value in another placement."""
    op = sharded.placed_op(node.op.leaf_op, placement)
    if op is node.op:
        return node
    old = node.buffer
    if old.run or sharded.declared(node.op):
        array = sharded.moved(old.get(), old.leaf_op(node.op), placement)
    else:
        # An upload goes back through the host, or a batch of each new size would compile a program to divide it.
        array = sharded.put(np.array(old.get()), placement)
    new = Node(op, (), Buffer(array, old.run, old.output, padded_shape=old.padded_shape))
    new.verdict = node.verdict
    return new
