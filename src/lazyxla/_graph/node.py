"""One node type, with the op as data."""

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


DATA, PICK, NUMBER = "xla::data", "xla::pick", "xla::number"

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

    __slots__ = ("__weakref__", "inputs", "op", "origin", "replaces", "value")

    def __init__(self, op: Op, inputs: Sequence["Node"], value: Any = None) -> None:
        self.op = op
        self.inputs = inputs
        self.value = value
        #: The run that computed this node, and the node's place among that run's outputs.
        self.origin: Any = None
        #: The `id` of the node that its storage held before this step wrote it: the best buffer to reuse.
        self.replaces = 0
