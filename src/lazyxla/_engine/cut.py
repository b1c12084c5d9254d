"""A cut: pending nodes that are to run as one program, with their graph and the values of its leaves."""

import itertools
import sys
from collections.abc import Sequence

from lazyxla._diagnostics.places import Place
from lazyxla._engine.node import Buffer, Node
from lazyxla._engine.tape import Tape
from lazyxla._ir.graph import Graph, Writes

#: The reference count of an object that only a list refers to, which depends on Python's version.
(UNHELD,) = map(sys.getrefcount, [object()])


class Cut:
    """Gives every node, and every computed value that the nodes use, a position in a graph.

    What the user's program still holds is read from reference counts. A node is held if anything refers to it beside
    the cut's own nodes: a storage, a size, a pending node outside the cut, or another thread in the middle of an op.
    Held nodes are the outputs, and an input that is not held may be donated.

    Args:
        nodes: pending nodes, inputs first. The list is emptied, so that it does not hold them.
        outputs: the outputs to use instead, for a graph that is only looked at.
    """

    def __init__(self, nodes: list[Node], tape: Tape, outputs: Sequence[Node] | None = None) -> None:
        # Written with comprehensions and C callables, because this runs over every node of every step.
        sources = [source for node in nodes for source in node.inputs]
        writes = [node for node in nodes if node.replaces is not None]
        replaced = [node.replaces for node in writes if node.replaces is not None]
        used = dict.fromkeys(itertools.chain(sources, replaced, outputs or ()))
        leaves = [node for node in used if node.result is not None]
        #: By position: the computed nodes in the order of their first use, and then the pending nodes.
        self.nodes = leaves + nodes
        #: Spans the serial numbers of the pending nodes.
        self.serials = range(nodes[0].serial, nodes[-1].serial + 1) if nodes else range(0)
        self._tape = tape

        results = [node.result for node in leaves]
        #: The values of the leaves, by position.
        self.buffers = {at: x for at, x in enumerate(results) if isinstance(x, Buffer)}
        self.numbers = {at: x for at, x in enumerate(results) if x is not None and not isinstance(x, Buffer)}

        position_of = dict(zip(self.nodes, itertools.count())).__getitem__
        ops, edges = tuple([node.op for node in self.nodes]), tuple(map(position_of, sources))
        flags = tuple([node.writes_state for node in writes])
        written = Writes(tuple(map(position_of, writes)), tuple(map(position_of, replaced)), flags)
        chosen = None if outputs is None else list(map(position_of, outputs))
        del sources, writes, replaced, used, leaves, position_of, nodes[:]

        #: For each position, whether anything outside the cut refers to the node.
        self.held = held = find_held(self.nodes, edges + written.replaces)
        self.held_inputs = held[: len(results)]
        if chosen is None:
            chosen = [at for at in range(len(results), len(ops)) if held[at] and ops[at].has_one_result]
        self.graph = Graph(ops, edges, tuple(chosen), written)

    def padded_shapes(self) -> dict[int, tuple[int, ...]]:
        """By position, the shapes of the input buffers that have padding."""
        return {at: buffer.padded_shape for at, buffer in self.buffers.items() if buffer.padded_shape}

    def shapes_of_results(self) -> dict[int, tuple[int, ...]]:
        """By position, the shapes of the input buffers that have padding, or that a program has computed."""
        ops = self.graph.ops
        return {at: ops[at].spec.shape for at, buffer in self.buffers.items() if buffer.run} | self.padded_shapes()

    @property
    def pending(self) -> list[Node]:
        return self.nodes[len(self.held_inputs) :]

    def serial_of(self, position: int) -> int:
        return self.nodes[position].serial

    def pinned_bytes(self) -> int:
        """The size of the device arrays that only the graph keeps alive."""
        return sum(self.graph.ops[position].spec.nbytes for position in self.buffers if not self.held[position])

    def place_of(self, position: int) -> Place | None:
        """The line of the user's program that recorded a node, if anyone was listening then."""
        return self._tape.places.get(self.nodes[position])


def find_held(nodes: list[Node], references: Sequence[int]) -> list[bool]:
    """Which nodes have references beside that of the list, and those that the nodes have to one another."""
    counts = list(map(sys.getrefcount, nodes))
    for position in references:
        counts[position] -= 1
    return [count > UNHELD for count in counts]
