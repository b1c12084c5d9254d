"""A set of pending nodes, numbered so that equal graphs have equal keys."""

import sys
from typing import Any, NamedTuple

from lazyxla._graph.node import DATA, NUMBER, Node, Op


class Step(NamedTuple):
    op: Op
    #: The slots of its inputs.
    inputs: tuple[int, ...]


class Cut:
    """Gives every node, and every computed value that the nodes use, a slot.

    What the program still holds is read from reference counts. A node is held if anything refers to it
    beside the cut's own nodes: a storage, a size, a pending node outside the cut, or another thread in the
    middle of an op. Held nodes are the outputs, and an input that is not held may be donated.
    """

    def __init__(self, nodes: list[Node]) -> None:
        """Takes `nodes`, inputs first, and empties the list so that it does not hold them."""
        self.nodes: list[Node] = []
        #: The slots of the device arrays and of the Python numbers that the graph uses.
        self.arrays: list[int] = []
        self.numbers: list[int] = []
        key, uses = self._number(nodes)
        nodes.clear()

        self.nodes.append(Node(None, ()))  # type: ignore[arg-type]
        counts = list(map(sys.getrefcount, self.nodes))
        self.nodes.pop()
        unheld = counts.pop()
        self.held = [count - used > unheld for count, used in zip(counts, uses)]
        self.outputs = [
            slot
            for slot, node in enumerate(self.nodes)
            if self.held[slot] and node.value is None and node.op.spec is not None
        ]
        self.key = (tuple(key), tuple(self.outputs))

    def _number(self, nodes: list[Node]) -> tuple[list[Any], list[int]]:
        slots: dict[Node, int] = {}
        key: list[Any] = []
        uses: list[int] = []
        for node in nodes:
            for source in node.inputs:
                slot = slots.get(source)
                if slot is None:
                    slot = slots[source] = len(uses)
                    uses.append(1)
                    key.append(source.op)
                    (self.numbers if source.op.name == NUMBER else self.arrays).append(slot)
                else:
                    uses[slot] += 1
                key.append(slot)
            slots[node] = len(uses)
            uses.append(0)
            key.append(node.op)
        self.nodes = list(slots)
        return key, uses

    def steps(self) -> list[Step]:
        """The graph's structure, one step for each slot, with no reference to a node."""
        slots = {node: slot for slot, node in enumerate(self.nodes)}
        return [Step(node.op, tuple(slots[source] for source in node.inputs)) for node in self.nodes]

    def pinned_bytes(self) -> int:
        """The size of the device arrays that only the graph keeps alive."""
        return sum(self.nodes[slot].op.spec.nbytes for slot in self.arrays if not self.held[slot])


def is_leaf(op: Op) -> bool:
    return op.name in (DATA, NUMBER)
