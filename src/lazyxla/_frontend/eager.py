"""Eager mode, in which each op is a program of its own. Regions are still compiled whole."""

import time
from collections.abc import Callable
from typing import TypeVar

from lazyxla._diagnostics.registry import counters, metrics
from lazyxla._engine.engine import engine
from lazyxla._engine.modes import RunAtOnce
from lazyxla._engine.scope import scope

Result = TypeVar("Result")


class eager_mode:
    """Turns on or off, for the whole process, running each op as soon as it is called.

    As a call this lasts until the next one. As a context it lasts until the block ends. Code under `lazyxla.compile`
    or `lazyxla.step` is still one program.
    """

    def __init__(self, enabled: bool = True) -> None:
        self._before = is_on()
        engine.modes.turn(RunAtOnce(), enabled)

    def __enter__(self) -> None:
        pass

    def __exit__(self, *_: object) -> None:
        engine.modes.turn(RunAtOnce(), self._before)


def is_on() -> bool:
    """Whether each op runs as soon as it is called."""
    return RunAtOnce() in engine.modes.active


def run_at_once(record: Callable[[], Result]) -> Result:
    """Records a call and launches it."""
    result = record()
    if not (scope.region_depth or scope.launch_bans):
        start, compiles = time.perf_counter_ns(), counters.get("UncachedCompile")
        if engine.launch_all():
            spent = time.perf_counter_ns() - start
            metrics["EagerOpExecuteTime"].add(spent)
            if counters.get("UncachedCompile") != compiles:
                metrics["EagerOpCompileTime"].add(spent)
    return result
