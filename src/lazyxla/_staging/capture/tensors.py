"""The device tensors that a call could use, numbered, with all about them that a recording depends on.

This runs on every call and over every weight, so it is written as columns, with C callables.
"""

import itertools
import operator
from collections.abc import Hashable, Iterable, Sequence
from operator import attrgetter
from typing import Any

import torch
from torch import Tensor

from lazyxla import _torch_private
from lazyxla._backend import platform
from lazyxla._engine.engine import engine
from lazyxla._engine.node import Node
from lazyxla._frontend import storage
from lazyxla._frontend.layout import LAYOUTS, Layout, Symbolic, contiguous, layout_of
from lazyxla._frontend.sizes import on_host, padded
from lazyxla._frontend.sizes.expr import Dim
from lazyxla._frontend.sizes.geometry import Geometry
from lazyxla._frontend.slot import Slot, slot_of
from lazyxla._staging.capture.obstacle import Obstacle

_shape, _dtype, _grad = attrgetter("shape"), attrgetter("dtype"), attrgetter("grad")
_is_leaf, _requires_grad = attrgetter("is_leaf"), attrgetter("requires_grad")
_node, _layout, _mark = attrgetter("node"), attrgetter("layout"), attrgetter("mark")

_SAMPLE = contiguous((1,), torch.float32)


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


class _Numbering:
    """Gives distinct objects their indices, which go on from those of an earlier numbering."""

    def __init__(self, earlier: "_Numbering | None") -> None:
        #: The objects that the earlier numbering lacks.
        self.new: list[Any] = []
        self._earlier: dict[int, int] = earlier._index if earlier else {}
        self._index: dict[int, int] = {}

    def add(self, items: Iterable[Any]) -> tuple[int, ...]:
        indices = []
        for item in items:
            if (index := self._earlier.get(id(item), self._index.get(id(item)))) is None:
                index = self._index[id(item)] = len(self._earlier) + len(self.new)
                self.new.append(item)
            indices.append(index)
        return tuple(indices)


def refuse_sparse(tensors: Iterable[Tensor | None]) -> None:
    if any(x is not None and x.layout != torch.strided for x in tensors):
        raise Obstacle("it keeps a sparse tensor, such as a gradient", "Make the table with sparse=False.")


class Census:
    """Some tensors and their gradients, numbered, with all about them that only a change in place can alter."""

    def __init__(self, given: list[Tensor], earlier: "Census | None" = None) -> None:
        self._given = given
        self._tensors: _Numbering = _Numbering(earlier._tensors if earlier else None)
        self._slots: _Numbering = _Numbering(earlier._slots if earlier else None)
        repeats = self._tensors.add(given)
        self.tensors: list[Tensor] = self._tensors.new
        is_leaf = tuple(map(_is_leaf, self.tensors))
        #: The tensors whose `grad` the step may read or set.
        self.owners = list(itertools.compress(self.tensors, is_leaf))
        self._grads = list(map(_grad, self.owners))
        refuse_sparse(self._grads)
        has_grad = tuple([grad is not None for grad in self._grads])
        grads = self._tensors.add(itertools.compress(self._grads, has_grad))
        #: By tensor, the index of its slot.
        self.aliases = self._slots.add(map(slot_of, self.tensors))
        self.slots: list[Slot] = self._slots.new
        self._layouts, self.offsets = placements(self.tensors)
        self._sharing = repeats, has_grad, grads, self.aliases
        self._autograd = is_leaf, tuple(map(_requires_grad, self.tensors))

    def key(self) -> tuple[Hashable, ...]:
        return self._sharing, (self._layouts, tuple(self.offsets), tuple(map(type, self.tensors))), self._autograd


class StateCensus(Census):
    """That of a step's surroundings, which is large and seldom changes."""

    def __init__(self, in_reach: list[Tensor]) -> None:
        #: A gradient that only its owner refers to, as a yardstick for the others. It is the last of the tensors.
        self._sample_owner = storage.new_tensor(_SAMPLE, None)
        self._sample_owner.grad = storage.new_tensor(_SAMPLE, None)
        super().__init__([*in_reach, self._sample_owner])
        self.fixed_key = tuple(map(_Hashed, self.key()))
        #: None if a tensor has a dynamic size. Such a census serves only one call.
        self._is_alike: _torch_private.TensorTest | None = None
        if all(type(layout) is Layout for layout in self._layouts):
            self._is_alike = _torch_private.like_tensors_test(self.tensors)
            self._addresses = list(map(Tensor.data_ptr, self.tensors))
            self._empty_namespaces = list(itertools.filterfalse(None, map(vars, self.tensors)))

    def still_holds_for(self, given: list[Tensor]) -> bool:
        """Whether a new census of these tensors would be the same."""
        return (
            self._is_alike is not None
            and all(map(operator.is_, given, self._given))
            and self._is_alike(self.tensors)
            and not any(self._empty_namespaces)
            and all(map(operator.is_, map(_grad, self.owners), self._grads))
            and list(map(Tensor.data_ptr, self.tensors)) == self._addresses
        )


class _Hashed:
    """A large tuple that is hashed only once."""

    def __init__(self, value: Hashable) -> None:
        self._value, self._hash = value, hash(value)

    def __hash__(self) -> int:
        return self._hash

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Hashed) and self._value == other._value


class Tensors:
    """The tensors in a call's surroundings, the call's own arguments, their gradients, and the slots of them all.

    Args:
        hidden: slots that the function has been seen to use, although no tensor in reach has them.
    """

    def __init__(self, state: StateCensus, arguments: list[Tensor], hidden: list[Slot]) -> None:
        own = Census(arguments, state)
        self.all, self.owners = state.tensors + own.tensors, state.owners + own.owners
        self._sample = len(state.tensors) - 1
        also_hidden = own._slots.add(hidden)
        self.slots: list[Slot] = [*state.slots, *own.slots, TOKEN]
        self.nodes = list(map(_node, self.slots))
        #: By the index of a slot that only arguments use, where the first of those begins. So `data[i : i + 8]` has
        #: one key for every `i`.
        self.shifts: dict[int, int] = {}
        for slot, tensor in zip(own.aliases, own.tensors):
            if slot >= len(state.slots) and slot not in self.shifts and _is_part_of_its_storage(tensor):
                self._take_out_shift(slot, own)
        flags = tuple([tuple(map(flag, arguments)) for flag in (Tensor.is_conj, Tensor.is_neg, Tensor.is_inference)])
        self.key: tuple[Hashable, ...] = (
            *zip(state.fixed_key, own.key()),
            (tuple(self.shifts), also_hidden, flags, _bases(self.slots), *_placements_on_devices(self)),
        )

    def _take_out_shift(self, slot: int, own: Census) -> None:
        sharing = [at for at, index in enumerate(own.aliases) if index == slot]
        if all(own.tensors[at].dtype == self.slots[slot].layout.dtype for at in sharing):
            self.shifts[slot] = shift = min(own.offsets[at] for at in sharing)
            for at in sharing:
                own.offsets[at] -= shift

    def are_private_grads(self, indices: Sequence[int]) -> bool:
        """Whether nothing but their owners can see these gradients, neither through a view nor through a storage."""
        grads = list(map(self.all.__getitem__, (*indices, self._sample)))
        return all(len(set(counts)) == 1 for counts in _torch_private.count_references(grads))


def _placements_on_devices(tensors: Tensors) -> tuple[Hashable, ...]:
    """Which slots have a value, and under SPMD how each is divided."""
    if platform.is_spmd():
        return tuple(map(_mark, tensors.slots)), tuple([node and node.op for node in tensors.nodes])
    return (bytes(map(operator.not_, tensors.nodes)),)


def _is_part_of_its_storage(tensor: Tensor) -> bool:
    base = slot_of(tensor).layout
    return type(base) is Layout and not _torch_private.is_symbolic(tensor) and layout_of(tensor).nbytes < base.nbytes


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
