"""A padded op: one that serves a range of sizes, because its tensors are padded to bounds and its sizes are inputs."""

from collections.abc import Callable, Collection
from dataclasses import dataclass, replace
from typing import Any, TypeAlias

import torch

from lazyxla._ir.nested import flatten, map_to_tuples
from lazyxla._ir.op import Like, Op, Spec, intern

#: The type of the inputs that give a padded op its variables.
VARIABLE = Spec((), torch.int64)


@dataclass(frozen=True, slots=True)
class Variable:
    """An integer that a padded op gets only when it runs. Two places with the same variable always agree."""

    index: int
    #: The length to which a dimension of this size is padded. An integer that is no size, such as a shift, has none.
    bound: int | None


Extent: TypeAlias = int | Variable


@dataclass(frozen=True, slots=True)
class PaddedSpec:
    """A `Spec` or a `Like` whose sizes may be variables."""

    shape: tuple[Extent, ...]
    dtype: torch.dtype
    weak: bool = False
    is_input: bool = True

    def at_bounds(self) -> Spec:
        """The type of the buffer."""
        return Spec(
            tuple(size if isinstance(size, int) else size.bound or 0 for size in self.shape), self.dtype, self.weak
        )


@dataclass(frozen=True, slots=True)
class Padding:
    """An op's arguments and results, with variables for some integers. It is the last argument of a padded op."""

    args: tuple[object, ...]
    outs: tuple[object, ...]


def with_integers(
    args: tuple[object, ...],
    outs: tuple[object, ...],
    varying: Collection[int],
    size: Callable[[int], Extent],
    integer: Callable[[int], Extent],
    keeps_variables: bool = True,
) -> Padding:
    """Passes each size of a tensor through `size`, and each integer of the arguments at `varying` through `integer`.

    `args` and `outs` may be those of a `Padding`, and it is then the bounds of its variables that pass through `size`.
    Those variables stay, under negative indices, or else give way to their bounds.
    """

    def of_size(extent: Extent) -> Extent:
        if isinstance(extent, int):
            return size(extent)
        bound = None if extent.bound is None else size(extent.bound)
        if not keeps_variables:
            return bound or 0
        return Variable(~extent.index, bound.bound if isinstance(bound, Variable) else bound)

    def of_tensor(arg: object) -> object:
        if isinstance(arg, PaddedSpec):
            return replace(arg, shape=tuple(map(of_size, arg.shape)))
        spec = arg.spec if isinstance(arg, Like) else arg
        if not isinstance(spec, Spec):
            return arg
        return PaddedSpec(tuple(map(size, spec.shape)), spec.dtype, spec.weak, is_input=spec is arg)

    def of_varying(arg: object) -> object:
        return integer(arg) if type(arg) is int else of_size(arg) if isinstance(arg, Variable) else of_tensor(arg)

    mapped = [map_to_tuples(of_varying if at in varying else of_tensor, [arg])[0] for at, arg in enumerate(args)]
    return Padding(tuple(mapped), map_to_tuples(of_tensor, outs))


def padded_op(name: str, padding: Padding) -> tuple[Op, list[int]]:
    """The padded op, and the indices of its variables, whose values are to follow its other inputs.

    Within the op they are numbered from 0, so that it is the same op in every graph.
    """
    indices: dict[int, int] = {}

    def renumbered(arg: Any) -> object:
        if isinstance(arg, PaddedSpec):
            return replace(arg, shape=map_to_tuples(renumbered, arg.shape))
        return Variable(indices.setdefault(arg.index, len(indices)), arg.bound) if isinstance(arg, Variable) else arg

    own = Padding(map_to_tuples(renumbered, padding.args), map_to_tuples(renumbered, padding.outs))
    inputs = [arg.at_bounds() for arg in flatten(own.args) if isinstance(arg, PaddedSpec) and arg.is_input]
    args = (*inputs, *[VARIABLE] * len(indices), own)
    return intern(name, args, map_to_tuples(PaddedSpec.at_bounds, own.outs)), list(indices)


def padding_of(op: Op) -> Padding | None:
    """What a padded op was made from, or None for any other op."""
    return op.args[-1] if op.args and isinstance(op.args[-1], Padding) else None
