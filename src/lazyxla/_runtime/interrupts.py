"""Holds Ctrl-C back for the moments in which an exception would lose data or abort the process."""

import _thread
import contextlib
import functools
import signal
import threading
from collections.abc import Callable, Iterator
from typing import Any

#: A dict, so that C callables can use it. Under HOLD, an interrupt is not raised but leaves a RESEND to call.
state: dict[str, Any] = {}
HOLD, RESEND = "hold", "resend"


class _Handler:
    def __init__(self, inner: Callable[..., Any]) -> None:
        self.inner = inner

    def __call__(self, number: int, frame: Any) -> None:
        if HOLD in state or _is_launching:
            state[RESEND] = functools.partial(_thread.interrupt_main, number)  # type: ignore[arg-type]
        else:
            self.inner(number, frame)


_is_launching = False


def watch() -> bool:
    """Puts our handler in front of the one for Ctrl-C, again if that has changed. Only the main thread can."""
    if threading.current_thread() is not threading.main_thread():
        return False
    current = signal.getsignal(signal.SIGINT)
    if callable(current) and not isinstance(current, _Handler):
        signal.signal(signal.SIGINT, _Handler(current))
    return True


@contextlib.contextmanager
def deferred() -> Iterator[None]:
    global _is_launching
    if not watch():
        yield
        return
    try:
        _is_launching = True
        yield
    finally:
        _is_launching = False
        state.pop(RESEND, int)()
