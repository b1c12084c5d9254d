"""Events gathered into causes ranked by cost, and into a timeline of steps."""

import functools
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


@dataclass
class PaddedProgram:
    """The launches of programs with the same dynamic sizes and bounds."""

    sizes: str
    launches: int = 0
    _work: int = 0
    _wasted: int = 0

    @property
    def padding_share(self) -> float:
        """An estimate of how much of the device's work went into padding."""
        return self._wasted / max(self._work, 1)

    def __str__(self) -> str:
        launches = "1 launch" if self.launches == 1 else f"{self.launches} launches"
        return f"padded, {launches}, about {self.padding_share:.0%} of the work spent on padding\n    {self.sizes}"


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

    @functools.cached_property
    def _padded(self) -> dict[str, PaddedProgram]:
        """Not set by `__init__`, so that a report which was pickled without it still opens."""
        return {}

    @property
    def padded(self) -> list[PaddedProgram]:
        """The programs whose sizes became dynamic, with their bounds."""
        return list(self._padded.values())

    def _add(self, event: Event) -> None:
        if (use := event.padding) and (use.sizes in self._padded or len(self._padded) < _REASONS_KEPT):
            program = self._padded.setdefault(use.sizes, PaddedProgram(use.sizes))
            program.launches += 1
            program._work, program._wasted = program._work + use.work, program._wasted + use.wasted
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
        if not counts[events.UNCAPTURED]:
            del counts[events.UNCAPTURED]  # Most programs capture nothing.
        return ", ".join(f"{count} {kind}{'s' * (count != 1)}" for kind, count in counts.items())

    def __str__(self) -> str:
        return "\n\n".join([f"lazyxla: {self.headline}", *map(str, self.causes), *map(str, self.padded)])
