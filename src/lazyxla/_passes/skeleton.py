"""A graph with its integers taken out. The same code at other sizes records the same skeleton."""

import array
import copy
import itertools
import sys
import weakref
from collections.abc import Callable, Hashable, Sequence
from typing import NamedTuple, TypeAlias

import numpy as np
import numpy.typing as npt

from lazyxla._ir.graph import Graph
from lazyxla._ir.nested import flatten
from lazyxla._ir.op import Op, Spec, input_specs
from lazyxla._ir.padding import Extent, Padding, padding_of, with_integers
from lazyxla._lowering.padding.table import argument_names, rule_for, varying_positions

Integers: TypeAlias = npt.NDArray[np.int64]

_TAKEN_OUT = -1


def map_integers(op: Op, function: Callable[[int, bool], Extent], keeps_variables: bool = True) -> Padding:
    """Passes each integer that a skeleton leaves out through `function`, which is also told whether that is a size.

    Sizes of 0 and 1 stay, since PyTorch takes other paths for them, and a size of 1 broadcasts.
    """
    rule, bounded = rule_for(op.name), padding_of(op)
    args, varying = op.args, varying_positions(op.name)
    if bounded:
        args = bounded.args
    elif rule and rule.restate:
        args = rule.restate(args)
    elif op.is_call and not (rule or argument_names(op.name)):
        # A traced function is another object at each size. Whatever program has the op keeps its identity in use.
        args, varying = (id(op), *input_specs(args)), frozenset([0])
    return with_integers(
        args,
        bounded.outs if bounded else op.outs,
        varying,
        size=lambda size: function(size, True) if size > 1 else size,
        integer=lambda integer: function(integer, False),
        keeps_variables=keeps_variables,
    )


class Outline(NamedTuple):
    """One op's share of a skeleton."""

    #: Equal for ops that differ only in their integers.
    form: str
    #: The integers, as 64-bit machine words.
    integers: bytes
    #: For each of those, whether it is the size of a tensor.
    is_size: bytes


_outlines: weakref.WeakKeyDictionary[Op, Outline] = weakref.WeakKeyDictionary()


def outline(op: Op) -> Outline:
    if (known := _outlines.get(op)) is not None:
        return known
    integers, is_size = array.array("q"), bytearray()

    def take(integer: int, is_of_a_tensor: bool) -> int:
        integers.append(integer)
        is_size.append(is_of_a_tensor)
        return integer if keeps_its_sizes(op) else _TAKEN_OUT

    form = sys.intern(f"{op.name}{map_integers(op, take)}")
    return _outlines.setdefault(op, Outline(form, integers.tobytes(), bytes(is_size)))


def keeps_its_sizes(op: Op) -> bool:
    """Weights of other sizes belong to another model, so an optimizer's step is not worth padding."""
    return op.name.startswith("aten::_fused_")


def _without_constants(op: Op) -> Hashable:
    """Equal for two calls of one op that differ only in sizes and in Python constants, such as a scale factor."""
    if keeps_its_sizes(op) or not argument_names(op.name):
        return outline(op).form
    return op.name, *((out.dtype, *(min(size, 2) for size in out.shape)) for out in flatten(op.outs))


class Skeleton:
    """A graph as a key, which all its sizes share, and the integers that tell it from the others."""

    def __init__(self, graph: Graph) -> None:
        # Written with C callables, because this runs over every op of every step whose sizes are new.
        distinct = {op: outline(op) for op in set(graph.ops)}
        self.forms, self.words, self._is_size = zip(*map(distinct.__getitem__, graph.ops))
        self.graph = graph
        self.key: Hashable = self.forms, graph.edges, graph.outputs, graph.writes
        #: Those of each op in turn.
        self.integers: Integers = np.frombuffer(b"".join(self.words), np.int64)

    def with_words(self, words: Sequence[bytes]) -> "Skeleton":
        """The skeleton with other integers, which are given for each op. Its graph then shows only the form."""
        other = copy.copy(self)
        other.words, other.integers = tuple(words), np.frombuffer(b"".join(words), np.int64)
        return other

    def is_size(self) -> npt.NDArray[np.bool_]:
        """For each of the integers, whether it is the size of a tensor."""
        return np.frombuffer(b"".join(self._is_size), np.bool_)

    def spans(self) -> list[slice]:
        """Where each op's integers lie."""
        ends = itertools.accumulate(map(len, self._is_size), initial=0)
        return list(itertools.starmap(slice, itertools.pairwise(ends)))

    def key_without_constants(self) -> Hashable:
        """Skeletons that share this differ only in the Python constants of the ops whose `forms` differ."""
        graph = self.graph
        distinct = {op: _without_constants(op) for op in set(graph.ops)}
        return tuple(map(distinct.__getitem__, graph.ops)), graph.edges, graph.outputs, graph.writes

    def vocabulary(self) -> frozenset[str]:
        """The kinds of op that the graph has, whatever their sizes, and however many tensors they take in a list."""
        calls = (op for op in set(self.graph.ops) if op.is_call)
        return frozenset(op.name if takes_a_list(op) else outline(op).form for op in calls)


def takes_a_list(op: Op) -> bool:
    return any(type(arg) is tuple and Spec in map(type, arg) for arg in op.args)
