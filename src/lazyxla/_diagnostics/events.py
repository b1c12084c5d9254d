"""What the host spends its time on, told to whoever listens. With no listener nothing is looked up or timed."""

import contextlib
import threading
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import NamedTuple

from lazyxla._diagnostics import places
from lazyxla._diagnostics.places import Place

COMPILE, HOST_READ, SIZE_READ, FALLBACK = "compile", "host read", "size read", "fallback"
#: A call of a captured function that could not be replayed.
UNCAPTURED = "uncaptured call"
EXECUTE, TRANSFER, STEP = "execute", "transfer", "step"
#: The kinds that a change to the program could avoid.
CAUSES = (COMPILE, HOST_READ, SIZE_READ, FALLBACK, UNCAPTURED)


class PaddingUse(NamedTuple):
    """What one launch of a padded program spent, in the planner's estimate."""

    #: The dynamic sizes with their bounds, in words.
    sizes: str
    work: int
    #: The part of that which went into padding.
    wasted: int


@dataclass
class Event:
    """One stretch of the host's time, such as a compile, with the line that caused it."""

    kind: str
    reason: str = ""
    remedy: str = ""
    place: Place | None = None
    #: The time lost. A read's includes the wait for its program, but no cause's includes another's.
    seconds: float = 0.0
    #: The part of that which no other event has counted.
    own_seconds: float = 0.0
    #: When it ended, by `time.perf_counter`.
    end: float = 0.0
    #: For the launch of a padded program.
    padding: PaddingUse | None = None


#: Each is called with every event, once that has ended.
listeners: list[Callable[[Event], None]] = []


class _ThreadState(threading.local):
    def __init__(self) -> None:
        self.open: list[Event] = []


_thread = _ThreadState()
_UNHEARD = contextlib.nullcontext()


def span(kind: str, reason: str = "", remedy: str = "") -> contextlib.AbstractContextManager[Event | None]:
    """Gives the event, to fill in, or None. A read that is only part of a fallback or the like is not told apart."""
    if not listeners or (
        kind in CAUSES and kind != COMPILE and any(enclosing.kind in CAUSES for enclosing in _thread.open)
    ):
        return _UNHEARD
    return _timed(Event(kind, reason, remedy, places.current()))


def host_read(runs_ops: bool) -> contextlib.AbstractContextManager[Event | None]:
    """The span of a read, which either makes pending ops run or only waits."""
    if runs_ops:
        remedy = "Read after the step, for instance in lazyxla.after_step, or keep the decision on the device."
        return span(HOST_READ, "reading a tensor ran the ops that it needed, apart from the rest", remedy)
    remedy = "Read less often, such as every hundredth step, so that Python can run ahead of the device."
    return span(HOST_READ, "reading a tensor waited for the device", remedy)


def note(kind: str, reason: str = "", remedy: str = "") -> None:
    """Tells the listeners of an event that takes no time."""
    with span(kind, reason, remedy):
        pass


@contextlib.contextmanager
def _timed(event: Event) -> Iterator[Event]:
    start = time.perf_counter()
    _thread.open.append(event)
    try:
        yield event
    finally:
        _thread.open.pop()
        event.end = time.perf_counter()
        event.seconds += event.end - start
        event.own_seconds += event.end - start
        for enclosing in _thread.open:
            enclosing.own_seconds -= event.own_seconds
            if event.kind in CAUSES:
                enclosing.seconds -= event.seconds
    tell(event)


def tell(event: Event) -> None:
    for listener in listeners[:]:
        listener(event)
