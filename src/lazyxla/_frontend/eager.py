"""Eager mode, in which each op is a program of its own. Regions are still compiled whole."""

import time
from collections.abc import Callable
from typing import Any

from lazyxla import _settings
from lazyxla._backend import platform
from lazyxla._diagnostics.registry import counters, metrics
from lazyxla._engine import executor
from lazyxla._frontend import observing, steps
from lazyxla._torch_private import OpOverload


class eager_mode:
    """Turns on or off, for the whole process, running each op as soon as it is called.

    As a call this lasts until the next one. As a context it lasts until the block ends. Code under `lazyxla.compile`
    or `lazyxla.step` is still one program.
    """

    def __init__(self, enabled: bool = True) -> None:
        self._before = is_on()
        observing.observe(_run_at_once, enabled)

    def __enter__(self) -> None:
        pass

    def __exit__(self, *_: Any) -> None:
        observing.observe(_run_at_once, self._before)


def is_on() -> bool:
    return _run_at_once in observing.observers


def _run_at_once(op: OpOverload, args: Any, kwargs: Any, record: Callable[[], Any]) -> Any:
    result = record()
    if not (steps.is_in_region() or executor.thread.objections):
        start, compiles = time.perf_counter_ns(), counters.get("UncachedCompile")
        if steps.launch():
            spent = time.perf_counter_ns() - start
            metrics["EagerOpExecuteTime"].add(spent)
            if counters.get("UncachedCompile") != compiles:
                metrics["EagerOpCompileTime"].add(spent)
    return result


platform.once_set(_settings.eager.get, eager_mode)
