"""The device guard, which C++ calls from places where an exception aborts the process.

Two exceptions could arise in it. One is the error of a gradient hook, which is still pending when a destructor
calls the guard. The other is Ctrl-C, which any bytecode may raise, and so may pybind11 between looking `type_` up
and calling it. So `type_` is put together from C callables and runs no bytecode. Looking it up holds Ctrl-C back and
takes any pending error aside, and calling it lets Ctrl-C through again.
"""

import ctypes
import functools
import operator
import threading
from collections.abc import Iterator
from itertools import repeat

from lazyxla._engine import interrupts
from lazyxla._torch_private import PRIVATE_USE, DeviceGuardBase, HooksBase

_aside = threading.local()
_pending = (ctypes.c_void_p(), ctypes.c_void_p(), ctypes.c_void_p())  # Type, value and traceback.


def take_error() -> BaseException | None:
    """The error that the guard took aside on this thread, if any."""
    error: BaseException | None = _aside.__dict__.pop("error", None)
    return error


def _put_aside() -> None:
    owned = [ctypes.c_void_p(part.value) for part in _pending]
    ctypes.pythonapi.PyErr_NormalizeException(*map(ctypes.byref, owned))
    _, error, traceback = (ctypes.cast(part, ctypes.py_object).value if part else None for part in owned)
    for part in owned:
        ctypes.pythonapi.Py_DecRef(part)
    assert error is not None
    _aside.error = error.with_traceback(traceback)


def _in_turn(*steps: Iterator[object]) -> Iterator[object]:
    """Advances each of the endless iterators, and gives what the last one gave."""
    return map(operator.itemgetter(-1), zip(*steps))


def _type_property() -> property:
    countdown, state, nothing = interrupts.guard_countdown, interrupts.guard_state, int
    call = _in_turn(
        map(state.__setitem__, repeat(interrupts.LAST_EXIT), iter(countdown.__length_hint__, None)),
        map(operator.call, map(state.pop, repeat(interrupts.RESEND), repeat(nothing))),
        repeat(PRIVATE_USE),
    )
    look_up = _in_turn(
        countdown,  # First, because from Python 3.14 a call through ctypes runs the bytecode of any audit hook.
        map(ctypes.pythonapi.PyErr_Fetch, *(repeat(ctypes.byref(part)) for part in _pending)),
        map(operator.call, map((nothing, _put_aside).__getitem__, map(bool, repeat(_pending[0])))),
        repeat(call.__next__),
    )
    return property(functools.partial(next, look_up))


class Guard(DeviceGuardBase):  # type: ignore[misc]
    type_ = _type_property()


class Hooks(HooksBase):  # type: ignore[misc]
    """Each answers True, and for the same reason runs no bytecode."""

    is_available = is_built = staticmethod(repeat(True).__next__)
    has_primary_context = staticmethod(functools.partial(operator.is_not, None))
