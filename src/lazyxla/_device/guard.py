"""The device guard, which C++ calls from places where an exception aborts the process.

Two exceptions could arise in a guard written as a Python method. One is Ctrl-C, which any bytecode may
raise. The other is the error of a gradient hook, which is still pending when a destructor calls the guard.
So `type_` is put together from C callables, runs no bytecode, and first takes any pending error aside.
"""

import ctypes
import operator
import threading
from collections.abc import Callable
from itertools import repeat
from typing import Any

from lazyxla._torch_private import PRIVATE_USE, DeviceGuardBase, HooksBase

_aside = threading.local()
_pending = (ctypes.c_void_p(), ctypes.c_void_p(), ctypes.c_void_p())  # Type, value and traceback.


def take_error() -> BaseException | None:
    """The error that the guard took aside on this thread, if any."""
    return _aside.__dict__.pop("error", None)


def _put_aside() -> Any:
    owned = [ctypes.c_void_p(part.value) for part in _pending]
    ctypes.pythonapi.PyErr_NormalizeException(*map(ctypes.byref, owned))
    _, error, traceback = (ctypes.cast(part, ctypes.py_object).value if part else None for part in owned)
    for part in owned:
        ctypes.pythonapi.Py_DecRef(part)
    assert error is not None
    _aside.error = error.with_traceback(traceback)
    return PRIVATE_USE


def _device_type() -> Callable[[], Any]:
    fetches = map(ctypes.pythonapi.PyErr_Fetch, *(repeat(ctypes.byref(part)) for part in _pending))
    handlers = (repeat(PRIVATE_USE).__next__, _put_aside)
    answers = map(operator.call, map(handlers.__getitem__, map(bool, repeat(_pending[0]))))
    return map(operator.itemgetter(1), zip(fetches, answers)).__next__


class Guard(DeviceGuardBase):
    type_ = staticmethod(_device_type())


class Hooks(HooksBase):
    def is_available(self) -> bool:
        return True

    def is_built(self) -> bool:
        return True

    def has_primary_context(self, device_index: int) -> bool:
        return True
