"""Where one step ends and the next begins."""

import threading
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor

from lazyxla import _settings
from lazyxla._diagnostics import events, registry
from lazyxla._diagnostics.registry import counters
from lazyxla._engine.engine import engine
from lazyxla._engine.scope import scope


class _ThreadState(threading.local):
    def __init__(self) -> None:
        #: What `after_step` has been given, and whether each is for the background.
        self.closures: list[tuple[Callable[[], object], bool]] = []


_thread = _ThreadState()
_background = ThreadPoolExecutor(1, thread_name_prefix="lazyxla-closures")
_unfinished: list[Future[object]] = []


def sync(wait: bool = False) -> None:
    """Runs everything that is pending as one program. With `wait`, also waits for it and raises any new error."""
    if scope.is_watched and not wait:
        return  # A captured function ends its step itself.
    counters["MarkStep"] += 1
    end_step(wait)
    if path := _settings.metrics_file.get():
        registry.append_report(path)


def count_closures() -> int:
    return len(_thread.closures)


def end_step(wait: bool = False) -> None:
    """Launches everything that is pending, and calls the step's closures."""
    engine.launch_all()
    events.note(events.STEP)
    if wait or _settings.sync_wait.get():
        engine.raise_unreported()
    _raise_background_errors(block=False)
    while _thread.closures:
        closure, in_background = _thread.closures.pop(0)
        if in_background:
            _unfinished.append(_background.submit(closure))
        else:
            closure()


def wait() -> None:
    """Waits for the programs that have been launched, and for background closures. Launches nothing."""
    engine.runs.wait()
    if not threading.current_thread().name.startswith("lazyxla-closures"):
        _raise_background_errors(block=True)


def finish() -> None:
    """For the end of a process: waits, and raises any error that has not been raised yet."""
    wait()
    engine.raise_unreported()


def _raise_background_errors(block: bool) -> None:
    while _unfinished and (block or _unfinished[0].done()):
        _unfinished.pop(0).result()


def after_step(closure: Callable[..., object], args: tuple[object, ...] = (), run_async: bool = False) -> None:
    """Calls `closure(*args)` once the current step has been launched, so that reading tensors does not split it.

    With `run_async`, the call is made on a background thread, and a later `sync` or `wait` raises its error.
    """
    if not callable(closure):
        raise TypeError(f"A step closure must be callable, but got {type(closure).__name__}")
    _thread.closures.append((lambda: closure(*args), run_async))
