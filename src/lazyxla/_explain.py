"""Turns explanations on: for a block, or for the process through `PT_XLA_DEBUG_LEVEL`."""

import contextlib
import sys
from collections.abc import Callable, Iterator
from typing import TextIO

from lazyxla import _settings
from lazyxla._backend import platform, recompiles
from lazyxla._diagnostics import events
from lazyxla._diagnostics.events import Event
from lazyxla._diagnostics.report import Cause, Report


def _listen(listener: Callable[[Event], None], enabled: bool) -> None:
    (events.listeners.append if enabled else events.listeners.remove)(listener)
    recompiles.track_lines(bool(events.listeners))


@contextlib.contextmanager
def explain(file: TextIO | None = None, *, quiet: bool = False) -> Iterator[Report]:
    """Reports each compile, host read, size read and fallback in the block, with its line, its cost and a remedy.

    The report is printed when the block ends, to `file` or standard error, unless `quiet` is given. Its `events`
    and `causes` hold the same as data.
    """
    report = Report()
    _listen(report._add, True)
    try:
        yield report
    finally:
        _listen(report._add, False)
        report._finish()
        if not quiet:
            print(report, file=file or sys.stderr)


def _print_event(event: Event) -> None:
    if event.kind in events.CAUSES:
        cause = Cause(event.kind, event.place, event.remedy, 1, event.seconds)
        cause.reasons[event.reason] += 1
        text = str(cause)
    elif event.reason and _level() == 2:
        text = f"{event.kind}: {event.reason}, at {event.place}"
    else:
        return
    path = _settings.debug_file.get()
    with open(path, "a", encoding="utf-8") if path else contextlib.nullcontext(sys.stderr) as file:
        print(f"lazyxla: {text}", file=file)


def _level() -> int:
    return _settings.debug_level.get() or 2 * _settings.debug.get()


platform.once_set(_level, lambda: _listen(_print_event, True))
