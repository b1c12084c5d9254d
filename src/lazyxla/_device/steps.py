"""Where one step ends and the next begins."""

import contextlib
import sys
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

import torch
from torch.optim.optimizer import register_optimizer_step_post_hook

from lazyxla import _settings
from lazyxla._diagnostics.registry import counters
from lazyxla._graph import tape
from lazyxla._runtime import executor, size_limit


class _ThreadState(threading.local):
    def __init__(self) -> None:
        #: How many `step` regions are open.
        self.depth = 0
        self.closures: list[tuple[Callable[[], Any], bool]] = []


_thread = _ThreadState()
_background = ThreadPoolExecutor(1, thread_name_prefix="lazyxla-closures")
_unfinished: list[Future[Any]] = []


def sync(wait: bool = False) -> None:
    """Runs everything that is pending as one program. With `wait`, also waits for it and raises its error."""
    counters["MarkStep"] += 1
    _end_step(wait)


def _end_step(wait: bool = False) -> None:
    size_limit.note_step()
    run = None if tape.is_empty() else executor.run_all()
    if wait or _settings.sync_wait.get():
        executor.wait()
        if run and run.failure:
            raise run.failure.exception()
    _raise_background_errors(block=False)
    while _thread.closures:
        closure, in_background = _thread.closures.pop(0)
        if in_background:
            _unfinished.append(_background.submit(closure))
        else:
            closure()


def wait() -> None:
    """Waits for the programs that have been launched, and for background closures. Launches nothing."""
    executor.wait()
    if not threading.current_thread().name.startswith("lazyxla-closures"):
        _raise_background_errors(block=True)


def _raise_background_errors(block: bool) -> None:
    while _unfinished and (block or _unfinished[0].done()):
        _unfinished.pop(0).result()


def after_step(closure: Callable[..., Any], args: tuple[Any, ...] = (), run_async: bool = False) -> None:
    """Calls `closure(*args)` once the current step has been launched, so that reading tensors does not split it.

    With `run_async`, the call is made on a background thread, and a later `sync` or `wait` raises its error.
    """
    if not callable(closure):
        raise TypeError(f"A step closure must be callable, but got {type(closure).__name__}")
    _thread.closures.append((lambda: closure(*args), run_async))


@contextlib.contextmanager
def step() -> Iterator[None]:
    """Makes the enclosed code one step, even if it holds several optimizer steps. Also a decorator."""
    if _thread.depth == 0:
        _end_step()
    _thread.depth += 1
    try:
        yield
    finally:
        _thread.depth -= 1
    if _thread.depth == 0:
        sync()


def _after_optimizer_step(optimizer: torch.optim.Optimizer, args: Any, kwargs: Any) -> None:
    if torch.compiler.is_compiling() or _thread.depth or (tape.is_empty() and not _thread.closures):
        return
    # The stack shows an outer optimizer's step. A count kept by hooks would be wrong after an exception.
    wrapper = sys._getframe(1)
    frame = wrapper.f_back
    while frame is not None:
        if frame.f_code is wrapper.f_code:
            return
        frame = frame.f_back
    _end_step()


def end_steps_at_optimizers() -> None:
    register_optimizer_step_post_hook(_after_optimizer_step)
