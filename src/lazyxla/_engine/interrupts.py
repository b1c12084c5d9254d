"""The engine's lock, and signal handlers that wait for it.

Python runs a handler between any two bytecodes of the main thread. One that raised or read a tensor in the middle of a
launch would lose the donated inputs, and one that raised inside the device guard would abort the process. So every
handler is wrapped, and is called as soon as the main thread has left such a place.
"""

import _thread
import contextlib
import enum
import functools
import itertools
import operator
import signal
import sys
import threading
from collections.abc import Callable, Iterator
from types import FrameType
from typing import Any

from lazyxla._engine.scope import scope

#: The device guard advances this countdown as it begins. An exception may be pending then, and any call would fail.
guard_countdown = itertools.repeat(None, sys.maxsize)
LAST_EXIT, RESEND = "last exit", "resend"
#: The guard can only use C callables, such as this dict's methods. As it ends, it stores the countdown under LAST_EXIT.
#: A signal that comes while the two differ leaves under RESEND a C callable that sends it again.
guard_state: dict[str, Any] = {LAST_EXIT: sys.maxsize}

#: The signals that a handler has been called for.
received: set[int] = set()

_mutex: Any = threading.RLock()  # Its private methods have no types.
#: The handlers that are waiting, by signal.
_held: dict[int, "_Handler"] = {}


class _Rule(enum.Enum):
    """Which handlers must wait on the main thread."""

    ALL_UNDER_THE_LOCK = enum.auto()
    ALL_BUT_CTRL_C_UNDER_THE_LOCK = enum.auto()
    ALL = enum.auto()


_rule = _Rule.ALL_UNDER_THE_LOCK


class _Lock:
    # Owning the mutex is itself what holds handlers back, so there is no moment between the two.
    __enter__ = staticmethod(_mutex.acquire)

    def __exit__(self, *_: object) -> None:
        _mutex.release()
        if _held:
            _call_held()


#: `Engine.lock`. It belongs to the process, as signals do.
lock = _Lock()


def release_after_fork() -> None:
    """The thread that held the lock is not in the child."""
    _mutex._at_fork_reinit()


class _Handler:
    """Stands in for a handler of the user's, and calls it at once or as soon as that is safe."""

    def __init__(self, inner: Callable[[int, FrameType | None], object]) -> None:
        self.inner = inner

    def __call__(self, number: int, frame: FrameType | None) -> None:
        received.add(number)
        if operator.length_hint(guard_countdown) != guard_state[LAST_EXIT]:
            resend = functools.partial(_thread.interrupt_main, signal.Signals(number))
            calls = [guard_state[RESEND], resend] if RESEND in guard_state else [resend]
            guard_state[RESEND] = functools.partial(list, map(operator.call, calls))
        elif self._must_wait():
            _held[number] = self
        else:
            with scope.handling_a_signal():
                self.inner(number, frame)

    def _must_wait(self) -> bool:
        if _rule is _Rule.ALL_BUT_CTRL_C_UNDER_THE_LOCK and self.inner is signal.default_int_handler:
            return False
        return _rule is _Rule.ALL or _mutex._is_owned()


def _call_held() -> None:
    if threading.current_thread() is threading.main_thread():
        # The stack calls each, even if another raises.
        with contextlib.ExitStack() as calls:
            while _held:
                number, handler = _held.popitem()
                calls.callback(handler, number, sys._getframe())


def wrapped(handler: object) -> object:
    """What to install for a handler of the user's, which may also be SIG_DFL or SIG_IGN."""
    return _Handler(handler) if callable(handler) and not isinstance(handler, _Handler) else handler


def unwrapped(handler: object) -> object:
    return handler.inner if isinstance(handler, _Handler) else handler


@contextlib.contextmanager
def _under(rule: _Rule) -> Iterator[None]:
    global _rule
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    before = _rule
    try:
        _rule = rule
        yield
    finally:
        _rule = before
        if _held:
            _call_held()


def deferred() -> contextlib.AbstractContextManager[None]:
    """For tracing a lowering: NumPy turns an exception that arrives while it looks up a dtype into another error."""
    return _under(_Rule.ALL)


def allowing_ctrl_c() -> contextlib.AbstractContextManager[None]:
    """For what may take long under the lock, and loses nothing if it raises: a wait, or the user's own code."""
    return _under(_Rule.ALL_BUT_CTRL_C_UNDER_THE_LOCK)
