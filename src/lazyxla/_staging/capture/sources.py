"""The leaves of a recording that are no storage's value. Each source gives them anew for a call.

`prepare` changes nothing, and gives None if the source does not hold for the call. All sources are asked before the
first is used, so that the Python can still run in the replay's place.
"""

import functools
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple, Protocol

from lazyxla._diagnostics.places import Place
from lazyxla._engine import transfer
from lazyxla._engine.node import Node
from lazyxla._frontend import scalars
from lazyxla._frontend.layout import Layout
from lazyxla._frontend.optimizers import fused, history
from lazyxla._ir.op import Op
from lazyxla._ir.window import Window, find_window
from lazyxla._staging.capture.call import Call
from lazyxla._staging.python_state import contents_of
from lazyxla._tables import TABLE_LIMIT

#: Gives the nodes. It gets the serial numbers of the graph's positions.
Supply = Callable[[range], Sequence[Node]]


class Source(Protocol):
    def prepare(self, call: Call) -> Supply | None: ...


@dataclass(frozen=True)
class Constants:
    """Python numbers and uploads that were the same in every run."""

    values: tuple[Hashable, ...]
    nodes: tuple[Node, ...] = field(compare=False)
    #: The line that first used each.
    places: tuple[Place | None, ...] = field(compare=False)

    def prepare(self, call: Call) -> Supply:
        return lambda serials: self.nodes


@dataclass(frozen=True)
class Seeds:
    """The seeds that some random ops take from one of the call's streams, which moves on by `total` draws."""

    stream: int
    draws: tuple[int, ...]
    total: int

    def prepare(self, call: Call) -> Supply:
        stream = call.streams[self.stream]
        return lambda serials: [Node(scalars.SEED, (), seed) for seed in stream.draw_some(self.draws, self.total)]


@dataclass(frozen=True)
class Upload:
    """One of the call's CPU tensors, which the step moves to the device."""

    tensor: int
    op: Op

    def prepare(self, call: Call) -> Supply:
        return lambda serials: [transfer.upload(call.on_host[self.tensor], self.op)]


@dataclass(frozen=True)
class SameOnHost:
    """Gives no leaf. The step computes with one of the call's CPU tensors, which must have these contents."""

    tensor: int
    contents: Hashable

    def prepare(self, call: Call) -> Supply | None:
        return _nothing if contents_of(call.on_host[self.tensor]) == self.contents else None


class View(NamedTuple):
    window: Window
    #: Where it begins, less the shift of its storage.
    offset: int


@dataclass(frozen=True)
class Offsets:
    """Where the views of an argument begin, when that argument is itself a slice that moves along its storage."""

    slot: int
    base: Layout
    views: tuple[View, ...]

    def prepare(self, call: Call) -> Supply | None:
        shift = call.tensors.shifts.get(self.slot, 0)
        if not all(_serves(view.window, self.base, shift + view.offset) for view in self.views):
            return None
        return lambda serials: [scalars.number(shift + view.offset, scalars.INDEX) for view in self.views]


@functools.lru_cache(TABLE_LIMIT)
def _serves(window: Window, base: Layout, offset: int) -> bool:
    return find_window(base, window, offset) == window


@dataclass(frozen=True)
class SameShift:
    """Gives no leaf. The step does more with a sliced argument than read it, so the slice must not move."""

    slot: int
    shift: int

    def prepare(self, call: Call) -> Supply | None:
        return _nothing if call.tensors.shifts.get(self.slot, 0) == self.shift else None


@dataclass(frozen=True)
class Hyperparameters:
    """The numbers of a fused optimizer's step. Taking them counts the step, as the optimizer would."""

    optimizer: int
    members: fused.Members
    form: Hashable
    #: The positions of the step's ops in the graph.
    positions: range

    def prepare(self, call: Call) -> Supply | None:
        optimizer = call.surroundings.optimizers[self.optimizer]
        history.catch_up(optimizer)
        prediction = fused.predict(optimizer, self.members)
        if prediction is None or prediction.form != self.form:
            return None

        def supply(serials: range) -> list[Node]:
            history.before_replayed_step(optimizer, prediction, serials[self.positions.start : self.positions.stop])
            fused.advance(prediction.counts)
            return list(map(scalars.number, prediction.numbers))

        return supply


def _nothing(serials: range) -> Sequence[Node]:
    return ()
