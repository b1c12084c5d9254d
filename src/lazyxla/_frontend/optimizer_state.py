"""Takes back what an optimizer did on the host, in a step whose writes the device skipped.

Step counts live on the CPU, and a first step creates the state. Neither waits to learn whether the batch was good.
"""

import itertools
import operator
import sys
from collections import deque
from collections.abc import Iterable
from typing import Any

from torch import Tensor
from torch.optim import Optimizer
from torch.utils.weak import WeakIdKeyDictionary

from lazyxla._engine import failures
from lazyxla._ir.node import next_serial

State = dict[str, Any]

#: More than can be in flight by default, or pending in a region of a few steps.
_STEPS_KEPT = 8
_FORGOTTEN = object()


class _Snapshot:
    """The host's part of an optimizer's state, just before one step."""

    def __init__(self, optimizer: Optimizer) -> None:
        #: The serial numbers of the step's nodes.
        self.serials = range(next_serial(), sys.maxsize)
        #: `load_state_dict` makes a new table, to which the snapshot does not apply.
        self.table = id(optimizer.state)
        self._length = len(optimizer.state)
        #: A copy of each parameter's entries. It is kept only if the step replaces or adds any.
        self._entries: list[State] = list(map(dict.copy, optimizer.state.values()))
        self._counts = [x for x in _values(self._entries) if type(x) is Tensor and x.is_cpu and not x.ndim]
        #: Optimizers in the manner of Apex count steps in their groups.
        self._group_counts = [(group, group.get("step")) for group in optimizer.param_groups]
        self._numbers = list(map(Tensor.item, self._counts))

    @property
    def was_skipped(self) -> bool:
        ours = self.serials
        return any(skipped.start < ours.stop and ours.start < skipped.stop for skipped in failures.skipped)

    @property
    def is_open(self) -> bool:
        return self.serials.stop == sys.maxsize

    def end(self, optimizer: Optimizer) -> None:
        self.serials = range(self.serials.start, next_serial())
        before, after = _values(self._entries), _values(optimizer.state.values())
        if len(before) == len(after) and all(map(operator.is_, before, after)):
            self._entries = []

    def forget_device_tensors(self) -> None:
        """An optimizer that makes new tensors in each step would otherwise have several steps' worth kept alive."""
        for entries in self._entries:
            entries.update({name: _FORGOTTEN for name, x in entries.items() if isinstance(x, Tensor) and not x.is_cpu})

    def restore(self, optimizer: Optimizer) -> None:
        for parameter in list(optimizer.state)[self._length :]:
            del optimizer.state[parameter]
        for state, entries in zip(optimizer.state.values(), self._entries):
            for name in state.keys() - entries.keys():
                del state[name]
            state.update({name: x for name, x in entries.items() if x is not _FORGOTTEN})
        for group, steps in self._group_counts:
            if steps is None:
                group.pop("step", None)
            else:
                group["step"] = steps
        for count, number in zip(self._counts, self._numbers):
            count.data.fill_(number)

    def step_counts(self, optimizer: Optimizer) -> list[float]:
        """Each parameter's count, or 0 if that is not on the host."""
        numbers = dict(zip(map(id, self._counts), self._numbers))
        states = self._entries or list(optimizer.state.values())[: self._length]
        counts = [state.get("step") for state in states] + [0] * (len(optimizer.state) - len(states))
        return [count if isinstance(count, int | float) else numbers.get(id(count), 0) for count in counts]


def _values(states: Iterable[State]) -> list[Any]:
    return list(itertools.chain.from_iterable(map(dict.values, states)))


def _has_plain_state(optimizer: Optimizer) -> bool:
    """Whether it keeps a dict for each parameter, and nothing in a form of its own."""
    return all(issubclass(kind, dict) for kind in set(map(type, optimizer.state.values())))


#: Each optimizer's latest snapshots. It goes by identity, since a subclass with `__eq__` has no hash.
_snapshots = WeakIdKeyDictionary()


def before_step(optimizer: Optimizer) -> None:
    after_step(optimizer)  # The last step may have raised.
    if not _has_plain_state(optimizer):
        return
    _undo_skipped(optimizer)
    history = _snapshots.setdefault(optimizer, deque(maxlen=_STEPS_KEPT))
    if history:
        history[-1].forget_device_tensors()
    history.append(_Snapshot(optimizer))


def after_step(optimizer: Optimizer) -> None:
    if (history := _snapshots.get(optimizer)) and history[-1].is_open:
        if _has_plain_state(optimizer):
            history[-1].end(optimizer)
        else:
            del _snapshots[optimizer]


def _undo_skipped(optimizer: Optimizer) -> None:
    if not failures.skipped or not any(snapshot.was_skipped for snapshot in _snapshots.get(optimizer, ())):
        return
    history = [snapshot for snapshot in _snapshots.pop(optimizer) if snapshot.table == id(optimizer.state)]
    while history and history[-1].was_skipped:
        history.pop().restore(optimizer)
    # Good steps have come after these, so all that can be put right is their counts.
    for snapshot, following in itertools.pairwise(history):
        if snapshot.was_skipped:
            counts = zip(optimizer.state.values(), snapshot.step_counts(optimizer), following.step_counts(optimizer))
            for state, before, after in counts:
                if after != before:
                    state["step"] -= after - before


def _undo_everywhere() -> None:
    for optimizer in list(_snapshots):
        _undo_skipped(optimizer)


failures.before_raising.append(_undo_everywhere)
