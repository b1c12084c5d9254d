"""Puts `interrupts` in front of every signal handler. `signal.getsignal` still gives the program its own."""

import _signal  # type: ignore[import-not-found]
import signal
import threading
from typing import Any

from lazyxla._engine import interrupts

# The functions of `signal` look these up on each call, so a name that was imported from it earlier is covered too.
_install, _installed = _signal.signal, _signal.getsignal


def _signal_wrapped(number: int, handler: Any) -> Any:
    return interrupts.unwrapped(_install(number, interrupts.wrapped(handler)))


def _getsignal_unwrapped(number: int) -> Any:
    return interrupts.unwrapped(_installed(number))


def wrap_handlers() -> None:
    """Wraps those that are installed later and, on the main thread, which alone may, those that already are."""
    _signal.signal, _signal.getsignal = _signal_wrapped, _getsignal_unwrapped
    for number in signal.valid_signals() if threading.current_thread() is threading.main_thread() else ():
        if callable(handler := _installed(number)):
            _install(number, interrupts.wrapped(handler))
