"""Repeats a recording for a call."""

import itertools
import operator
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from lazyxla import _torch_private
from lazyxla._containers import map_instances
from lazyxla._engine.engine import engine
from lazyxla._engine.node import reserve_serials
from lazyxla._engine.replay import Rerun, record_again
from lazyxla._errors import CaptureError
from lazyxla._frontend import storage
from lazyxla._frontend.layout import layout_of
from lazyxla._frontend.slot import Slot, slot_of
from lazyxla._staging.capture.call import Call
from lazyxla._staging.capture.in_place import InPlace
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
        self._recording, self._call, self._supplies = recording, call, supplies
        self._tensors: list[Any] = call.tensors.all
        self._slots = call.tensors.slots
        self._values: list[Any] = call.tensors.nodes

    def play(self, in_place: InPlace | None) -> object:
        """Launches the step or leaves it pending, and gives its result."""
        for segment, supplies in zip(self._recording.segments, self._supplies):
            with engine.lock:
                serials = reserve_serials(len(segment.graph.ops))
                for supply in supplies:
                    self._values += supply(serials)
                if not (in_place and self._launch(segment, in_place, serials)):
                    self._record(segment, serials)
            if segment.optimizer is not None:
                self._step(self._call.surroundings.optimizers[segment.optimizer])
        engine.keep_pace()
        return map_instances(self._recording.result, Hole.__instancecheck__, lambda hole: self._tensors[hole.tensor])

    def _step(self, optimizer: Optimizer) -> None:
        """Runs the optimizer's Python, which in some steps may give a parameter a new storage."""
        owners = self._call.tensors.owners
        storages = list(map(Tensor.untyped_storage, owners))
        # Not `optimizer.step()`: what a wrapper of that method does is in the segments.
        type(optimizer).step(optimizer)
        has_moved = map(operator.is_not, storages, map(Tensor.untyped_storage, owners))
        for owner, before in itertools.compress(zip(owners, storages), has_moved):
            self._follow(owner, slot_of(before))
        self._values += [slot.node for slot in self._slots]

    def _follow(self, owner: Tensor, old: Slot) -> None:
        new = slot_of(owner)
        if old.layout is new.layout is layout_of(owner):
            self._slots[self._slots.index(old)] = new
        elif any(segment.graph.ops for segment in self._recording.segments[1:]):
            raise CaptureError(
                "The optimizer of a captured step has given a parameter a storage of another layout, so the rest of "
                "the step cannot be replayed, and has not run. Use `p.copy_(new)` in the optimizer."
            )

    def _record(self, segment: Segment, serials: range) -> None:
        self._call.surroundings.census = None  # It would keep the tensors that the step replaces.
        self._values += record_again(segment.graph, map(self._values.__getitem__, segment.leaves), serials, engine.tape)
        self._apply(segment.effects)

    def _launch(self, segment: Segment, plan: InPlace, serials: range) -> bool:
        values = self._values
        if engine.tape or (plan.grads and not self._call.tensors.are_private_grads(plan.grads)):
            return False  # With anything on the tape, another thread may have made a leaf pending.
        leaves, replaced = (list(map(values.__getitem__, indices)) for indices in (segment.leaves, plan.slots))
        rerun = Rerun(plan.routing, leaves, replaced, serials)
        if not engine.launch_again(rerun):
            return False
        values += [None] * len(segment.graph.outputs)
        for index, node in zip(plan.other_values, rerun.new_nodes):
            values[index] = node
        self._apply(plan.effects)
        if plan.effects.grads or plan.effects.cells:
            self._call.surroundings.census = None
        if rerun.has_failed:
            engine.raise_unreported()
        return True

    def _apply(self, effects: Effects) -> None:
        tensors, owners = self._tensors, self._call.tensors.owners
        for index, contents in effects.writes:
            self._fill(self._slots[index], contents)
        if effects.written:
            torch.autograd.graph.increment_version(list(map(tensors.__getitem__, effects.written)))
        for new in effects.new_tensors:
            tensors.append(new and self._make(new))
        for index, requires_grad in effects.requires_grad:
            tensors[index].requires_grad_(requires_grad)
        for index, grad in effects.grads:
            owners[index].grad = None if grad is None else tensors[grad]
        for index, tensor in effects.cells:
            put_in(self._call.surroundings.on_device.cells[index], tensors[tensor])

    def _fill(self, slot: Slot, contents: Contents) -> None:
        value, layout, mark = contents
        slot.node, slot.layout = None if value is None else self._values[value], layout
        if mark and mark != slot.mark:
            engine.marks.add(slot, mark.placement)
        elif slot.mark and not mark:
            engine.marks.remove(slot)

    def _make(self, new: NewTensor) -> Tensor:
        if new.history is History.INFERENCE and not torch.is_inference_mode_enabled():
            with torch.inference_mode():
                return self._make_without_history(new)
        tensor = self._make_without_history(new)
        if new.history is History.SPENT:
            return _with_spent_history(tensor)
        return tensor.requires_grad_() if new.history is History.LEAF else tensor

    def _make_without_history(self, new: NewTensor) -> Tensor:
        layout, offset, contents, _ = new
        if isinstance(contents, int):
            return _view_of(self._tensors[contents], new)
        tensor = storage.new_tensor(contents.layout, None)
        self._slots.append(slot := slot_of(tensor))
        self._fill(slot, contents)
        return _view_of(tensor, new) if layout is not contents.layout or offset else tensor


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
    anchor = torch.empty((), device="cpu", requires_grad=True)
    with torch.enable_grad():
        result: Tensor = _Spent.apply(anchor, [tensor])  # type: ignore[no-untyped-call]
    return result
