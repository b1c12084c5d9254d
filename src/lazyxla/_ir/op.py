"""An op: what a node computes, with the types of its inputs and results but none of their values."""

import functools
import math
from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

import torch

from lazyxla._ir.nested import flatten, map_to_lists
from lazyxla._tables import TABLE_LIMIT, WeakTable

Number: TypeAlias = bool | int | float | complex

#: The leaves of a graph: a device array, a Python number, and in a traced function the seed of a random op.
DATA, NUMBER, SEED = "xla::data", "xla::number", "xla::seed"
#: Takes one result from an op that has several.
PICK = "xla::pick"
#: The engine's own ops that more than their lowerings must know.
CONVERT, GRADIENT_OF, SHARD = "xla::convert", "xla::gradient_of", "xla::shard"
COLLECTIVE, RECEIVED = "xla::collective", "xla::received"


class _SpecMemo:
    """What a `Spec` works out once. These are no fields, so they are neither compared, copied nor pickled."""

    __slots__ = ("_leaf_op", "_text")

    _leaf_op: "Op"
    _text: str


@dataclass(frozen=True, slots=True)
class Spec(_SpecMemo):
    """The type of a value. Among an op's arguments, a `Spec` marks the place of an input."""

    shape: tuple[int, ...]
    dtype: torch.dtype
    #: The value stands for a Python number, and promotes as one.
    weak: bool = False

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    def __repr__(self) -> str:
        """The dataclass's own text, kept because `intern` asks for it for every op that has this type."""
        try:
            return self._text
        except AttributeError:
            text = f"Spec(shape={self.shape!r}, dtype={self.dtype!r}, weak={self.weak})"
            object.__setattr__(self, "_text", text)
            return text


@dataclass(frozen=True, slots=True)
class Like:
    """An argument that gives an op only its shape and dtype, as the tensor of `zeros_like` does."""

    spec: Spec


@dataclass(frozen=True, slots=True)
class Constant:
    """A number that is part of the op although its lowering expects an array, such as a default `alpha` of 1."""

    value: Number


@dataclass(frozen=True, slots=True)
class DefaultFloat:
    """Ends the arguments of an op that was recorded while PyTorch's default dtype was not float32."""

    dtype: torch.dtype


#: One of the things that an op returns: a tensor, a list of tensors, or nothing.
Result: TypeAlias = "Spec | tuple[Result, ...] | None"


class Op:
    """A name with its constant arguments and its types, such as "aten::sum" of a float32 [2, 3] over dimension 0.

    Make ops with `intern`. Equal ops are then one object, so graphs compare them by identity.
    """

    __slots__ = ("__weakref__", "_arity", "args", "has_one_result", "leaf_op", "name", "outs", "picks", "spec")

    #: The type of the result. Only an op that `has_one_result` has this attribute.
    spec: Spec
    #: The op that a node of this op takes once it is computed. All ops with one type of result share their leaf op,
    #: so it also stands for that type in tables, where it is quicker to hash than a `Spec`.
    leaf_op: "Op"

    def __init__(self, name: str, args: tuple[object, ...], outs: tuple[Result, ...]) -> None:
        self.name = name
        #: The argument template: the lowering's arguments, with a `Spec` in the place of each input.
        self.args = args
        self.outs = outs
        self._arity = 1 if name == PICK else None
        results: Sequence[Any] = outs if len(outs) == 1 and type(outs[0]) is Spec else flatten(outs)
        self.has_one_result = len(results) == 1
        #: For an op with several results, the op that picks each of them.
        self.picks: tuple[Op, ...] = ()
        if self.has_one_result:
            self.spec = results[0]
            self.leaf_op = self if name == DATA and not args else leaf_op_of(self.spec)
        else:
            self.picks = tuple([intern(PICK, (index,), (spec,)) for index, spec in enumerate(results)])
            self.leaf_op = self

    @property
    def arity(self) -> int:
        """How many inputs a node of this op has."""
        if self._arity is None:
            self._arity = len(input_specs(self.args))
        return self._arity

    @property
    def is_leaf(self) -> bool:
        return self.name in (DATA, NUMBER, SEED)

    @property
    def is_call(self) -> bool:
        """Whether the op computes something, and so has a lowering."""
        return not self.is_leaf and self.name != PICK

    @property
    def is_assertion(self) -> bool:
        """Whether the op has no result, and exists only to check its inputs."""
        return not (self.has_one_result or self.picks)

    @property
    def index(self) -> int:
        """Which result a pick takes, or which draw a seed belongs to."""
        index = self.args[0]
        assert isinstance(index, int)
        return index


_interned: WeakTable[str, Op] = WeakTable()


def intern(name: str, args: tuple[object, ...], outs: tuple[Result, ...]) -> Op:
    """The one op with this name, argument template and results."""
    # Text tells 1 from 1.0 and 0.0 from -0.0, and finds NaN equal to itself.
    key = f"{name}{args}{outs}"
    return _interned.get(key) or _interned.add(key, Op(name, args, outs))


def leaf_op_of(spec: Spec) -> Op:
    """The op of a computed array of this type."""
    op: Op | None = getattr(spec, "_leaf_op", None)
    if op is None:
        op = intern(DATA, (), (spec,))
        object.__setattr__(spec, "_leaf_op", op)
    return op


@functools.lru_cache(TABLE_LIMIT)
def engine_op(name: str, args: tuple[Hashable, ...], *results: Op) -> Op:
    """`intern` for the engine's own ops, quick enough for every call. Leaf ops give the types of inputs and results."""
    return intern(name, _with_specs(args), tuple([result.spec for result in results]))


def _with_specs(args: Iterable[object]) -> tuple[object, ...]:
    return tuple([x.spec if type(x) is Op else _with_specs(x) if type(x) is tuple else x for x in args])


def input_specs(template: Iterable[object]) -> list[Spec]:
    """The types of the inputs that an argument template has places for."""
    return [arg for arg in flatten(template) if isinstance(arg, Spec)]


def fill_template(
    template: Iterable[object],
    *,
    next_input: Callable[[Spec], object],
    like: Callable[[Spec], object],
    constant: Callable[[Number], object],
) -> list[Any]:
    """An op's arguments, ready for a call, with lists for its sequences. `next_input` gives the inputs in order."""

    def fill(arg: object) -> object:
        if isinstance(arg, Spec):
            return next_input(arg)
        if isinstance(arg, Like):
            return like(arg.spec)
        return constant(arg.value) if isinstance(arg, Constant) else arg

    return map_to_lists(fill, template)
