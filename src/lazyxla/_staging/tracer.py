"""Records Python on tensors that have no values, and takes subgraphs from what it recorded."""

import weakref
from collections.abc import Callable, Sequence
from typing import NamedTuple, TypeVar

from torch import Tensor

from lazyxla._engine import interrupts, random_stream
from lazyxla._engine.engine import engine
from lazyxla._engine.node import Node
from lazyxla._engine.scope import scope
from lazyxla._engine.tape import needed_by
from lazyxla._frontend import scalars, storage
from lazyxla._frontend.layout import Layout
from lazyxla._ir.graph import Graph
from lazyxla._ir.op import SEED, Op, engine_op, intern

Result = TypeVar("Result")

_ESCAPED = "This tensor escaped from a traced function or a loop's body, so it has no value"


class Untraceable(RuntimeError):
    """The function needs its inputs' values, or has an effect. It can still run op by op."""


class Closure(NamedTuple):
    """A subgraph, and the values from outside that it takes after its parameters, such as the 2 of `x * 2`."""

    graph: Graph
    outer_values: tuple[Node, ...]

    def as_argument(self) -> tuple[Graph, tuple[Node, ...]]:
        """A plain tuple, in which `record_call` finds the nodes."""
        return self.graph, self.outer_values

    def result_types(self) -> list[Op]:
        return [self.graph.ops[position].leaf_op for position in self.graph.outputs]


class Tracer:
    """A trace in progress. Ops go on the engine's tape as always, and the tracer tells them from the earlier ones."""

    def __init__(self) -> None:
        self._earlier_nodes = set(engine.tape.pending())
        self._earlier_assertions = len(engine.tape.assertions)
        self._random_state = engine.random.state
        self._parameters: weakref.WeakSet[Node] = weakref.WeakSet()

    @property
    def draws(self) -> int:
        """How many random ops have been recorded."""
        return random_stream.draws_between(self._random_state, engine.random.state)

    def parameter(self, layout: Layout) -> tuple[Tensor, Node]:
        """A new input of the traced function."""
        node = engine.record(engine_op("xla::parameter", (), layout.leaf_op), ())
        self._parameters.add(node)
        return storage.new_tensor(layout, node), node

    def has_recorded(self, node: Node) -> bool:
        return node.result is None and node not in self._earlier_nodes

    def take_assertions(self) -> list[Node]:
        """The ops without a result that have been recorded since this was last called."""
        return engine.tape.take_assertions(self._earlier_assertions)

    def extract(self, parameters: Sequence[Node], outputs: Sequence[Node], assertions: Sequence[Node]) -> Closure:
        """The function from `parameters` to `outputs`. Its leaves are the inputs, then each seed with its draw."""
        given = set(parameters)
        recorded = [node for node in engine.tape.pending() if node not in self._earlier_nodes and node not in given]
        body = needed_by([*outputs, *assertions], recorded)
        sources = [source for node in body for source in node.inputs]
        used, known = dict.fromkeys([*sources, *outputs]), given.union(body)
        seeds = {node: self._seed_op(node) for node in used if node.op is scalars.SEED}
        outer_values = tuple(node for node in used if node not in known and node not in seeds)

        inputs = [*parameters, *outer_values]
        position_of = {node: position for position, node in enumerate([*inputs, *seeds, *body])}
        ops = (*(node.op.leaf_op for node in inputs), *seeds.values(), *(node.op for node in body))
        graph = Graph(ops, tuple(position_of[node] for node in sources), tuple(position_of[node] for node in outputs))
        return Closure(graph.interned(), outer_values)

    def _seed_op(self, seed: Node) -> Op:
        draw = random_stream.draws_between(self._random_state, random_stream.state_of(int(seed.number.real)))
        if draw > self.draws:
            raise Untraceable("it uses a generator of its own, or sets the seed")
        return intern(SEED, (draw,), (seed.op.spec,))

    def _close(self) -> None:
        engine.random.state = self._random_state
        self.take_assertions()
        if valueless := set(self._parameters):
            for node in engine.tape.pending():
                if not valueless.isdisjoint(node.inputs):
                    valueless.add(node)
            engine.abandon(valueless, RuntimeError, _ESCAPED)


def trace(body: Callable[[Tracer], Result]) -> Result:
    """Calls `body`, during which nothing runs. It leaves the random state and the pending graph as they were."""
    with engine.lock:
        tracer = Tracer()
        try:
            with scope.tracing(), interrupts.allowing_ctrl_c():
                return body(tracer)
        finally:
            tracer._close()


def take_random_state(draws: int) -> Node:
    """The device's random state, as an input for a subgraph. The state then moves past the subgraph's random ops."""
    state = Node(scalars.SEED, (), random_stream.seed_of(engine.random.state))
    engine.random.skip(draws)
    return state
