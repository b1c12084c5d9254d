"""Events gathered into causes ranked by cost, and into a timeline of steps."""

import time
from collections import Counter, deque
from dataclasses import dataclass, field

from lazyxla._diagnostics import events
from lazyxla._diagnostics.events import Event
from lazyxla._diagnostics.places import Place

RECORD = "record"
PHASES = (RECORD, events.COMPILE, events.EXECUTE, events.TRANSFER)

_EVENTS_KEPT, _STEPS_KEPT, _REASONS_KEPT, _REASONS_SHOWN = 100_000, 100_000, 1000, 4


@dataclass
class Cause:
    """The events of one kind, at one line, with one remedy."""

    kind: str
    place: Place | None
    remedy: str
    count: int = 0
    seconds: float = 0.0
    reasons: Counter[str] = field(default_factory=Counter)

    @property
    def shown_reasons(self) -> list[str]:
        others = len(self.reasons) - _REASONS_SHOWN
        return [*self.reasons][:_REASONS_SHOWN] + [f"and {others} more like these"] * (others > 0)

    def __str__(self) -> str:
        times = "once" if self.count == 1 else f"{self.count} times"
        lines = [f"{self.kind}, {times}, {duration(self.seconds)} lost, at {self.place or 'no line of the program'}"]
        lines += [f"> {self.place.source}"] if self.place and self.place.source else []
        return "\n    ".join([*lines, *self.shown_reasons, f"Remedy: {self.remedy}"])


def duration(seconds: float) -> str:
    return f"{seconds:.2f} s" if seconds >= 1 else f"{seconds * 1e3:.1f} ms"


class Report:
    """What `explain` has seen. `str()` gives the summary."""

    def __init__(self) -> None:
        #: The latest compiles, host reads, size reads and fallbacks, in order.
        self.events: deque[Event] = deque(maxlen=_EVENTS_KEPT)
        #: For each step, the seconds that the host spent in each of `PHASES`. "record" is all its other work.
        self.steps: list[dict[str, float]] = []
        self._causes: dict[tuple[str, Place | None, str], Cause] = {}
        self._spent: dict[str, float] = dict.fromkeys(PHASES, 0.0)
        self._start, self._has_launched, self._has_marks = time.perf_counter(), False, False

    @property
    def causes(self) -> list[Cause]:
        """The dearest first."""
        return sorted(self._causes.values(), key=lambda cause: -cause.seconds)

    def _add(self, event: Event) -> None:
        if event.kind in PHASES:
            self._spent[event.kind] += event.own_seconds
        self._has_launched |= event.kind == events.EXECUTE and bool(event.reason)
        self._has_marks |= event.kind == events.STEP
        if event.kind in events.CAUSES:
            self.events.append(event)
            key = event.kind, event.place, event.remedy
            cause = self._causes.setdefault(key, Cause(*key))
            cause.count, cause.seconds = cause.count + 1, cause.seconds + event.seconds
            if len(cause.reasons) < _REASONS_KEPT:
                cause.reasons[event.reason] += 1
        # A program that never marks a step, such as one that generates text, has one at each read.
        if self._has_launched and event.kind == (events.STEP if self._has_marks else events.HOST_READ):
            self._end_step(event.end)

    def _end_step(self, now: float) -> None:
        self._spent[RECORD] = max(0.0, now - self._start - sum(self._spent.values()))
        if len(self.steps) < _STEPS_KEPT:
            self.steps.append(self._spent)
        self._spent, self._start, self._has_launched = dict.fromkeys(PHASES, 0.0), now, False

    def _finish(self) -> None:
        if self._has_launched or any(self._spent.values()):
            self._end_step(time.perf_counter())

    @property
    def headline(self) -> str:
        counts = {kind: sum(cause.count for cause in self.causes if cause.kind == kind) for kind in events.CAUSES}
        return ", ".join(f"{count} {kind}{'s' * (count != 1)}" for kind, count in counts.items())

    def __str__(self) -> str:
        return "\n\n".join([f"lazyxla: {self.headline}", *map(str, self.causes)])
