"""Notices what a watched step does on the host, which a replay would skip."""

import pickle
import random
import threading
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.optim import Optimizer
from torch.overrides import TorchFunctionMode

from lazyxla import _torch_private
from lazyxla._diagnostics import events, places
from lazyxla._diagnostics.events import Event
from lazyxla._frontend import storage
from lazyxla._frontend.slot import slot_of
from lazyxla._staging.capture.obstacle import Obstacle
from lazyxla._staging.capture.sources import SameOnHost, Upload
from lazyxla._staging.python_state import SCALARS, Cell, contents_of

#: A replay compares the CPU tensors that the step computes with, up to this many elements each.
_MOST_COMPARED = 1 << 20
#: A tensor in reach that is this small is always compared. A backward pass could use it unseen.
_ALWAYS_COMPARED = 64
#: What a CPU tensor can be asked without a look at its values. The call's key has the answers.
_METADATA = {
    *(Tensor.size, Tensor.dim, Tensor.numel, Tensor.stride, Tensor.__len__, Tensor.is_floating_point),
    *(getattr(Tensor, name).__get__ for name in ("shape", "ndim", "dtype", "device", "is_cpu", "requires_grad")),
}


class Reads:
    """A listener that keeps the first read, fallback or launch on this thread."""

    def __init__(self) -> None:
        self.first: Obstacle | None = None
        self.is_paused = False
        self._thread = threading.get_ident()

    def __call__(self, event: Event) -> None:
        if self.is_paused or threading.get_ident() != self._thread:
            return
        if event.kind in (events.HOST_READ, events.SIZE_READ, events.FALLBACK):
            if self.first is None or self.first.may_be_chance:  # A read ends after the launch that it causes.
                self.first = Obstacle(event.reason, event.remedy, event.place)
        elif event.kind == events.EXECUTE and event.reason and self.first is None:
            remedy = "Capture less of it. If it is only large, raise LAZYXLA_MAX_PENDING_OPS."
            self.first = Obstacle("a program was launched in the middle of it", remedy, event.place, may_be_chance=True)


class CpuUse(TorchFunctionMode):
    """Tells the call's CPU tensors that a step only moves to the device from those that it computes with."""

    def __init__(self, tensors: Sequence[Tensor], in_reach: int) -> None:
        """The first `in_reach` tensors are of the surroundings, and the others are arguments."""
        super().__init__()
        self.is_paused = False
        #: By the serial number of its node.
        self.uploads: dict[int, Upload] = {}
        self._tensors, self._index = tensors, {id(x): index for index, x in enumerate(tensors)}
        small = [index for index, x in enumerate(tensors[:in_reach]) if x.numel() <= _ALWAYS_COMPARED]
        self._contents: dict[int, Hashable] = {index: contents_of(tensors[index]) for index in small}
        self._obstacle: Obstacle | None = None

    def __torch_function__(
        self, func: Callable[..., Any], types: object, args: tuple[Any, ...] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        if self.is_paused or func in _METADATA:
            return func(*args, **kwargs)
        if func is Tensor.to and id(args[0]) in self._index:
            return self._move(self._index[id(args[0])], args, kwargs)
        self._note_use(_torch_private.tree_leaves((args, kwargs)))
        return func(*args, **kwargs)

    def _move(self, index: int, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Tensor:
        result = Tensor.to(*args, **kwargs)
        if storage.is_xla(result) and (node := slot_of(result).node) and node.result is not None:
            self.uploads[node.serial] = Upload(index, node.op)
        elif result is not args[0]:
            self._note_use(args[:1])
        return result

    def _note_use(self, values: Iterable[object]) -> None:
        for index in [self._index[id(value)] for value in values if id(value) in self._index]:
            tensor = self._tensors[index]
            if tensor.requires_grad and torch.is_grad_enabled():
                self._refuse("it computes with a CPU tensor that requires a gradient")
            elif tensor.numel() > _MOST_COMPARED:
                self._refuse("it computes with a large CPU tensor")
            elif index not in self._contents:
                self._contents[index] = contents_of(tensor)

    def _refuse(self, reason: str) -> None:
        self._obstacle = self._obstacle or Obstacle(reason, "Keep that tensor on the device.", places.current())

    def conditions(self) -> list[SameOnHost]:
        if self._obstacle:
            raise self._obstacle
        if any(contents_of(self._tensors[index]) != before for index, before in self._contents.items()):
            raise Obstacle("it writes to a CPU tensor", "Keep that tensor on the device.")
        return [SameOnHost(*entry) for entry in self._contents.items()]


class Settings:
    """Notices a write to the optimizers' attributes or groups.

    Args:
        guarded: the cells that the call's key covers. A write of the value that is there already does no harm in those.
            In any other it does, since a replay would go on with whatever a later call finds there.
    """

    def __init__(self, optimizers: Sequence[Optimizer], guarded: Iterable[Cell]) -> None:
        self._optimizers = optimizers
        groups = {id(group): group for optimizer in optimizers for group in optimizer.param_groups}
        named = {(id(cell.holder), cell.key) for cell in guarded if id(cell.holder) in groups}
        #: Each gets a float that is equal but its own, so that even the assignment of an equal one shows.
        self._marked: list[tuple[dict[str, Any], str, float]] = []
        for group in groups.values():
            for name, value in group.items():
                if type(value) is float and (id(group), name) not in named:
                    group[name] = float.fromhex(value.hex())
                    self._marked.append((group, name, group[name]))
        self._entries = self._read()

    def _read(self) -> list[object]:
        tables = [table for optimizer in self._optimizers for table in (vars(optimizer), *optimizer.param_groups)]
        return [part for table in tables for entry in table.items() for part in entry]

    def refuse_changes(self) -> None:
        now = self._read()
        is_alike = len(now) == len(self._entries) and all(map(_is_unchanged, self._entries, now))
        if not is_alike or any(group[name] is not value for group, name, value in self._marked):
            raise Obstacle("it changes an optimizer's settings", "Step the scheduler outside the captured function.")


def _is_unchanged(before: object, now: object) -> bool:
    return before is now or (type(before) in SCALARS and type(now) in SCALARS and before == now)


def random_states(generators: Iterable[Any]) -> list[bytes]:
    """Those of the host's default generators, and of these."""
    states = [random.getstate(), np.random.get_state(), *map(_state_of, (torch.default_generator, *generators))]
    return list(map(pickle.dumps, states))


def _state_of(generator: Any) -> object:
    if isinstance(generator, torch.Generator):
        return generator.get_state().tolist()
    if isinstance(generator, random.SystemRandom):
        return generator.random()  # It has no state, and must be taken to have been used.
    if isinstance(generator, np.random.Generator):
        return generator.bit_generator.state
    return generator.getstate() if isinstance(generator, random.Random) else generator.get_state()
