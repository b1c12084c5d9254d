"""Derives the plan of a call from that of a sibling: an earlier call that differs from it only in sizes.

Siblings have the same dtypes, constants and patterns of strides. The same sizes are 0 or 1 in both, and the same sizes
are equal to one another. For an op that `size_rules` declares, PyTorch then accepts both calls or neither, and a size
that the results took from some place in the one call comes from that place in the other.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from operator import itemgetter
from typing import Any, TypeAlias

from lazyxla._frontend import inference
from lazyxla._frontend.layout import MAX_ELEMENTS, Layout, contiguous, layout
from lazyxla._frontend.plans import Plan
from lazyxla._frontend.stride_patterns import LOOSE, packing_of, pattern_of
from lazyxla._ir.nested import flatten
from lazyxla._ir.op import Like, Op, Spec, intern

Signature: TypeAlias = tuple[Any, ...]
#: Makes one part of a derived plan from the call's signature, followed by the layouts of its results.
_Builder: TypeAlias = Callable[[Sequence[Any]], Any]


class Sizes(tuple[int, ...]):
    """In a signature, an argument that holds sizes, such as that of `zeros`. They count as a tensor's sizes do."""

    __slots__ = ()


class Numbers(tuple[float, ...]):
    """In a signature, an argument that the op's size rule vouches for, such as the end of `arange`."""

    __slots__ = ()


class Underivable(Exception):
    """The plan does not follow from the sizes of the call, as when a result has strides of no known form."""


def without_sizes(signature: Signature, computed: Sequence[int]) -> tuple[tuple[object, ...], list[Any]]:
    """The key that siblings share, and the call's distinct sizes. `computed` is what the op's size rule gave."""
    key: list[object] = []
    sizes: list[Any] = [0, 1, *computed]
    elements = 0
    for entry in signature:
        kind = type(entry)
        if kind is Layout:
            pattern = entry.pattern or pattern_of(entry)
            key.append(pattern)
            sizes += entry.shape
            elements += entry.numel
            if pattern[0] is LOOSE:
                sizes.append(entry.stride)  # So that two tensors have one layout in all siblings or in none.
        elif kind is Sizes:
            key += len(entry), min(entry, default=0) < 0
            sizes += entry
        elif kind is Numbers:
            key.append(tuple([-1 if number < 0 else 2 if number > 1 else number for number in entry]))
        else:
            key.append(entry)
    places: dict[object, int] = {}
    key += [places.setdefault(size, len(places)) for size in sizes]
    # The plan of a large call comes from a meta kernel, whose word is not good enough for a small call.
    key.append(elements > inference.MAX_ELEMENTS_TO_RUN)
    return tuple(key), list(places)


class Sibling:
    """A plan with its sizes taken out. It holds no op of a call, and so keeps no trace alive."""

    def __init__(self, plan: Plan, signature: Signature, sizes: list[Any]) -> None:
        """Raises `Underivable`. `sizes` is as `without_sizes` gives it."""
        targets = flatten([entry for _, entry in plan.writes])
        if any(target.overlaps_itself for target in targets):
            raise Underivable  # Some kernels, such as that of `baddbmm_`, refuse this only at larger sizes.
        known = list(signature)
        self._results: list[Callable[[list[Any]], Layout]] = []
        for result in flatten(plan.new) + targets:
            if result not in known:
                self._results.append(_layout_builder(result, sizes))
                known.append(result)
        op = plan.op
        for spec in flatten(op.outs if op else ()):
            # An in-place op may compute in another dtype than it writes.
            if not any(type(entry) is Layout and entry.spec == spec for entry in known):
                known.append(contiguous(spec.shape, spec.dtype))
                self._results.append(_layout_builder(known[-1], sizes))
        places: dict[object, int] = {}
        for place, entry in enumerate(known):
            if type(entry) is Layout:
                places[entry] = places[entry.spec] = place

        self._name = op.name if op else None
        self._args = [arg if _is_fixed(arg) else None for arg in op.args] if op else []
        self._changing_args = [
            (position, _builder(arg, places))
            for position, arg in enumerate(op.args if op else ())
            if not _is_fixed(arg)
        ]
        self._outs = _builder(op.outs if op else (), places)
        self._new, self._writes = _builder(plan.new, places), _builder(plan.writes, places)
        self._is_single, self._is_flat = plan.single is not None, plan.is_flat

    def derive(self, signature: Signature, sizes: list[Any], constants: Mapping[int, object]) -> Plan:
        """The plan of another call. `constants` has its `Sizes` and `Numbers` that are part of the op, by position."""
        known = [*signature]
        for build in self._results:
            known.append(build(sizes))
        op: Op | None = None
        if self._name is not None:
            args = self._args.copy()
            for position, build_arg in self._changing_args:
                args[position] = build_arg(known)
            for position, value in constants.items():
                args[position] = value
            op = intern(self._name, tuple(args), self._outs(known))
        new = self._new(known)
        return Plan(op, new, self._writes(known), new[0] if self._is_single else None, self._is_flat)


def _layout_builder(result: Layout, sizes: list[Any]) -> Callable[[list[Any]], Layout]:
    """Makes the layout that stands to another call's sizes as `result` does to these."""
    packing = packing_of(result)
    if not set(result.shape).issubset(sizes) or not (packing or (result.is_dense and result.stride in sizes)):
        raise Underivable
    places, dtype, is_contiguous = list(map(sizes.index, result.shape)), result.dtype, result.is_contiguous
    # Without a packing, the result has copied the strides of an input, odd ones for its sizes of 1 included.
    stride_place = 0 if packing else sizes.index(result.stride)

    def build(sizes: list[Any]) -> Layout:
        shape = tuple([sizes[place] for place in places])
        if math.prod(shape) >= MAX_ELEMENTS:
            raise Underivable
        if is_contiguous:
            return contiguous(shape, dtype)
        return layout(shape, packing.strides(shape) if packing else sizes[stride_place], dtype)

    return build


def _is_fixed(entry: object) -> bool:
    return not any(isinstance(leaf, Layout | Like) or (type(leaf) is Spec and leaf.shape) for leaf in flatten([entry]))


def _builder(entry: Any, places: Mapping[object, int]) -> _Builder:
    """Makes `entry` again, with the layouts and types of another call."""
    if _is_fixed(entry):
        return lambda known: entry
    if type(entry) is tuple or type(entry) is list:
        parts = [_builder(part, places) for part in entry]
        if len(parts) == 1:
            (only,) = parts
            return lambda known: (only(known),)
        return lambda known: tuple([part(known) for part in parts])
    if type(entry) is Layout:
        return itemgetter(places[entry])
    if type(entry) is Like:
        place = places[entry.spec]
        return lambda known: Like(known[place].spec)
    place = places[entry]
    return lambda known: known[place].spec
