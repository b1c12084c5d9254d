"""Streams and events. The device runs its programs in order, so only an event that keeps time has anything to do."""

import time
from typing import Any, Self

import torch

from lazyxla._engine.engine import engine
from lazyxla._frontend import device_index, steps
from lazyxla._frontend.device_index import DeviceLike

BuiltinStream = torch.Stream
BuiltinEvent = torch.Event


class Stream(BuiltinStream):
    """All streams are one, and none has to wait for another. So `priority` cannot matter, and is only kept."""

    def __new__(cls, device: DeviceLike = None, priority: int = 0) -> Self:
        device_index.check(device)
        return super().__new__(cls, "xla", priority=priority)

    def __init__(self, device: DeviceLike = None, priority: int = 0) -> None:
        self.priority = priority

    def __reduce__(self) -> tuple[type, tuple[None, int]]:
        return type(self), (None, self.priority)

    @staticmethod
    def priority_range() -> tuple[int, int]:
        """The least and the greatest priority."""
        return 0, -1

    def wait_stream(self, other: BuiltinStream) -> None:
        """Cannot matter."""

    def wait_event(self, event: BuiltinEvent) -> None:
        """Cannot matter."""

    def record_event(self, event: BuiltinEvent | None = None) -> BuiltinEvent:
        """Records `event`, or else a new one, and returns it."""
        event = Event() if event is None else event
        event.record(self)
        return event

    def query(self) -> bool:
        """Whether the programs that have been launched are complete."""
        return engine.runs.at_work() is None

    def synchronize(self) -> None:
        """Waits for the programs that have been launched. It ends no step, as background threads call it."""
        engine.runs.wait()


class Event(BuiltinEvent):
    """A point in the device's work. Every wait blocks, so `blocking` cannot matter."""

    def __new__(cls, enable_timing: bool = False, blocking: bool = False, interprocess: bool = False) -> Self:
        if interprocess:
            raise NotImplementedError("Processes cannot share an xla event. Use a barrier or a queue.")
        return super().__new__(cls, "xla", enable_timing=enable_timing, blocking=blocking)

    def __init__(self, enable_timing: bool = False, blocking: bool = False, interprocess: bool = False) -> None:
        self._keeps_time = enable_timing
        #: When the event was last recorded, by `time.perf_counter`.
        self._time: float | None = None

    def record(self, stream: BuiltinStream | None = None) -> None:
        """With timing, runs all that is pending and waits for it, since a program has no clock. Else splits nothing."""
        super().record(stream)
        if self._keeps_time:
            steps.sync(wait=True)
        self._time = time.perf_counter()

    def query(self) -> bool:
        """Whether `synchronize` would return at once."""
        return self._is_past() or engine.runs.at_work() is None

    def synchronize(self) -> None:
        """Waits for the programs that have been launched. What is pending stays so, until it is read."""
        if not self._is_past():
            engine.runs.wait()

    def _is_past(self) -> bool:
        return self._time is None or self._keeps_time

    def elapsed_time(self, end_event: BuiltinEvent) -> float:
        """The milliseconds from this event to `end_event`, with the time that recording and compiling took."""
        if not isinstance(end_event, Event):
            raise TypeError(f"Expected an event of the xla device, but got {end_event!r}")
        if not (self._keeps_time and end_event._keeps_time):
            raise ValueError("Both events must be created with argument 'enable_timing=True'.")
        if self._time is None or end_event._time is None:
            raise ValueError("Both events must be recorded before calculating elapsed time.")
        return (end_event._time - self._time) * 1000


def build_stream(*args: Any, **kwargs: Any) -> BuiltinStream:
    """What `torch.Stream(...)` gives."""
    theirs = BuiltinStream(*args, **kwargs)
    return Stream(_named(args, kwargs), kwargs.get("priority", 0)) if theirs.device.type == "xla" else theirs


def build_event(*args: Any, **kwargs: Any) -> BuiltinEvent:
    """What `torch.Event(...)` gives."""
    theirs = BuiltinEvent(*args, **kwargs)
    if theirs.device.type != "xla":
        return theirs
    device_index.check(_named(args, kwargs))
    return Event(**{name: flag for name, flag in kwargs.items() if name != "device"})


def _named(args: tuple[Any, ...], kwargs: dict[str, Any]) -> DeviceLike:
    """The device among a constructor's arguments. A stream may be given by three numbers instead."""
    device: DeviceLike = args[0] if len(args) == 1 else kwargs.get("device")
    return device
