"""Errors that the device finds after the call that caused them has returned."""

import weakref
from collections import deque
from collections.abc import Iterable
from dataclasses import dataclass
from typing import NamedTuple, Protocol

import torch

from lazyxla._backend import capacity

_NOTE = (
    "The xla device found this when it ran the op, after the call had returned. Tensors that were being overwritten "
    "keep their earlier values, and new results that depend on the op raise until they are overwritten."
)


@dataclass(eq=False)
class Failure:
    """An error to raise again and again, without a traceback that would keep tensors alive. See `FailureLog`."""

    kind: type[Exception]
    message: str
    #: The serial number of the node that failed.
    serial: int = 0
    #: The failure comes from an op with no result, so any read raises it.
    is_assertion: bool = False
    #: It skipped a step that several ranks take together. Any read raises it, so that all leave the step alike.
    is_of_every_rank: bool = False
    #: The user's program has yet to be told.
    is_unreported: bool = False

    @classmethod
    def of(cls, error: BaseException) -> "Failure":
        """The failure for an error that XLA raised."""
        if capacity.is_out_of_memory(error):
            return cls(torch.OutOfMemoryError, f"The xla device ran out of memory: {error}")
        return cls(RuntimeError, f"A program failed on the xla device: {error or type(error).__name__}")

    def exception(self) -> Exception:
        error = self.kind(self.message)
        error.add_note(_NOTE)
        return error


class Fate(NamedTuple):
    """What became of a result that depends on failures."""

    failures: tuple[Failure, ...]
    #: The result is the earlier value of a tensor whose write was skipped, or was computed from such a value.
    has_value: bool

    def errors(self) -> list[Failure]:
        """What a read raises. A value that is merely out of date is given once the program knows why."""
        return [failure for failure in self.failures if not self.has_value or failure.is_unreported]


class HostState(Protocol):
    """Something on the host that a step changes without waiting for the device, such as an optimizer's count."""

    def undo_failed_steps(self) -> None: ...


class FailureLog:
    """Every failure that still matters, and the state on the host that must follow when the device skips a step."""

    def __init__(self) -> None:
        #: The failures that anything refers to. While there are none, nothing needs to look for failed inputs.
        self.alive: weakref.WeakSet[Failure] = weakref.WeakSet()
        #: The failures that have not been raised yet, oldest first.
        self.unreported: list[Failure] = []
        self._skipped: deque[range] = deque(maxlen=64)
        self._host_states: weakref.WeakKeyDictionary[HostState, None] = weakref.WeakKeyDictionary()

    def add(self, failure: Failure, *, must_be_raised: bool = True) -> Failure:
        """Unless it `must_be_raised`, at the latest when the process ends, only a use of its results raises it."""
        self.alive.add(failure)
        if must_be_raised:
            failure.is_unreported = True
            self.unreported.append(failure)
        return failure

    def mark_reported(self, failures: Iterable[Failure]) -> None:
        for failure in failures:
            failure.is_unreported = False
        self.unreported = [failure for failure in self.unreported if failure.is_unreported]

    def note_skipped(self, serials: range) -> None:
        """Takes note that the writes of modules and optimizers among these nodes did not happen."""
        self._skipped.append(serials)

    def has_skipped(self, serials: range) -> bool:
        return bool(self._skipped) and any(
            skipped.start < serials.stop and serials.start < skipped.stop for skipped in self._skipped
        )

    def track(self, state: HostState) -> None:
        """Has `state` undone, for as long as it lives, before the user's program can see what a failure has left."""
        self._host_states[state] = None  # Not a set, whose order would differ between ranks.

    def undo_host_states(self) -> None:
        for state in list(self._host_states):
            state.undo_failed_steps()


def is_late(error: BaseException) -> bool:
    """Whether a read raised the error for an earlier op. It may never be raised again, so it must not be swallowed."""
    return _NOTE in getattr(error, "__notes__", ())
