"""The structure of a computation, with no values and no nodes. Equal graphs share a compiled program."""

import functools
import itertools
import weakref
from typing import NamedTuple

from lazyxla._ir.op import DATA, PICK, Op, Spec


class Instruction(NamedTuple):
    """One value of a graph. Its place in `Graph.instructions` is its position, by which others refer to it."""

    op: Op
    inputs: tuple[int, ...]
    #: For a write, the position of the value that its tensor had before.
    replaces: int | None = None
    #: The write was made by a module's forward or an optimizer's step.
    writes_state: bool = False


class Writes(NamedTuple):
    """The instructions of a graph that overwrite a tensor, as three columns."""

    positions: tuple[int, ...] = ()
    replaces: tuple[int, ...] = ()
    writes_state: tuple[bool, ...] = ()


_NO_WRITES = Writes()
_names = itertools.count()


class Graph:
    """Ops in an order that has the leaves first and each input before its users.

    A graph is built for every launch, only to be found in the cache. So it is given as flat tuples, which are quick to
    make and to compare, and `instructions` is worked out for the few graphs that are compiled.

    Args:
        edges: the positions of the inputs of each op in turn.
        outputs: the positions of the values that a program must give.
    """

    def __init__(
        self, ops: tuple[Op, ...], edges: tuple[int, ...], outputs: tuple[int, ...], writes: Writes = _NO_WRITES
    ) -> None:
        self.ops, self.edges, self.outputs, self.writes = self._key = ops, edges, outputs, writes
        self._hash = hash(self._key)

    def __hash__(self) -> int:
        return self._hash

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Graph) and self._key == other._key

    def __repr__(self) -> str:
        return self._name

    @functools.cached_property
    def _name(self) -> str:
        return f"<subgraph {next(_names)}>"

    def interned(self) -> "Graph":
        """The one live graph that equals this one. Ops are told apart by their text, so an op's argument needs it."""
        return _interned.setdefault(self._key, self)

    @functools.cached_property
    def instructions(self) -> tuple[Instruction, ...]:
        ends = itertools.accumulate(op.arity for op in self.ops)
        instructions = [Instruction(op, self.edges[end - op.arity : end]) for op, end in zip(self.ops, ends)]
        if sum(op.arity for op in self.ops) != len(self.edges):
            raise ValueError("The ops of a graph take another number of inputs than it has edges")
        for position, replaces, writes_state in zip(*self.writes):
            instructions[position] = instructions[position]._replace(replaces=replaces, writes_state=writes_state)
        return tuple(instructions)

    @functools.cached_property
    def arrays(self) -> list[int]:
        """The positions of the device arrays that the graph takes."""
        return [position for position, op in enumerate(self.ops) if op.name == DATA]

    @functools.cached_property
    def calls(self) -> list[int]:
        """The positions of the ops that compute something."""
        return [position for position, op in enumerate(self.ops) if op.is_call]

    @property
    def results(self) -> tuple[Spec, ...]:
        return tuple(self.ops[position].spec for position in self.outputs)

    def call_behind(self, position: int) -> int:
        """The position of the op that computes this value, which may be one of several results."""
        instruction = self.instructions[position]
        return instruction.inputs[0] if instruction.op.name == PICK else position


_interned: weakref.WeakValueDictionary[object, Graph] = weakref.WeakValueDictionary()
