"""A cut together with the graph that it is to run as: its own, or one that is padded to bounds."""

import itertools
import operator
from collections.abc import Mapping, Sequence

import jax

from lazyxla._backend import platform, sharded
from lazyxla._backend.program import Program
from lazyxla._diagnostics.places import Place
from lazyxla._engine import refitting
from lazyxla._engine.cut import Cut
from lazyxla._engine.failures import Failure
from lazyxla._engine.node import Buffer
from lazyxla._engine.run import Run
from lazyxla._ir.difference import Difference
from lazyxla._ir.op import Number
from lazyxla._passes import explaining
from lazyxla._passes.family import Choice

#: The result of the nodes that nothing held when their graph ran.
_DROPPED = Buffer(None)
_is_shared = operator.attrgetter("is_shared")


class Order:
    """What the cache is asked for a program for. It also carries buffers between the cut's nodes and that program.

    Args:
        choice: the padded graph to run, if any.
        cause: why the graph would need a program although it is like one that has run, if that is known.
    """

    def __init__(self, cut: Cut, choice: Choice | None, cause: Difference | None) -> None:
        self.cut, self.choice, self._cause = cut, choice, cause
        self.graph = cut.graph
        self.numbers: Mapping[int, Number] = cut.numbers
        self.held_inputs = cut.held_inputs
        #: The positions of the values that the program has padded.
        self._padded: Mapping[int, object] = {}
        if choice:
            padded = choice.version.padded
            self.graph, self._padded = padded.graph, padded.padded
            self.numbers = cut.numbers | dict(enumerate(choice.values, padded.first_variable))
        shapes = cut.padded_shapes()
        candidates = {*shapes, *(cut.buffers.keys() & self._padded)} if shapes or choice else ()
        #: The positions of the input buffers that have other padding than the program takes.
        self.misfits = [
            at for at in sorted(candidates) if shapes.get(at, cut.graph.ops[at].spec.shape) != self._shape(at)
        ]

    def _shape(self, position: int) -> tuple[int, ...]:
        return self.graph.ops[position].spec.shape

    def place_of(self, position: int) -> Place | None:
        return self.cut.place_of(position)

    def cause(self) -> Difference | None:
        return explaining.cause_of_compile(self.choice) if self.choice else self._cause

    def input_arrays(self, program: Program) -> list[jax.Array]:
        """The program's arrays. A donor that is still needed is copied, which costs less than another compile."""
        cut = self.cut
        for position in self.misfits:
            cut.buffers[position] = refitting.refit(cut.nodes[position], self._shape(position))
        buffers = list(map(cut.buffers.__getitem__, program.arrays))
        arrays = [buffer.get() if buffer.array is None else buffer.array for buffer in buffers]
        is_held = map(cut.held.__getitem__, program.arrays[: program.donated])
        for index in itertools.compress(itertools.count(), map(operator.or_, is_held, map(_is_shared, buffers))):
            arrays[index] = platform.current().copy(arrays[index])
        return arrays

    def hand_out(self, program: Program, arrays: Sequence[jax.Array], run: Run) -> None:
        """Gives the cut's nodes the program's results, which stay padded."""
        nodes, padded = self.cut.nodes, self._padded
        buffers = map(Buffer, arrays, itertools.repeat(run), itertools.count())
        for position, op, buffer in zip(program.outputs, program.result_ops, buffers):
            node = nodes[position]
            if position in padded and op.spec != (real := node.op.leaf_op).spec:
                placement = sharded.declared(op)
                buffer.padded_shape, op = op.spec.shape, sharded.placed_op(real, placement) if placement else real
            # `resolve`, without a call for each node.
            node.op, node.inputs, node.replaces, node.verdict = op, (), None, None
            node.result = buffer

    def lose(self, program: Program, failure: Failure) -> None:
        """In the place of `hand_out`, for a program that could not be launched."""
        for position in program.outputs:
            self.cut.nodes[position].lose((failure,))

    def drop_the_rest(self) -> None:
        """Ends a launch. The nodes that are no outputs let go of their inputs."""
        for node in self.cut.nodes:
            if node.result is None:
                node.result, node.inputs, node.replaces = _DROPPED, (), None  # `resolve`, without a call for each node.
