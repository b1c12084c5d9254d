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
        if HOLD in state or _is_deferring:
            state[RESEND] = functools.partial(_thread.interrupt_main, number)  # type: ignore[arg-type]
        else:
            self.inner(number, frame)


_is_deferring = False


def _watch() -> bool:
    """Puts our handler in front of the one for Ctrl-C, again if that has changed. Only the main thread can."""
    if threading.current_thread() is not threading.main_thread():
        return False
    current = signal.getsignal(signal.SIGINT)
    if callable(current) and not isinstance(current, _Handler):
        signal.signal(signal.SIGINT, _Handler(current))
    return True


@contextlib.contextmanager
def deferred() -> Iterator[None]:
    """For a launch, and for tracing: NumPy turns a Ctrl-C that arrives while it looks up a dtype into another error."""
    global _is_deferring
    if not _watch():
        yield
        return
    before = _is_deferring
    try:
        _is_deferring = True
        yield
    finally:
        _is_deferring = before
        if not before:
            state.pop(RESEND, int)()
