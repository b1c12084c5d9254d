"""Notices what a watched step does on the host, which a replay would skip."""

import pickle
import random
import threading
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from lazyxla import _torch_private
from lazyxla._diagnostics import events, places
from lazyxla._diagnostics.events import Event
from lazyxla._frontend import storage
from lazyxla._frontend.slot import slot_of
from lazyxla._staging.capture.obstacle import Obstacle
from lazyxla._staging.capture.sources import SameOnHost, Upload
from lazyxla._staging.python_state import contents_of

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
        self._too_large: Obstacle | None = None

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
            if self._tensors[index].numel() > _MOST_COMPARED:
                self._too_large = self._too_large or Obstacle(
                    "it computes with a large CPU tensor", place=places.current()
                )
            elif index not in self._contents:
                self._contents[index] = contents_of(self._tensors[index])

    def conditions(self) -> list[SameOnHost]:
        if self._too_large:
            raise self._too_large
        if any(contents_of(self._tensors[index]) != before for index, before in self._contents.items()):
            raise Obstacle("it writes to a CPU tensor", "Keep that tensor on the device.")
        return [SameOnHost(*entry) for entry in self._contents.items()]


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
