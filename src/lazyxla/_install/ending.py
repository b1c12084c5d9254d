"""Shows, when the process ends, the errors that no later call was left to raise."""

import atexit
import ctypes
import multiprocessing
import sys
import threading
import traceback

from lazyxla._backend import platform
from lazyxla._frontend import steps


def watch() -> None:
    atexit.register(_at_exit)
    threading._register_atexit(_at_the_end_of_a_child)  # type: ignore[attr-defined]


def _at_exit() -> None:
    if _show_last_errors():
        _end_with_status_one()


def _at_the_end_of_a_child() -> None:
    """A process that `multiprocessing` forked calls no exit handlers, but it does end its threads."""
    if multiprocessing.parent_process() and _show_last_errors():
        for stream in sys.stdout, sys.stderr:
            stream.flush()
        raise SystemExit(1)


def _show_last_errors() -> bool:
    """Whether there were any."""
    if platform.is_forked():
        return False
    try:
        steps.finish()
    except (Exception, SystemExit) as error:
        print("The last steps on the xla device failed:", file=sys.stderr)
        traceback.print_exception(error)
        return True
    return False


def _end_with_status_one() -> None:
    """Python's exit handlers cannot set the status. C's can, and run once Python has closed its files."""
    libc = ctypes.CDLL(None)
    at_exit = libc["__cxa_atexit"]
    # They run in reverse order.
    at_exit(libc._exit, ctypes.c_void_p(1), None)
    at_exit(libc.fflush, None, None)
