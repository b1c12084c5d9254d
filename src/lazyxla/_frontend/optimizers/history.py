"""Takes back what an optimizer did on the host, in a step whose writes the device skipped.

Step counts live on the CPU, and a first step creates the state. Neither waits to learn whether the batch was good.
"""

import itertools
import operator
import sys
import weakref
from collections import deque
from collections.abc import Iterable

from torch import Tensor
from torch.optim import Optimizer
from torch.utils.weak import WeakIdKeyDictionary

from lazyxla._engine.engine import engine
from lazyxla._engine.node import next_serial
from lazyxla._frontend.optimizers.fused import Prediction

State = dict[str, object]

#: More than can be in flight by default, or pending in a region of a few steps.
_STEPS_KEPT = 8
_FORGOTTEN = object()


class _Snapshot:
    """The host's part of an optimizer's state, just before one step. A predicted step changes only its counts."""

    def __init__(self, optimizer: Optimizer, prediction: Prediction | None = None) -> None:
        #: The serial numbers of the step's nodes.
        self.serials = range(next_serial(), sys.maxsize)
        #: `load_state_dict` makes a new table, to which the snapshot does not apply.
        self.table = id(optimizer.state)
        self._length = len(optimizer.state)
        #: A copy of each parameter's entries. It is kept only if the step replaces or adds any.
        self._entries: list[State] = [] if prediction else list(map(dict.copy, optimizer.state.values()))
        if prediction:
            self._counts, self._numbers = prediction.counts, prediction.steps_taken
        else:
            self._counts = [x for x in _values(self._entries) if type(x) is Tensor and x.is_cpu and not x.ndim]
            self._numbers = list(map(Tensor.item, self._counts))
        #: Optimizers in the manner of Apex count steps in their groups.
        self._group_counts = [(group, group.get("step")) for group in optimizer.param_groups]

    @property
    def was_skipped(self) -> bool:
        return engine.failures.has_skipped(self.serials)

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


def _values(states: Iterable[State]) -> list[object]:
    return list(itertools.chain.from_iterable(map(dict.values, states)))


def _has_plain_state(optimizer: Optimizer) -> bool:
    """Whether it keeps a dict for each parameter, and nothing in a form of its own."""
    return all(issubclass(kind, dict) for kind in set(map(type, optimizer.state.values())))


class _History:
    """An optimizer's latest snapshots."""

    def __init__(self, optimizer: Optimizer) -> None:
        self._optimizer = weakref.ref(optimizer)
        self.snapshots: deque[_Snapshot] = deque(maxlen=_STEPS_KEPT)
        engine.failures.track(self)

    def undo_failed_steps(self) -> None:
        optimizer = self._optimizer()
        if optimizer is None or not any(snapshot.was_skipped for snapshot in self.snapshots):
            return
        snapshots = [snapshot for snapshot in self.snapshots if snapshot.table == id(optimizer.state)]
        self.snapshots.clear()
        while snapshots and snapshots[-1].was_skipped:
            snapshots.pop().restore(optimizer)
        # Good steps have come after these, so all that can be put right is their counts.
        for snapshot, following in itertools.pairwise(snapshots):
            if snapshot.was_skipped:
                counts = zip(snapshot.step_counts(optimizer), following.step_counts(optimizer))
                for state, (before, after) in zip(optimizer.state.values(), counts):
                    if after != before:
                        state["step"] -= after - before


#: Each optimizer's history. It goes by identity, since a subclass with `__eq__` has no hash.
_histories = WeakIdKeyDictionary()


def before_step(optimizer: Optimizer) -> None:
    after_step(optimizer)  # The last step may have raised.
    if _has_plain_state(optimizer):
        catch_up(optimizer).append(_Snapshot(optimizer))


def catch_up(optimizer: Optimizer) -> deque[_Snapshot]:
    """Takes back the steps that are known by now to have failed, and returns the snapshots of the others."""
    history: _History = _histories.get(optimizer) or _histories.setdefault(optimizer, _History(optimizer))
    history.undo_failed_steps()
    if history.snapshots:
        history.snapshots[-1].forget_device_tensors()
    return history.snapshots


def before_replayed_step(optimizer: Optimizer, prediction: Prediction, serials: range) -> None:
    """For a step whose nodes have these serial numbers."""
    snapshot = _Snapshot(optimizer, prediction)
    snapshot.serials = serials
    _histories[optimizer].snapshots.append(snapshot)


def after_step(optimizer: Optimizer) -> None:
    if (history := _histories.get(optimizer)) and history.snapshots and history.snapshots[-1].is_open:
        if _has_plain_state(optimizer):
            history.snapshots[-1].end(optimizer)
        else:
            del _histories[optimizer]
