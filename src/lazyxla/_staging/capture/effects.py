"""Follows what a watched step does to tensors, and to the places that hold them."""

import operator
from collections.abc import Hashable, Iterable, Sequence
from typing import NamedTuple

from torch import Tensor

from lazyxla import _torch_private
from lazyxla._engine.node import Node
from lazyxla._frontend.backward import leaves_behind
from lazyxla._frontend.layout import Layout, layout_of
from lazyxla._frontend.sizes import padded
from lazyxla._frontend.slot import Slot, slot_of
from lazyxla._staging.capture.call import Call
from lazyxla._staging.capture.obstacle import Obstacle
from lazyxla._staging.capture.recording import Contents, Effects, History, NewTensor
from lazyxla._staging.capture.segmenting import Values
from lazyxla._staging.capture.tensors import placements, refuse_sparse
from lazyxla._staging.python_state import can_put_in


class _State(NamedTuple):
    """The lists of a recording at one moment. It holds no node, since that would make the node an output."""

    #: By slot: the serial number of its node, its layout and its mark.
    contents: list[tuple[int | None, object, object]]
    #: By tensor.
    versions: list[int]
    requires_grad: list[bool]
    fixed: list[Hashable]
    #: By owner, and by cell.
    grads: list[Tensor | None]
    cells: Sequence[Tensor]


class Ledger:
    """The tensors and slots that a replay will have at the same point, and their state when the segment began."""

    def __init__(self, call: Call) -> None:
        self._call = call
        self.tensors, self.slots = list(call.tensors.all), list(call.tensors.slots)
        self._index = {id(tensor): index for index, tensor in enumerate(self.tensors)}
        self._first = self._before = self._state(call.in_reach)

    def _state(self, cells: Sequence[Tensor]) -> _State:
        tensors = self.tensors
        return _State(
            [(slot.node.serial if slot.node else None, slot.layout, slot.mark) for slot in self.slots],
            list(map(_torch_private.version_of, tensors)),
            [tensor.requires_grad for tensor in tensors],
            self._fixed(),
            [owner.grad if owner.is_leaf else None for owner in self._call.tensors.owners],
            cells,
        )

    def _fixed(self) -> list[Hashable]:
        return [(slot_of(x), x.is_leaf, *place) for x, *place in zip(self.tensors, *placements(self.tensors))]

    def refuse_new_storages(self) -> None:
        if self._fixed() != self._before.fixed:
            remedy = "Write with `copy_` under `no_grad`, rather than assign to `data`."
            raise Obstacle("it gives a tensor another shape, storage or history", remedy)

    def index_of(self, tensor: Tensor) -> int | None:
        return self._index.get(id(tensor))

    def gives_out_an_unused_history(self) -> bool:
        """Whether a new tensor comes only from weights that the step did not train, as a generator's sample may."""
        tensors = self._call.tensors
        written = {self.slots[at] for at in _changed(self._first.contents, self._before.contents)}
        trained = {
            id(owner)
            for owner, old, new in zip(tensors.owners, self._first.grads, self._before.grads)
            if owner.requires_grad
            and (old is not new or slot_of(owner) in written or (new is not None and slot_of(new) in written))
        }
        tracked = [x for x in self.tensors[len(tensors.all) :] if x.grad_fn]
        return bool(trained) and any(trained.isdisjoint(map(id, leaves_behind([x]))) for x in tracked)

    def after_optimizer(self, cells: Sequence[Tensor]) -> None:
        """The next segment begins. A replay keeps its lists across an optimizer, so that may only have written."""
        before, now = self._before, self._state(cells)
        is_resized = any(old[1] is not new[1] for old, new in zip(before.contents, now.contents))
        if (
            is_resized
            or before.fixed != now.fixed
            or _replaced(before.grads, now.grads)
            or _replaced(before.cells, cells)
        ):
            # It may do so only in some steps, as Lookahead does. Replays have followed it there, or have raised.
            reason = "its optimizer replaces tensors, rather than write into them"
            raise Obstacle(reason, "Use `p.copy_(new)` there.", may_be_chance=True)
        self._before = now

    def new_tensors(self, cells: Sequence[Tensor], results: Iterable[Tensor]) -> list[Tensor]:
        """Those that are now gradients, in cells or results, and have no index yet."""
        grads = [owner.grad for owner in self._call.tensors.owners if owner.is_leaf]
        found = {id(x): x for x in (*grads, *cells, *results) if x is not None and id(x) not in self._index}
        refuse_sparse(found.values())
        return list(found.values())

    def nodes(self, new_tensors: Iterable[Tensor]) -> list[Node]:
        """The values of all slots, those of the new tensors included."""
        return [slot.node for slot in (*self.slots, *map(slot_of, new_tensors)) if slot.node is not None]

    def close(self, cells: Sequence[Tensor], new_tensors: Sequence[Tensor], values: Values) -> Effects:
        """All that has changed since the segment began. The new tensors get their indices."""
        before, now = self._before, self._state(cells)
        writes = []
        for index in _changed(before.contents, now.contents):
            old, new = before.contents[index][1], self.slots[index].layout
            if old is not new and not (type(old) is type(new) is Layout and old.nbytes == new.nbytes):
                raise Obstacle("it resizes a storage")
            writes.append((index, _contents(self.slots[index], values)))
        on_slot = {slot_of(tensor): index for index, tensor in enumerate(self.tensors)}
        made = tuple([self._add(tensor, values, on_slot) for tensor in new_tensors])
        rebound = _replaced(before.cells, cells)
        if not all(can_put_in(self._call.surroundings.on_device.cells[at]) for at in rebound):
            raise Obstacle("it keeps a tensor in an attribute of a class")
        grads = [
            (at, None if (x := now.grads[at]) is None else self._index[id(x)])
            for at in _replaced(before.grads, now.grads)
        ]
        self._before = self._state(cells)
        return Effects(
            tuple(writes),
            tuple(_changed(before.versions, now.versions)),
            made,
            tuple([(at, now.requires_grad[at]) for at in _changed(before.requires_grad, now.requires_grad)]),
            tuple(grads),
            tuple([(at, self._index[id(cells[at])]) for at in rebound]),
        )

    def _add(self, tensor: Tensor, values: Values, on_slot: dict[Slot, int]) -> NewTensor:
        slot = slot_of(tensor)
        if padded.is_dynamic(tensor):
            raise Obstacle("it gives out a tensor with a bounded size", "Give out a result of fixed size.")
        is_hidden = slot not in on_slot and slot in self._call.tensors.slots
        if is_hidden or type(tensor) is not Tensor or tensor.is_conj() or tensor.is_neg():
            raise Obstacle(
                "it gives out a new parameter, subclass or conjugate view, or a view of a tensor out of its reach"
            )
        memory: Contents | int | None = on_slot.get(slot)
        if memory is None:
            memory, on_slot[slot] = _contents(slot, values), len(self.tensors)
            self.slots.append(slot)
        self._index[id(tensor)] = len(self.tensors)
        self.tensors.append(tensor)
        return NewTensor(layout_of(tensor), int(tensor.storage_offset()), memory, _history_of(tensor))


def _history_of(tensor: Tensor) -> History:
    if tensor.requires_grad:
        return History.SPENT if tensor.grad_fn else History.LEAF
    return History.INFERENCE if tensor.is_inference() else History.NONE


def _contents(slot: Slot, values: Values) -> Contents:
    if slot.layout is not None and type(slot.layout) is not Layout:
        raise Obstacle("it writes to a tensor with a bounded size", "Use the op that gives a new tensor.")
    return Contents(values[slot.node] if slot.node else None, slot.layout, slot.mark)


def _changed(before: Sequence[object], now: Sequence[object]) -> list[int]:
    return [at for at, differs in enumerate(map(operator.ne, before, now)) if differs]


def _replaced(before: Sequence[object], now: Sequence[object]) -> list[int]:
    return [at for at, differs in enumerate(map(operator.is_not, before, now)) if differs]
