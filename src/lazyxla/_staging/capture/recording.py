"""What one run of a step did, in terms that hold for every call with the same key.

A recording holds none of the user's tensors. It refers to things by their index in four lists, which each replay
builds in the same order:

| list    | begins as                      | grows by                                                                |
| values  | the node of each slot          | a segment's sources and outputs, and all slots again after an optimizer |
| tensors | `Tensors.all`                  | a segment's new tensors                                                 |
| slots   | `Tensors.slots`                | the storages of those                                                   |
| cells   | `Surroundings.on_device.cells` |                                                                         |
"""

import enum
from collections.abc import Hashable
from dataclasses import dataclass, field
from typing import NamedTuple

from lazyxla._diagnostics.places import Place
from lazyxla._engine.placing import Mark
from lazyxla._frontend.layout import Layout
from lazyxla._ir.graph import Graph
from lazyxla._staging.capture.sources import Source


class History(enum.Enum):
    """What autograd knows of a new tensor."""

    NONE = enum.auto()
    #: It was made in inference mode.
    INFERENCE = enum.auto()
    LEAF = enum.auto()
    #: It was computed from parameters, as a loss is, and the step has run the backward pass itself.
    SPENT = enum.auto()


class Contents(NamedTuple):
    """What a slot holds."""

    value: int | None
    layout: Layout
    mark: Mark | None


class NewTensor(NamedTuple):
    layout: Layout
    offset: int
    #: The contents of a new storage, or the index of a tensor whose storage this one shares.
    storage: Contents | int
    history: History


class Effects(NamedTuple):
    """What a part of a step leaves behind in Python's objects. Most entries pair an index with what it gets."""

    #: By slot.
    writes: tuple[tuple[int, Contents], ...]
    #: The tensors whose version counters move on.
    written: tuple[int, ...]
    #: None keeps the index of a tensor that need not be made.
    new_tensors: tuple[NewTensor | None, ...]
    #: By tensor.
    requires_grad: tuple[tuple[int, bool], ...]
    #: By `Tensors.owners`, and by cell, the tensor that it is set to.
    grads: tuple[tuple[int, int | None], ...]
    cells: tuple[tuple[int, int], ...]


@dataclass(frozen=True)
class Segment:
    """A step up to its end, or up to an optimizer whose Python must run on every call."""

    sources: tuple[Source, ...]
    #: The value of each of the graph's leaves.
    leaves: tuple[int, ...]
    graph: Graph
    #: The value of the graph's first output. The others follow.
    first_output: int
    effects: Effects
    #: The index of that optimizer.
    optimizer: int | None
    #: By position, the line that recorded the op or first used the leaf.
    places: tuple[Place | None, ...] = field(compare=False)


@dataclass(frozen=True)
class Hole:
    """Stands for a tensor in the result."""

    tensor: int


@dataclass(frozen=True)
class Recording:
    segments: tuple[Segment, ...]
    #: The step's result with holes, and a form of that which compares.
    result: object = field(compare=False)
    result_key: Hashable
    result_tensors: tuple[int | None, ...]
