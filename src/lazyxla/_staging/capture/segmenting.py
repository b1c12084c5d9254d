"""Turns the pending nodes of a watched step into segments, by finding out where each leaf came from."""

import hashlib
from collections.abc import Hashable, Iterable, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from lazyxla._diagnostics.places import Place
from lazyxla._engine import random_stream
from lazyxla._engine.engine import engine
from lazyxla._engine.node import Buffer, Node, next_serial
from lazyxla._frontend import scalars
from lazyxla._frontend.layout import Layout
from lazyxla._frontend.optimizers import fused
from lazyxla._ir.graph import Graph, Writes
from lazyxla._ir.window import Window
from lazyxla._staging.capture.call import Call
from lazyxla._staging.capture.obstacle import Obstacle, has_other_threads
from lazyxla._staging.capture.sources import (
    Constants,
    Hyperparameters,
    Offsets,
    SameShift,
    Seeds,
    Source,
    Upload,
    View,
)

#: More draws than this between two states mean that the stream was given another seed.
_MOST_DRAWS = 1 << 24
_SETS_A_SEED = "it sets a seed, or draws from a generator that is out of its reach"


class FusedStep(NamedTuple):
    """An optimizer's step that is part of a segment."""

    optimizer: int
    members: fused.Members
    prediction: fused.Prediction
    serials: range


class OutOfReach(Obstacle):
    """The step uses or leaves tensors that its surroundings do not show. Their nodes may lead to their slots."""

    def __init__(self, nodes: Sequence[Node], place: Place | None) -> None:
        reason = "it uses or keeps a tensor that is neither among its arguments, its results nor the state in its reach"
        remedy = "Pass that tensor as an argument. Detach a result that has no backward pass."
        super().__init__(reason, remedy, place, may_be_chance=has_other_threads())
        self.nodes = nodes


class Values:
    """Numbers the nodes as a replay's list of values will have them. It holds no node."""

    def __init__(self, first: Iterable[Node | None]) -> None:
        self._index: dict[int, int] = {}
        self._length = 0
        self.extend(first)

    def extend(self, nodes: Iterable[Node | None]) -> None:
        for node in nodes:
            if node is not None:
                self._index[node.serial] = self._length
            self._length += 1

    def __len__(self) -> int:
        return self._length

    def __contains__(self, node: Node) -> bool:
        return node.serial in self._index

    def __getitem__(self, node: Node) -> int:
        return self._index[node.serial]


class Stretch:
    """The part of a step that is being recorded now."""

    def __init__(self, call: Call, earlier: "Stretch | None" = None) -> None:
        self.start = next_serial()
        self.fused_steps: list[FusedStep] = []
        self._states = [stream.state for stream in call.streams]
        #: By stream, the draws of this stretch, once it has ended.
        self.totals: list[int] = []
        #: By stream, the draws of earlier stretches, which a checkpoint's second pass goes back to. They count only
        #: as far back as no optimizer has drawn, since an optimizer may draw more on another call.
        self.behind = [0] * len(self._states)
        for stream, state in enumerate(self._states):
            if earlier and earlier.draws_to(stream, state) == earlier.totals[stream]:
                self.behind[stream] = earlier.behind[stream] + earlier.totals[stream]

    def draws_to(self, stream: int, state: int) -> int:
        """Negative for a state that lies `behind`."""
        back = random_stream.draws_between(state, self._states[stream])
        return -back if back < self.behind[stream] else random_stream.draws_between(self._states[stream], state)


class Cutout:
    """A stretch as a graph. For a whole step that is the graph of its plain launch, so both share a program.

    Args:
        kept: the nodes that the stretch leaves in slots. One that it did not compute needs a source too.
    """

    def __init__(self, stretch: Stretch, kept: Iterable[Node]) -> None:
        self._stretch = stretch
        cut = engine.look_at()
        is_held = {node.serial for node, held in zip(cut.nodes, cut.held) if held}
        self.body = [node for node in cut.pending if node.serial > stretch.start]
        writes = [node for node in self.body if node.replaces is not None]
        inputs = [source for node in self.body for source in node.inputs]
        replaced = [node.replaces for node in writes if node.replaces is not None]
        computed = set(self.body)
        self.leaves = [node for node in dict.fromkeys([*inputs, *replaced]) if node not in computed]
        self.outputs = [node for node in self.body if node.serial in is_held and node.op.has_one_result]
        self._needed = [node for node in dict.fromkeys([*self.leaves, *kept]) if node not in computed]

        self._position = position = {node: at for at, node in enumerate([*self.leaves, *self.body])}
        ops = [node.op.leaf_op if node.result is None else node.op for node in self.leaves]
        flags = tuple(node.writes_state for node in writes)
        written = Writes(tuple(map(position.__getitem__, writes)), tuple(map(position.__getitem__, replaced)), flags)
        edges, outputs = (tuple(map(position.__getitem__, nodes)) for nodes in (inputs, self.outputs))
        self.graph = Graph((*ops, *(node.op for node in self.body)), edges, outputs, written)

        own = {node: engine.tape.places.get(node) for node in self.body}
        self._places = {source: own[node] for node in reversed(self.body) for source in node.inputs} | own

    def places(self) -> tuple[Place | None, ...]:
        return tuple(map(self._places.get, self._position))

    def sources(
        self, call: Call, values: Values, uploads: Mapping[int, Upload], shifted: Mapping[int, Node | None]
    ) -> list[Source]:
        """Finds a source for each leaf that is not among the values yet, and adds those leaves to the values.

        Args:
            shifted: for each slot of a sliced argument its node, or None if the step does more than read the slice.
        """
        found: list[tuple[Source, Sequence[Node]]] = []
        new = [node for node in self._needed if node not in values]
        found += [(uploads[node.serial], [node]) for node in new if node.serial in uploads]
        found += self._seeds(call, [node for node in new if node.op is scalars.SEED])
        found += [self._hyperparameters(step, new) for step in self._stretch.fused_steps]
        found += [self._offsets(call, slot, node) for slot, node in shifted.items()]
        live = {node for _, nodes in found for node in nodes}
        constants = tuple(node for node in new if node not in live)
        if strangers := [node for node in constants if not self._is_made_from_python(node)]:
            raise OutOfReach(strangers, self._places.get(strangers[0]))
        found.append(
            (Constants(tuple(map(_value_of, constants)), constants, tuple(map(self._places.get, constants))), constants)
        )
        for _, nodes in found:
            values.extend(nodes)
        return [source for source, _ in found]

    def _is_made_from_python(self, node: Node) -> bool:
        result = node.result
        if not isinstance(result, Buffer):
            return result is not None
        return node.serial > self._stretch.start and result.run is None and not result.is_shared

    def _seeds(self, call: Call, seeds: list[Node]) -> list[tuple[Source, Sequence[Node]]]:
        totals = [self._stretch.draws_to(index, stream.state) for index, stream in enumerate(call.streams)]
        self._stretch.totals = totals
        draws: list[dict[Node, int]] = [{} for _ in totals]
        # A traced function takes the default stream's state as it is, even if nothing has drawn from that stream.
        of_traces = {source for node in self.body if _has_subgraph(node.op.args) for source in node.inputs}
        for node in seeds:
            state = random_stream.state_of(int(node.number.real))
            is_first_state = node in of_traces and self._stretch.draws_to(0, state) == 0
            stream, draw = (0, 0) if is_first_state else self._origin(state, totals)
            draws[stream][node] = draw
        if max(totals) >= _MOST_DRAWS:
            raise Obstacle(_SETS_A_SEED)
        used = [(stream, own) for stream, own in enumerate(draws) if own or totals[stream]]
        return [(Seeds(stream, tuple(own.values()), totals[stream]), list(own)) for stream, own in used]

    def _origin(self, state: int, totals: Sequence[int]) -> tuple[int, int]:
        """The stream that passed through this state, and at which draw. `fork_rng` may have taken it back since."""
        draws = [(stream, self._stretch.draws_to(stream, state)) for stream in range(len(totals))]
        found = [
            (stream, draw)
            for stream, draw in draws
            if draw <= totals[stream] and (totals[stream] or self._stretch.behind[stream])
        ]
        # A stream that stands still proves nothing: the step may seed a generator with the seed of the whole program.
        found = found or [(stream, draw) for stream, draw in draws if 0 < draw < _MOST_DRAWS and totals[stream]]
        if len(found) > 1:
            raise Obstacle("it draws from two generators that are in the same state", "Give them different seeds.")
        if not found:
            raise Obstacle(_SETS_A_SEED)
        return found[0]

    def _hyperparameters(self, step: FusedStep, new: Sequence[Node]) -> tuple[Source, Sequence[Node]]:
        numbers = [node for node in new if node.serial in step.serials and node.op is scalars.ARGUMENT[float]]
        numbers.sort(key=lambda node: node.serial)
        if [node.number for node in numbers] != step.prediction.numbers:
            raise Obstacle("its optimizer did not take the expected form", may_be_chance=True)
        own = [self._position[node] for node in self.body if node.serial in step.serials] or [0]
        return Hyperparameters(step.optimizer, step.members, step.prediction.form, range(own[0], own[-1] + 1)), numbers

    def _offsets(self, call: Call, slot: int, whole: Node | None) -> tuple[Source, Sequence[Node]]:
        shift, base = call.tensors.shifts.get(slot, 0), call.tensors.slots[slot].layout
        readers = [node for node in self.body if whole in node.sources]
        if whole is None or not all(node.op.name == "xla::view" and len(node.inputs) == 2 for node in readers):
            return SameShift(slot, shift), ()
        offsets, views = [node.inputs[1] for node in readers], []
        for reader, offset in zip(readers, offsets):
            window = reader.op.args[2]
            assert isinstance(window, Window)
            views.append(View(window, int(offset.number.real) - shift))
        assert isinstance(base, Layout)
        return Offsets(slot, base, tuple(views)), offsets


def _has_subgraph(argument: object) -> bool:
    return type(argument) is Graph or (type(argument) is tuple and any(map(_has_subgraph, argument)))


def _value_of(node: Node) -> Hashable:
    if isinstance(node.result, Buffer):
        return hashlib.blake2b(np.asarray(node.result.get()).tobytes()).digest()
    return repr(node.result)
