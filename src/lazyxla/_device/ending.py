"""Shows, when the process ends, the errors that no later call was left to raise."""

import ctypes
import sys
import traceback

from lazyxla._device import steps
from lazyxla._runtime import platform


def report_last_errors() -> None:
    if platform.is_forked():
        return
    try:
        steps.finish()
    except Exception as error:
        print("The last steps on the xla device failed:", file=sys.stderr)
        traceback.print_exception(error)
        _end_with_status_one()


def _end_with_status_one() -> None:
    """Python's exit handlers cannot set the status. C's can, and run once Python has closed its files."""
    libc = ctypes.CDLL(None)
    at_exit = libc["__cxa_atexit"]
    # They run in reverse order.
    at_exit(libc._exit, ctypes.c_void_p(1), None)
    at_exit(libc.fflush, None, None)
