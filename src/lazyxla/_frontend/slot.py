"""The lazy state of a storage.

A tensor on the device is a plain tensor with its own sizes, strides and offset, over a storage that has no memory.
That storage has a `Slot`, which points at the node with the value of all of its bytes. Reading a tensor takes a view of
that node, and writing one points the slot at a new node. Nothing else is needed for aliasing.
"""

import weakref
from dataclasses import dataclass, field

from torch import Tensor, UntypedStorage

from lazyxla._engine.node import Node
from lazyxla._engine.placing import Mark
from lazyxla._frontend.layout import Layout
from lazyxla._frontend.sizes.expr import Symbol
from lazyxla._frontend.sizes.geometry import Geometry


@dataclass(slots=True)
class Counts:
    """What has been counted in one value of a storage, so that all selections by one mask share their size."""

    value: weakref.ref[Node]
    #: The latest view whose true elements were counted lazily, with that count.
    lazy: tuple[object, Symbol] | None = None
    #: The integers that were read, by what was measured through which view.
    read: dict[object, list[int]] = field(default_factory=dict)


class Slot:
    """The value of a storage: a node, and the dense layout in which the node's elements lie in the storage.

    The two change together, through `storage.repoint`. Other threads read them without the lock, in one statement with
    no call in it, which Python does not interrupt.
    """

    __slots__ = ("__weakref__", "layout", "mark", "node", "nonzero_count")

    #: None while the values are unspecified, as those of `torch.empty` are. They read as zeros.
    node: Node | None
    layout: Layout | Geometry
    mark: Mark | None
    nonzero_count: Counts | None


def slot_of(owner: Tensor | UntypedStorage) -> Slot:
    """The slot of a storage on the device, or of a tensor's. Raises `AttributeError` for any other."""
    memory = owner.untyped_storage() if isinstance(owner, Tensor) else owner
    slot: Slot = memory._xla  # type: ignore[attr-defined]
    return slot


def counts_of(tensor: Tensor, node: Node) -> Counts:
    """The counts for `node`, the value of the tensor's storage. Those for an earlier value are forgotten."""
    slot = slot_of(tensor)
    counts = slot.nonzero_count
    if counts is None or counts.value() is not node:
        counts = slot.nonzero_count = Counts(weakref.ref(node))
    return counts


def attach(memory: UntypedStorage, node: Node | None, layout: Layout | Geometry) -> None:
    """Gives a new storage its slot. PyTorch keeps a storage's Python object, and so its attributes, while it lives."""
    slot = Slot()  # An `__init__` measurably slows the recording of every op.
    slot.node, slot.layout = node, layout
    slot.mark = slot.nonzero_count = None
    memory._xla = slot  # type: ignore[attr-defined]
