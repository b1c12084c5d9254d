"""Records Python on tensors that have no values, and takes subgraphs from what it recorded."""

import functools
import weakref
from collections.abc import Callable, Sequence
from typing import NamedTuple, TypeVar

from torch import Tensor

from lazyxla._engine import calls, interrupts, random_stream
from lazyxla._engine.engine import engine
from lazyxla._engine.node import Node
from lazyxla._engine.scope import scope
from lazyxla._engine.tape import needed_by
from lazyxla._frontend import scalars, storage
from lazyxla._frontend.layout import Layout
from lazyxla._ir.graph import Graph
from lazyxla._ir.nested import map_to_tuples
from lazyxla._ir.op import SEED, Op, Spec, engine_op, intern, leaf_op_of
from lazyxla._tables import TABLE_LIMIT

Result = TypeVar("Result")

_ESCAPED = "This tensor escaped from a traced function or a loop's body, so it has no value"


class Untraceable(RuntimeError):
    """The function needs its inputs' values, or has an effect. It can still run op by op."""


class Closure(NamedTuple):
    """A subgraph, and the values from outside that it takes after its parameters."""

    graph: Graph
    free: tuple[Node, ...]


class Tracer:
    def __init__(self) -> None:
        self._outer = set(engine.tape.pending())
        self._outer_effects = len(engine.tape.assertions)
        self._state = engine.random.state
        self._parameters: weakref.WeakSet[Node] = weakref.WeakSet()

    @property
    def draws(self) -> int:
        """How many random ops have been recorded."""
        return random_stream.draws_between(self._state, engine.random.state)

    def parameter(self, layout: Layout) -> tuple[Tensor, Node]:
        node = engine.record(engine_op("xla::parameter", (), layout.leaf_op), ())
        self._parameters.add(node)
        return storage.new_tensor(layout, node), node

    def is_inner(self, node: Node) -> bool:
        return node.result is None and node not in self._outer

    def take_checks(self) -> list[Node]:
        """The ops without a result that have been recorded since this was last called."""
        return engine.tape.take_assertions(self._outer_effects)

    def extract(self, parameters: Sequence[Node], outputs: Sequence[Node], checks: Sequence[Node]) -> Closure:
        """The function from `parameters` to `outputs`."""
        given = set(parameters)
        inner = [node for node in engine.tape.pending() if node not in self._outer and node not in given]
        body = needed_by([*outputs, *checks], inner)
        known = given.union(body)
        used = dict.fromkeys([*(source for node in body for source in node.inputs), *outputs])
        seeds = {node: self._draw_of(node) for node in used if node.op is scalars.SEED}
        free = tuple(node for node in used if node not in known and node not in seeds)
        return Closure(_subgraph([*parameters, *free], seeds, body, outputs), free)

    def _draw_of(self, seed: Node) -> int:
        draw = random_stream.draws_between(self._state, random_stream.state_of(int(seed.number.real)))
        if draw > self.draws:
            raise Untraceable("it uses a generator of its own, or sets the seed")
        return draw

    def _close(self) -> None:
        engine.random.state = self._state
        self.take_checks()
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


def random_state() -> Node:
    return Node(scalars.SEED, (), random_stream.seed_of(engine.random.state))


def _subgraph(inputs: Sequence[Node], seeds: dict[Node, int], body: Sequence[Node], outputs: Sequence[Node]) -> Graph:
    """The body as a graph whose leaves are the inputs, and then each seed with the number of its draw."""
    position_of = {node: position for position, node in enumerate([*inputs, *seeds, *body])}
    seed_ops = [intern(SEED, (draw,), (node.op.spec,)) for node, draw in seeds.items()]
    ops = (*(node.op.leaf_op for node in inputs), *seed_ops, *(node.op for node in body))
    edges = tuple(position_of[source] for node in body for source in node.inputs)
    return Graph(ops, edges, tuple(position_of[node] for node in outputs)).interned()


def prepare(name: str, args: tuple[object, ...], results: Sequence[Spec]) -> tuple[Op, list[Node]]:
    """An op that calls subgraphs, and its inputs: the nodes among `args`, which may be nested and hold closures."""
    plain = map_to_tuples(lambda arg: tuple(arg) if isinstance(arg, Closure) else arg, args)
    return calls.split_call(name, plain, list(map(_leaf_op_of, results)))


def record(name: str, args: tuple[object, ...], results: Sequence[Spec]) -> list[Tensor]:
    return list(map(storage.from_node, engine.record_all(*prepare(name, args, results))))


_leaf_op_of = functools.lru_cache(TABLE_LIMIT)(leaf_op_of)
