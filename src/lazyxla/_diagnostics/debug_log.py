"""Prints each cause as it happens, for `PT_XLA_DEBUG_LEVEL`."""

import contextlib
import sys

from lazyxla import _settings
from lazyxla._diagnostics import events
from lazyxla._diagnostics.events import Event
from lazyxla._diagnostics.report import Cause


def follow_settings() -> None:
    """Starts to print, if the environment asks for it."""
    if _level() and _print_event not in events.listeners:
        events.listeners.append(_print_event)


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
    return _settings.debug_level.get() or (2 if _settings.debug.get() else 0)
