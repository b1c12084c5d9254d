"""Records Python on tensors that have no values, and takes subgraphs from what it recorded."""

import functools
import weakref
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeVar

from torch import Tensor

from lazyxla._engine import executor, interrupts
from lazyxla._frontend import rng, scalars, storage
from lazyxla._frontend.layout import TABLE_LIMIT, Layout
from lazyxla._ir import tape
from lazyxla._ir.node import Node, Op, Spec, flatten, intern, map_entries
from lazyxla._ir.subgraph import Subgraph, needed_by, subgraph

Result = TypeVar("Result")

_ESCAPED = "This tensor escaped from a traced function or a loop's body, so it has no value"


class Untraceable(RuntimeError):
    """The function needs its inputs' values, or has an effect. It can still run op by op."""


class Closure(NamedTuple):
    """A subgraph, and the values from outside that it takes after its parameters."""

    graph: Subgraph
    free: tuple[Node, ...]


class Tracer:
    def __init__(self) -> None:
        self._outer = set(tape.pending())
        self._outer_effects = len(tape.effects)
        self._state = rng.default.state
        self._parameters: weakref.WeakSet[Node] = weakref.WeakSet()

    @property
    def draws(self) -> int:
        """How many random ops have been recorded."""
        return rng.draws_between(self._state, rng.default.state)

    def parameter(self, layout: Layout) -> tuple[Tensor, Node]:
        node = tape.record(storage.engine_op("xla::parameter", (), layout.data), ())
        self._parameters.add(node)
        return storage.new_tensor(layout, node), node

    def is_inner(self, node: Node) -> bool:
        return node.value is None and node not in self._outer

    def take_checks(self) -> list[Node]:
        """The ops without a result that have been recorded since this was last called."""
        checks = tape.effects[self._outer_effects :]
        del tape.effects[self._outer_effects :]
        return checks

    def extract(self, parameters: Sequence[Node], outputs: Sequence[Node], checks: Sequence[Node]) -> Closure:
        """The function from `parameters` to `outputs`."""
        given = set(parameters)
        inner = [node for node in tape.pending() if node not in self._outer and node not in given]
        body = needed_by([*outputs, *checks], inner)
        known = given.union(body)
        used = dict.fromkeys([*(source for node in body for source in node.inputs), *outputs])
        seeds = {node: self._draw_of(node) for node in used if node.op is scalars.SEED}
        free = tuple(node for node in used if node not in known and node not in seeds)
        return Closure(subgraph([*parameters, *free], seeds, body, outputs), free)

    def _draw_of(self, seed: Node) -> int:
        draw = rng.draws_between(self._state, rng.state_of(seed.value))
        if draw > self.draws:
            raise Untraceable("it uses a generator of its own, or sets the seed")
        return draw

    def _close(self) -> None:
        rng.default.state = self._state
        self.take_checks()
        if valueless := set(self._parameters):
            for node in tape.pending():
                if not valueless.isdisjoint(node.inputs):
                    valueless.add(node)
            executor.abandon(valueless, RuntimeError, _ESCAPED)


def trace(body: Callable[[Tracer], Result]) -> Result:
    """Calls `body`, during which nothing runs. It leaves the random state and the pending graph as they were."""
    with executor.lock:
        tracer = Tracer()
        executor.thread.objections.append("the function is being traced")
        executor.thread.tracing += 1
        try:
            with interrupts.allowing_ctrl_c():
                return body(tracer)
        finally:
            executor.thread.tracing -= 1
            executor.thread.objections.pop()
            tracer._close()


def random_state() -> Node:
    return Node(scalars.SEED, (), rng.seed_of(rng.default.state))


def prepare(name: str, args: tuple[Any, ...], results: Sequence[Spec]) -> tuple[Op, list[Node]]:
    """An op that calls subgraphs, and its inputs: the nodes among `args`, which may be nested and hold closures."""
    nested = _as_tuples(args)
    template = map_entries(lambda arg: arg.op.data if isinstance(arg, Node) else arg, nested)
    return _op(name, template, tuple(results)), [arg for arg in flatten(nested) if isinstance(arg, Node)]


def record(name: str, args: tuple[Any, ...], results: Sequence[Spec]) -> list[Tensor]:
    return list(map(storage.from_node, tape.record_all(*prepare(name, args, results))))


def _as_tuples(arg: Any) -> Any:
    return tuple(map(_as_tuples, arg)) if isinstance(arg, tuple | list) else arg


@functools.lru_cache(TABLE_LIMIT)
def _op(name: str, template: tuple[Any, ...], results: tuple[Spec, ...]) -> Op:
    return intern(name, map_entries(lambda arg: arg.spec if isinstance(arg, Op) else arg, template), results)
