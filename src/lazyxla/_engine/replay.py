"""A graph that has been recorded before, on new leaves: put on the tape, or launched at once without any new nodes."""

import operator
import sys
import weakref
from collections import deque
from collections.abc import Iterable, Sequence
from itertools import repeat

import jax

from lazyxla._backend.program import Program
from lazyxla._engine.cut import UNHELD, Cut
from lazyxla._engine.failures import Failure
from lazyxla._engine.node import Buffer, Node
from lazyxla._engine.order import Order
from lazyxla._engine.run import Run
from lazyxla._engine.tape import Tape
from lazyxla._ir.graph import Graph

_result, _is_shared = operator.attrgetter("result"), operator.attrgetter("is_shared")


def record_again(graph: Graph, leaves: Iterable[Node], serials: range, tape: Tape) -> list[Node]:
    """Makes the graph's nodes, as recording its ops would have, and returns the outputs. Each position has a serial."""
    nodes = list(leaves)
    first = len(nodes)
    for (op, inputs, replaces, writes_state), serial in zip(graph.instructions[first:], serials[first:]):
        node = Node(op, [nodes[at] for at in inputs])
        node.serial = serial
        if replaces is not None:
            node.replaces, node.writes_state = nodes[replaces], writes_state
        if op.is_assertion:
            tape.assertions.append(node)
        nodes.append(node)
    tape.entries.extend(list(map(weakref.ref, nodes[first:])))
    return [nodes[position] for position in graph.outputs]


class Routing:
    """What all reruns of one graph share.

    Args:
        in_place: the positions of the outputs that go into the node of a value which they replace.
        references: for each of those nodes, how many references it has when the user's program no longer needs it.
        held_inputs: as for a cut.
    """

    def __init__(
        self, graph: Graph, in_place: Sequence[int], references: Sequence[int], held_inputs: list[bool]
    ) -> None:
        self.graph, self.held_inputs = graph, held_inputs
        self.counts = [UNHELD + count for count in references]
        self.numbers = sorted(set(range(len(held_inputs))).difference(graph.arrays))
        self._in_place, self._others = in_place, sorted(set(graph.outputs).difference(in_place))
        self._program: weakref.ref[Program] | None = None

    def indices_among(self, program: Program) -> tuple[list[int], list[int]]:
        """Where the outputs that go in place, and the others, are among the program's results."""
        if self._program is None or self._program() is not program:
            index_of = {position: index for index, position in enumerate(program.outputs)}
            self._indices = [index_of[at] for at in self._in_place], [index_of[at] for at in self._others]
            self._program, self.graph = weakref.ref(program), program.graph
        return self._indices


class _LeavesAlone(Cut):
    """A cut whose ops have no nodes."""

    def __init__(self, routing: Routing, leaves: list[Node], serials: range) -> None:
        self.graph, self.nodes, self._all_serials = routing.graph, leaves, serials
        self.serials = serials[len(leaves) :]
        self.held = self.held_inputs = routing.held_inputs
        result_at = list(map(_result, leaves)).__getitem__
        self.buffers = dict(zip(self.graph.arrays, map(result_at, self.graph.arrays)))
        self.numbers = dict(zip(routing.numbers, map(result_at, routing.numbers)))

    def serial_of(self, position: int) -> int:
        return self._all_serials[position]

    def place_of(self, position: int) -> None:
        return None


class Rerun(Order):
    """An order whose results mostly go into the nodes that they replace, so that a step of many weights is cheap.

    A node's value never changes for anyone who can see it. `claim` makes sure that only its storage can.

    Args:
        leaves: all computed.
        replaced: the node for each output that goes in place.
    """

    def __init__(self, routing: Routing, leaves: list[Node], replaced: list[Node], serials: range) -> None:
        super().__init__(_LeavesAlone(routing, leaves, serials), None, None)
        self._routing, self._replaced = routing, replaced
        self._buffers: list[Buffer] = list(map(_result, replaced))
        #: The outputs that did not go in place, in the graph's order, once the program has been launched.
        self.new_nodes: list[Node] = []
        self.has_failed = False

    def claim(self) -> bool:
        """Says whether the replaced nodes are free. If so they count as pending, which makes other threads wait."""
        nodes = self._replaced
        if any(map(_is_shared, self._buffers)) or any(map(weakref.getweakrefcount, nodes)):
            return False
        if list(map(sys.getrefcount, nodes)) != self._routing.counts:
            return False
        _set_each(nodes, "result", repeat(None))
        return True

    def release(self) -> None:
        """Ends a claim, whether or not the program was launched."""
        if not self.has_failed:
            _set_each(self._replaced, "result", self._buffers)

    def hand_out(self, program: Program, arrays: Sequence[jax.Array], run: Run) -> None:
        in_place, others = self._routing.indices_among(program)
        _set_each(self._buffers, "array", map(arrays.__getitem__, in_place))
        _set_each(self._buffers, "run", repeat(run))
        _set_each(self._buffers, "output", in_place)
        if program.options.is_partitioned:
            _set_each(self._replaced, "op", map(program.result_ops.__getitem__, in_place))
        self.new_nodes = [Node(program.result_ops[at], (), Buffer(arrays[at], run, at)) for at in others]

    def lose(self, program: Program, failure: Failure) -> None:
        self.new_nodes = [Node(program.result_ops[at], ()) for at in self._routing.indices_among(program)[1]]
        for node in (*self._replaced, *self.new_nodes):
            node.lose((failure,))
        self.has_failed = True

    def drop_the_rest(self) -> None:
        """There are no other nodes."""


def _set_each(objects: Iterable[object], name: str, values: Iterable[object]) -> None:
    """A loop of assignments that runs in C, since a replay does this for every weight."""
    deque(map(setattr, objects, repeat(name), values), maxlen=0)
