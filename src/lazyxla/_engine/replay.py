"""A graph that has been recorded before, on new leaves. Its program can be launched without a node for each op."""

import operator
from weakref import ref

from lazyxla._backend.program import Program
from lazyxla._backend.program_cache import ProgramCache
from lazyxla._engine.cut import Cut, find_held
from lazyxla._engine.node import Buffer, Node
from lazyxla._engine.tape import Tape
from lazyxla._ir.graph import Graph
from lazyxla._lowering.options import CompileOptions

_padded_shape, _op = operator.attrgetter("padded_shape"), operator.attrgetter("op")


class Replay(Cut):
    """A cut in which only the leaves and the outputs have nodes. Make it, hand out `outputs`, and then launch it.

    Hold the lock throughout, since the outputs are pending and on no tape.

    Args:
        leaves: a node for each leaf of the graph. The list is taken over.
        serials: a serial number for each position.
    """

    def __init__(self, graph: Graph, leaves: list[Node], serials: range, tape: Tape) -> None:
        self.graph, self._whole_graph, self.nodes = graph, graph, leaves
        self._leaves, self._all_serials = len(leaves), serials
        self.serials = serials[len(leaves) :]
        self._tape, self._place_on_tape = tape, len(tape)
        ops = graph.ops
        if ops:
            leaves += [Node(ops[0], (), Buffer(None))] * (len(ops) - len(leaves))
        for position in graph.outputs:
            leaves[position] = Node(ops[position], ())

    @property
    def outputs(self) -> list[Node]:
        return list(map(self.nodes.__getitem__, self.graph.outputs))

    def serial_of(self, position: int) -> int:
        return self._all_serials[position]

    def find_program(self, programs: ProgramCache, options: CompileOptions) -> Program | None:
        """The program that takes the leaves as they are, if there is one. Call it once the outputs are handed out."""
        graph, nodes = self.graph, self.nodes
        results = [node.result for node in nodes[: self._leaves]]
        self.buffers = {at: x for at, x in enumerate(results) if type(x) is Buffer}
        self.numbers = {at: x for at, x in enumerate(results) if x is not None and type(x) is not Buffer}  # type: ignore[misc]
        is_as_recorded = tuple(map(_op, nodes[: self._leaves])) == graph.ops[: self._leaves]
        if not is_as_recorded or any(map(_padded_shape, self.buffers.values())):
            return None
        self.held = self.held_inputs = find_held(nodes[: self._leaves], references=range(self._leaves))
        for position in self.numbers:
            self.held[position] = False
        if (program := programs.find(graph, options)) is None:
            is_held = find_held(self.outputs, references=range(len(graph.outputs)))
            outputs = tuple([position for position, held in zip(graph.outputs, is_held) if held])
            program = programs.find(Graph(graph.ops, graph.edges, outputs, graph.writes), options)
        if program:
            self.graph = program.graph  # The next lookups then need no comparison.
        return program

    def put_on_tape(self) -> None:
        """Makes all the graph's nodes, as recording its ops would have."""
        nodes, graph = self.nodes, self._whole_graph
        is_output = set(graph.outputs)
        for position in range(self._leaves, len(nodes)):
            op, inputs, replaces, writes_state = graph.instructions[position]
            node = nodes[position] if position in is_output else Node(op, ())
            node.inputs, node.result, node.serial = [nodes[at] for at in inputs], None, self._all_serials[position]
            if replaces is not None:
                node.replaces, node.writes_state = nodes[replaces], writes_state
            if op.is_assertion:
                self._tape.assertions.append(node)
            nodes[position] = node
        # Ahead of anything that another thread has recorded on the outputs meanwhile.
        self._tape.entries[self._place_on_tape : self._place_on_tape] = map(ref, nodes[self._leaves :])
