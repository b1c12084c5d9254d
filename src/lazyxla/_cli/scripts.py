"""Runs a user's script as `python` would."""

import contextlib
import os
import runpy
import sys
import threading
import traceback
from collections.abc import Sequence
from pathlib import Path


def wait_for_threads() -> None:
    """As Python does at its end, which also tells idle pools of threads to stop."""
    with contextlib.suppress(KeyboardInterrupt):
        threading._shutdown()  # type: ignore[attr-defined]


def status_of(path: Path, arguments: Sequence[str]) -> int:
    """Runs the script and returns its exit status. Its traceback has none of our frames."""
    script = os.path.abspath(path)
    sys.argv, sys.path[0] = [script, *arguments], os.path.dirname(script)
    try:
        runpy.run_path(script, run_name="__main__")
    except SystemExit as request:
        if request.code is None or isinstance(request.code, int):
            return request.code or 0
        print(request.code, file=sys.stderr)
        return 1
    except BaseException as error:
        frames = error.__traceback__
        while frames and frames.tb_frame.f_code.co_filename != script:
            frames = frames.tb_next
        traceback.print_exception(error.with_traceback(frames))
        sys.last_value = error  # As after an uncaught error, so that a failed rank does not wait for its peers.
        return 130 if isinstance(error, KeyboardInterrupt) else 1
    return 0
