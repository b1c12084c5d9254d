"""Puts `interrupts` in front of every signal handler."""

import signal
import threading
from collections.abc import Callable

from lazyxla._engine import interrupts


def set_handler(original: Callable[..., object], number: int, handler: object) -> object:
    return interrupts.unwrapped(original(number, interrupts.wrapped(handler)))


def get_handler(original: Callable[..., object], number: int) -> object:
    return interrupts.unwrapped(original(number))


def wrap_present_handlers() -> None:
    """Installs each handler again, through `set_handler`. Only the main thread may."""
    if threading.current_thread() is threading.main_thread():
        for number in signal.valid_signals():
            if callable(handler := signal.getsignal(number)):
                signal.signal(number, handler)
