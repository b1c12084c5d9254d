"""Errors that the device finds after the call that caused them has returned."""

import weakref
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import torch

_NOTE = (
    "The xla device found this when it ran the op, after the call had returned. Tensors that were being overwritten "
    "keep their earlier values, and new results that depend on the op raise until they are overwritten."
)


@dataclass(eq=False)
class Failure:
    """An error to raise again and again, without a traceback that would keep tensors alive."""

    kind: type[Exception]
    message: str
    #: The serial number of the node that failed.
    serial: int = 0
    #: It comes from an op with no result, so any read raises it.
    is_assertion: bool = False
    #: It skipped a step that several ranks take together. Any read raises it, so that all leave the step alike.
    is_of_every_rank: bool = False

    def __post_init__(self) -> None:
        alive.add(self)

    @classmethod
    def of(cls, error: BaseException) -> "Failure":
        if is_out_of_memory(error):
            return cls(torch.OutOfMemoryError, f"The xla device ran out of memory: {error}")
        return cls(RuntimeError, f"A program failed on the xla device: {error or type(error).__name__}")

    def exception(self) -> Exception:
        error = self.kind(self.message)
        error.add_note(_NOTE)
        return error


class Fate(NamedTuple):
    """What became of a result that depends on failures."""

    failures: tuple[Failure, ...]
    #: It is the earlier value of a tensor whose write was skipped, or was computed from such a value.
    has_value: bool

    def errors(self) -> list[Failure]:
        """What a read raises. A value that is merely out of date is given once the program knows why."""
        return [failure for failure in self.failures if not self.has_value or failure in unreported]


#: The failures that anything refers to. While there are none, nothing needs to look for failed inputs.
alive: weakref.WeakSet[Failure] = weakref.WeakSet()
#: The failures that have not been raised yet, oldest first.
unreported: dict[Failure, None] = {}
#: The latest ranges of serial numbers in which the writes of modules and optimizers were skipped.
skipped: deque[range] = deque(maxlen=64)
#: Called just before a failure is first raised, or a handler reads what it has left.
before_raising: list[Callable[[], None]] = []


def found(failure: Failure) -> Failure:
    unreported[failure] = None
    return failure


def is_late(error: BaseException) -> bool:
    """Whether a read raised it for an earlier op. It may never be raised again, so it must not be swallowed."""
    return _NOTE in getattr(error, "__notes__", ())


def is_out_of_memory(error: BaseException) -> bool:
    return "RESOURCE_EXHAUSTED" in str(error) or "Out of memory" in str(error)
