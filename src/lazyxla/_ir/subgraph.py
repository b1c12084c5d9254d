"""A part of the graph as a function, which one node can call: a compiled region, or the body of a loop."""

import itertools
import weakref
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from typing import Any

from lazyxla._ir.cut import Step
from lazyxla._ir.node import Node, Spec


@dataclass(eq=False, repr=False)
class Subgraph:
    """Its inputs take the first slots. Subgraphs are interned, so equal ones make equal ops."""

    steps: tuple[Step, ...]
    outputs: tuple[int, ...]
    #: For each slot that is a random op's seed, which draw since the start of the call gave it.
    seeds: tuple[tuple[int, int], ...]
    serial: int = field(default_factory=itertools.count().__next__)

    def __repr__(self) -> str:
        return f"<subgraph {self.serial}>"

    @property
    def results(self) -> tuple[Spec, ...]:
        return tuple(self.steps[slot].op.spec for slot in self.outputs)


_subgraphs: weakref.WeakValueDictionary[Any, Subgraph] = weakref.WeakValueDictionary()


def needed_by(roots: Collection[Node], nodes: Sequence[Node], to_run: bool = False) -> list[Node]:
    """Those of `nodes`, which come inputs first, that `roots` are or need. To run, a write needs what it replaces."""
    needed = set(roots)
    for node in reversed(nodes):
        if node in needed:
            needed.update(node.sources if to_run else node.inputs)
    return [node for node in nodes if node in needed]


def subgraph(inputs: Sequence[Node], seeds: dict[Node, int], body: Sequence[Node], outputs: Sequence[Node]) -> Subgraph:
    slots = {node: slot for slot, node in enumerate([*inputs, *seeds, *body])}
    steps = (
        *(Step(node.op.data, ()) for node in (*inputs, *seeds)),
        *(Step(node.op, tuple(slots[source] for source in node.inputs)) for node in body),
    )
    key = steps, tuple(slots[node] for node in outputs), tuple((slots[node], draw) for node, draw in seeds.items())
    return _subgraphs.get(key) or _subgraphs.setdefault(key, Subgraph(*key))
