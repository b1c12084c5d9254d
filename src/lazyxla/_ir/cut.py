"""A set of pending nodes, numbered so that equal graphs have equal keys."""

import itertools
import sys
from collections.abc import Sequence
from typing import NamedTuple

from lazyxla._ir.node import DATA, NUMBER, PICK, Node, Op


class Step(NamedTuple):
    op: Op
    #: The slots of its inputs.
    inputs: tuple[int, ...]
    #: As for a node.
    replaces: int | None = None
    writes_state: bool = False


def call_behind(steps: Sequence[Step], slot: int) -> int:
    """The slot of the op that computes this value, which may be one of several results."""
    step = steps[slot]
    return step.inputs[0] if step.op.name == PICK else slot


class Cut:
    """Gives every node, and every computed value that the nodes use, a slot.

    What the program still holds is read from reference counts. A node is held if anything refers to it
    beside the cut's own nodes: a storage, a size, a pending node outside the cut, or another thread in the
    middle of an op. Held nodes are the outputs, and an input that is not held may be donated.
    """

    def __init__(self, nodes: list[Node]) -> None:
        """Takes `nodes`, inputs first, and empties the list so that it does not hold them."""
        # Written with comprehensions and C callables, because this runs over every node of every step.
        sources = [source for node in nodes for source in node.inputs]
        writes = [node for node in nodes if node.replaces is not None]
        sources += [node.replaces for node in writes]  # type: ignore[misc]
        leaves = [node for node in dict.fromkeys(sources) if node.value is not None]
        #: The computed values in the order of their first use, and then the pending nodes.
        self.nodes: list[Node] = leaves + nodes
        #: Spans the serial numbers of the pending nodes.
        self.serials = range(nodes[0].serial, nodes[-1].serial + 1) if nodes else range(0)
        slot_of = dict(zip(self.nodes, itertools.count())).__getitem__
        edges = tuple(map(slot_of, sources))
        written = tuple(map(slot_of, writes)), tuple([node.writes_state for node in writes])
        self.has_writes = bool(writes)
        ops, first = tuple([node.op for node in self.nodes]), len(leaves)
        del sources, writes, slot_of, leaves, nodes[:]
        #: How many of the slots have computed values.
        self.leaves = first
        #: The slots of the device arrays and of the Python numbers that the graph uses.
        self.arrays = [slot for slot in range(first) if ops[slot].name != NUMBER]
        self.numbers = [slot for slot in range(first) if ops[slot].name == NUMBER]

        self.nodes.append(Node(None, ()))  # type: ignore[arg-type]
        counts = list(map(sys.getrefcount, self.nodes))
        self.nodes.pop()
        unheld = counts.pop()
        for slot in edges:
            counts[slot] -= 1
        self.held = held = [count > unheld for count in counts]
        self.outputs = [slot for slot in range(first, len(ops)) if held[slot] and ops[slot].spec is not None]
        self.key = (ops, edges, written, tuple(self.outputs))

    def steps(self) -> list[Step]:
        """The graph's structure, one step for each slot, with no reference to a node."""
        slots = {node: slot for slot, node in enumerate(self.nodes)}
        return [
            Step(node.op, tuple(map(slots.__getitem__, node.inputs)), slots[node.replaces], node.writes_state)
            if node.replaces is not None
            else Step(node.op, tuple(map(slots.__getitem__, node.inputs)))
            for node in self.nodes
        ]

    def pinned_bytes(self) -> int:
        """The size of the device arrays that only the graph keeps alive."""
        return sum(self.nodes[slot].op.spec.nbytes for slot in self.arrays if not self.held[slot])


def is_leaf(op: Op) -> bool:
    return op.name in (DATA, NUMBER)
