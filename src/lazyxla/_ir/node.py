"""One node type, with the op as data."""

import itertools
import math
import weakref
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True, slots=True)
class Spec:
    """The type of a value. In an op's arguments it marks the place of an input."""

    shape: tuple[int, ...]
    dtype: Any
    #: The value stands for a Python number, and promotes as one.
    weak: bool = False

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize


@dataclass(frozen=True, slots=True)
class Like:
    """An argument that gives an op only its shape and dtype."""

    spec: Spec


@dataclass(frozen=True, slots=True)
class Constant:
    """A number that is part of the op, where its lowering expects an array."""

    value: Any


@dataclass(frozen=True, slots=True)
class DefaultFloat:
    """Ends the arguments of an op that was recorded while PyTorch's default dtype was not float32."""

    dtype: Any


class Op:
    """What a node computes. Ops are interned, so a cache key compares them by identity."""

    __slots__ = ("__weakref__", "args", "data", "lowered", "name", "outs", "picks", "spec")

    def __init__(self, name: str, args: tuple[Any, ...], outs: tuple[Any, ...]) -> None:
        self.name = name
        #: The lowering's arguments, with a `Spec` for each input.
        self.args = args
        #: One entry for each result of the lowering: a `Spec`, a tuple of entries, or None.
        self.outs = outs
        #: What the lowering layer has made of this op.
        self.lowered: Any = None
        results = flatten(outs)
        is_value = len(results) == 1
        #: The type of a node of this op. A node with several results has none, and is only picked from.
        self.spec: Any = results[0] if is_value else None
        self.picks = () if is_value else tuple(intern(PICK, (index,), (spec,)) for index, spec in enumerate(results))
        #: The op of such a node once it is computed, which also stands for its type in tables.
        self.data: Any = self if (name == DATA and not args) or not is_value else data_op(results[0])

    @property
    def is_assertion(self) -> bool:
        """Whether it has no result, and exists only to check its inputs."""
        return self.spec is None and not self.picks


DATA, PICK, NUMBER = "xla::data", "xla::pick", "xla::number"
CONVERT, COLLECTIVE, GRADIENT_OF = "xla::convert", "xla::collective", "xla::gradient_of"
RECEIVED = "xla::received"

#: The value of a node that has run but has no array: it failed, or no one holds it.
GONE = object()
#: Counts the nodes that have been made.
next_serial = itertools.count(1).__next__

_ops: weakref.WeakValueDictionary[str, Op] = weakref.WeakValueDictionary()


def intern(name: str, args: tuple[Any, ...], outs: tuple[Any, ...]) -> Op:
    # Text tells 1 from 1.0 and 0.0 from -0.0, and finds NaN equal to itself.
    key = f"{name}{args}{outs}"
    return _ops.get(key) or _ops.setdefault(key, Op(name, args, outs))


def data_op(spec: Spec) -> Op:
    return intern(DATA, (), (spec,))


def flatten(entries: Sequence[Any]) -> list[Any]:
    """The leaves of nested tuples and lists, without the Nones."""
    leaves = []
    for entry in entries:
        if type(entry) in (tuple, list):
            leaves += flatten(entry)
        elif entry is not None:
            leaves.append(entry)
    return leaves


def map_entries(function: Callable[[Any], Any], entries: Sequence[Any]) -> tuple[Any, ...]:
    """Applies `function` to the leaves of nested tuples and lists, keeping the Nones."""
    return tuple(
        map_entries(function, entry) if type(entry) in (tuple, list) else None if entry is None else function(entry)
        for entry in entries
    )


class Node:
    """A value: pending while `value` is None, and then a device array or a Python number with no inputs."""

    __slots__ = ("__weakref__", "inputs", "op", "origin", "replaces", "serial", "value", "writes_state")

    def __init__(self, op: Op, inputs: Sequence["Node"], value: Any = None) -> None:
        self.op = op
        self.inputs = inputs
        self.value = value
        #: The run that computed this node, and the node's place among that run's outputs.
        self.origin: Any = None
        #: For a pending write, what its storage held before: the value to keep if it fails, and a buffer to reuse.
        self.replaces: Node | None = None
        #: The write was made by a module's forward or an optimizer's step.
        self.writes_state = False
        self.serial = next_serial()

    @property
    def sources(self) -> Sequence["Node"]:
        """The nodes that a program with this one must have too."""
        return self.inputs if self.replaces is None else (*self.inputs, self.replaces)

    def resolve(self, op: Op, value: Any, origin: Any = None) -> None:
        """Makes a pending node a leaf. The value comes last, because other threads test it without the lock."""
        self.op, self.inputs, self.replaces, self.origin = op, (), None, origin
        self.value = value
