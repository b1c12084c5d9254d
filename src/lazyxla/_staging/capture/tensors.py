"""The device tensors that a call could use, numbered, with all about them that a recording depends on.

This runs on every call and over every weight, so it is written as columns, with C callables.
"""

import itertools
from collections.abc import Hashable, Sequence
from operator import attrgetter
from typing import Any

from torch import Tensor

from lazyxla._engine.engine import engine
from lazyxla._engine.node import Node
from lazyxla._frontend.layout import LAYOUTS, Layout, Symbolic, layout_of
from lazyxla._frontend.sizes import on_host, padded
from lazyxla._frontend.sizes.expr import Dim
from lazyxla._frontend.sizes.geometry import Geometry
from lazyxla._frontend.slot import Slot, slot_of
from lazyxla._staging.capture.obstacle import Obstacle
from lazyxla._torch_private import is_symbolic

_shape, _dtype, _grad = attrgetter("shape"), attrgetter("dtype"), attrgetter("grad")
_is_leaf, _requires_grad = attrgetter("is_leaf"), attrgetter("requires_grad")
_slot, _node, _layout, _mark = attrgetter("_xla"), attrgetter("node"), attrgetter("layout"), attrgetter("mark")


class _Token:
    """The collectives' token, which a step reads and writes as it does a storage."""

    layout = mark = nonzero_count = None

    @property
    def node(self) -> Node | None:
        return engine.ranks.token

    @node.setter
    def node(self, node: Node | None) -> None:
        engine.ranks.token = node


TOKEN: Any = _Token()


def _numbered(items: Sequence[Any]) -> tuple[list[Any], tuple[int, ...]]:
    """The distinct objects in order, and each item's index among those. The indices are left out if all differ."""
    ids = list(map(id, items))
    distinct = dict(zip(ids, items))
    if len(distinct) == len(items):
        return list(items), ()
    return list(distinct.values()), tuple(map(dict(zip(distinct, itertools.count())).__getitem__, ids))


class Tensors:
    """The tensors in a call's surroundings, their gradients and the call's own arguments, and the slots of them all.

    Args:
        hidden: slots that the function has been seen to use, although no tensor in reach has them.
    """

    def __init__(self, in_reach: list[Tensor], arguments: list[Tensor], hidden: list[Slot]) -> None:
        given, repeats = _numbered(in_reach + arguments)
        is_leaf = tuple(map(_is_leaf, given))
        #: The tensors whose `grad` the step may read or set.
        self.owners: list[Tensor] = list(itertools.compress(given, is_leaf))
        self.grads: list[Tensor | None] = list(map(_grad, self.owners))
        has_grad = tuple([grad is not None for grad in self.grads])
        self.all: list[Tensor]
        self.all, shared_grads = _numbered([*given, *itertools.compress(self.grads, has_grad)])
        own_slots = list(map(_slot, map(Tensor.untyped_storage, self.all)))
        self.slots: list[Slot]
        self.slots, aliases = _numbered([*own_slots, *hidden, TOKEN])
        self.nodes = list(map(_node, self.slots))

        layouts, offsets = placements(self.all)
        #: By the index of a slot that only arguments use, where the first of those begins. So `data[i : i + 8]` has
        #: one key for every `i`.
        self.shifts: dict[int, int] = {}
        if sliced := {slot_of(x) for x in arguments if _is_part_of_its_storage(x)}:
            self._take_out_shifts(sliced, own_slots, offsets, set(map(id, arguments)).difference(map(id, in_reach)))
        self.key: tuple[Hashable, ...] = (
            (repeats, has_grad, shared_grads, aliases),
            (layouts, tuple(offsets), tuple(map(type, self.all))),
            (is_leaf, tuple(map(_requires_grad, self.all))),
            (tuple(map(Tensor.is_conj, arguments)), tuple(map(Tensor.is_neg, arguments))),
            (
                tuple(self.shifts),
                _bases(self.slots),
                tuple(map(_mark, self.slots)),
                tuple([node and node.op for node in self.nodes]),
            ),
        )

    def _take_out_shifts(self, sliced: set[Slot], own_slots: list[Slot], offsets: list[int], movable: set[int]) -> None:
        for slot in sorted(sliced, key=self.slots.index):
            sharing = [at for at, own in enumerate(own_slots) if own is slot]
            if all(id(self.all[at]) in movable and self.all[at].dtype == slot.layout.dtype for at in sharing):
                self.shifts[self.slots.index(slot)] = shift = min(offsets[at] for at in sharing)
                for at in sharing:
                    offsets[at] -= shift


def _is_part_of_its_storage(tensor: Tensor) -> bool:
    base = slot_of(tensor).layout
    return type(base) is Layout and not is_symbolic(tensor) and layout_of(tensor).nbytes < base.nbytes


def placements(tensors: Sequence[Tensor]) -> tuple[tuple[Hashable, ...], list[int]]:
    """The layout and the offset of each tensor."""
    try:
        layouts = tuple(map(LAYOUTS.get, zip(map(_shape, tensors), map(Tensor.stride, tensors), map(_dtype, tensors))))
        if None in layouts:
            layouts = tuple(map(layout_of, tensors))
        offsets: list[Any] = list(map(Tensor.storage_offset, tensors))
        if set(map(type, offsets)) <= {int}:
            return layouts, offsets
    except (TypeError, Symbolic):  # A SymInt has no hash.
        pass
    places = list(map(padded.place, tensors))
    return tuple(_with_real_sizes(view) for view, _ in places), _real([offset for _, offset in places])


def _bases(slots: Sequence[Slot]) -> tuple[Hashable, ...]:
    bases = tuple(map(_layout, slots))
    return tuple(map(_with_real_sizes, bases)) if Geometry in map(type, bases) else bases


def _with_real_sizes(layout: Layout | Geometry | None) -> Hashable:
    """Python may compute with a bounded size, so each real size has a recording of its own. All share one program."""
    if not isinstance(layout, Geometry):
        return layout
    return layout.padded, *_real(layout.shape), *_real(layout.stride)


def _real(sizes: Sequence[Dim]) -> list[int]:
    if not all(type(size) is int or on_host.is_known(size) for size in sizes):
        raise Obstacle("it is given a tensor whose size only the device knows", "Select inside the captured function.")
    return list(map(on_host.read, sizes))
