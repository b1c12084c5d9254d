"""Repeats a recording for a call."""

import itertools
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

from lazyxla import _torch_private
from lazyxla._containers import map_instances
from lazyxla._engine.engine import engine
from lazyxla._engine.node import Node, reserve_serials
from lazyxla._engine.replay import Replay
from lazyxla._frontend import storage
from lazyxla._frontend.slot import Slot, slot_of
from lazyxla._staging.capture.call import Call
from lazyxla._staging.capture.recording import Contents, Effects, History, Hole, NewTensor, Recording, Segment
from lazyxla._staging.capture.sources import Supply
from lazyxla._staging.python_state import put_in


def prepare(recording: Recording, call: Call) -> "Player | None":
    """None if the recording does not hold for this call."""
    supplies = [[source.prepare(call) for source in segment.sources] for segment in recording.segments]
    return None if None in itertools.chain(*supplies) else Player(recording, call, supplies)  # type: ignore[arg-type]


class Player:
    """One replay. `recording.py` describes its lists."""

    def __init__(self, recording: Recording, call: Call, supplies: list[list[Supply]]) -> None:
        self._recording, self._supplies = recording, supplies
        self._optimizers, self._cells = call.surroundings.optimizers, call.surroundings.on_device.cells
        self._owners, self._tensors, self._slots = call.tensors.owners, call.tensors.all, call.tensors.slots
        self._values: list[Any] = call.tensors.nodes
        call.tensors.grads.clear()

    def play(self) -> object:
        """Launches the step or leaves it pending, and gives its result."""
        *earlier, last = zip(self._recording.segments, self._supplies)
        for segment, supplies in earlier:
            with engine.lock:
                self._begin(segment, supplies).put_on_tape()
            assert segment.optimizer is not None
            optimizer = self._optimizers[segment.optimizer]
            # Not `optimizer.step()`: what a wrapper of that method does is in the segments.
            type(optimizer).step(optimizer)
            self._values += [slot.node for slot in self._slots]
        with engine.lock:
            replay = self._begin(*last)
            result = map_instances(
                self._recording.result, Hole.__instancecheck__, lambda hole: self._tensors[hole.tensor]
            )
            # The launch must see what the user's program holds, and nothing else.
            for held in self._values, self._slots, self._tensors:
                held.clear()
            if earlier:
                replay.put_on_tape()
            else:
                engine.launch_replay(replay)
        engine.keep_pace()
        return result

    def _begin(self, segment: Segment, supplies: Iterable[Supply]) -> Replay:
        values, serials = self._values, reserve_serials(len(segment.graph.ops))
        for supply in supplies:
            values += supply(serials)
        replay = Replay(segment.graph, list(map(values.__getitem__, segment.leaves)), serials, engine.tape)
        values += replay.outputs
        self._apply(segment.effects)
        return replay

    def _apply(self, effects: Effects) -> None:
        tensors, slots = self._tensors, self._slots
        for index, contents in effects.writes:
            self._fill(slots[index], contents)
        torch.autograd.graph.increment_version([tensors[index] for index in effects.written])
        for new in effects.new_tensors:
            tensors.append(self._make(new))
        for index, requires_grad in effects.requires_grad:
            tensors[index].requires_grad_(requires_grad)
        for index, grad in effects.grads:
            self._owners[index].grad = None if grad is None else tensors[grad]
        for index, tensor in effects.cells:
            put_in(self._cells[index], tensors[tensor])

    def _fill(self, slot: Slot, contents: Contents) -> None:
        value, layout, mark = contents
        node: Node | None = None if value is None else self._values[value]
        slot.node, slot.layout = node, layout
        if mark is not slot.mark:
            engine.marks.add(slot, mark.placement) if mark else engine.marks.remove(slot)

    def _make(self, new: NewTensor) -> Tensor:
        layout, offset, contents, history = new
        if isinstance(contents, int):
            tensor = _view_of(self._tensors[contents], new)
        else:
            tensor = storage.new_tensor(contents.layout, None)
            self._slots.append(slot_of(tensor))
            self._fill(self._slots[-1], contents)
            if layout is not contents.layout or offset:
                tensor = _view_of(tensor, new)
        if history is History.NONE:
            return tensor
        return tensor.requires_grad_() if history is History.LEAF else _with_spent_history(tensor)


def _view_of(other: Tensor, new: NewTensor) -> Tensor:
    tensor = _torch_private.create_empty_tensor((0,), new.layout.dtype)
    _torch_private.set_storage(tensor, other.untyped_storage(), new.offset, new.layout.shape, new.layout.stride)
    return tensor


class _Spent(torch.autograd.Function):
    """The history of a replayed result. Like the history of a loss after `backward`, it cannot be followed."""

    @staticmethod
    def forward(ctx: Any, anchor: Tensor, wrapped: list[Tensor]) -> Tensor:
        return wrapped[0]

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> None:
        raise RuntimeError(
            "Trying to backward through a result of a captured step. That step has run its own backward pass, and "
            "keeps no graph. Move this backward pass into the captured function."
        )


def _with_spent_history(tensor: Tensor) -> Tensor:
    with torch.enable_grad():
        result: Tensor = _Spent.apply(torch.empty((), device="cpu", requires_grad=True), [tensor])  # type: ignore[no-untyped-call]
    return result
