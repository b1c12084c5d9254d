"""Shows, when the process ends, the errors that no later call was left to raise."""

import ctypes
import multiprocessing
import sys
import threading
import traceback

from lazyxla._backend import platform
from lazyxla._frontend import steps


def at_exit() -> None:
    if _show_last_errors():
        _end_with_status_one()


def watch_children() -> None:
    threading._register_atexit(_at_the_end_of_a_child)  # type: ignore[attr-defined]


def _at_the_end_of_a_child() -> None:
    if multiprocessing.parent_process() and _show_last_errors():
        for stream in sys.stdout, sys.stderr:
            stream.flush()
        raise SystemExit(1)


def _show_last_errors() -> bool:
    """Waits for the device, prints what failed, and returns whether anything did."""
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
    add_handler = libc["__cxa_atexit"]
    # The handlers run in reverse order.
    add_handler(libc._exit, ctypes.c_void_p(1), None)
    add_handler(libc.fflush, None, None)
