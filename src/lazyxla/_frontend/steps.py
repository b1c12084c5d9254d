"""Where one step ends and the next begins."""

import contextlib
import threading
from collections.abc import Callable, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

import torch
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook

from lazyxla import _settings
from lazyxla._backend import cache, platform
from lazyxla._diagnostics import events, registry
from lazyxla._diagnostics.registry import counters
from lazyxla._engine import executor, failures, size_limit, transfer
from lazyxla._engine.run import Run
from lazyxla._frontend import backward, callers, optimizer_state
from lazyxla._ir import tape
from lazyxla._ir.cut import Cut


class _ThreadState(threading.local):
    def __init__(self) -> None:
        self.regions: list[Region] = []
        #: The end of the tape when an optimizer with no state yet began its step.
        self.first_step_from: Any = None
        self.closures: list[tuple[Callable[[], Any], bool]] = []


#: Called before the step is launched.
after_optimizer_step: list[Callable[[torch.optim.Optimizer], None]] = []

_thread = _ThreadState()
_background = ThreadPoolExecutor(1, thread_name_prefix="lazyxla-closures")
_unfinished: list[Future[Any]] = []


def sync(wait: bool = False) -> None:
    """Runs everything that is pending as one program. With `wait`, also waits for it and raises any new error."""
    counters["MarkStep"] += 1
    _end_step(wait)
    if path := _settings.metrics_file.get():
        with open(path, "a", encoding="utf-8") as file:
            file.write(f"[MetricsData; step={counters['MarkStep']}]\n{registry.report()}\n")


def is_in_region() -> bool:
    return bool(_thread.regions)


def launch() -> Run | None:
    size_limit.note_step()
    return None if tape.is_empty() else executor.run_all()


def _end_step(wait: bool = False) -> None:
    launch()
    events.note(events.STEP)
    if wait or _settings.sync_wait.get():
        executor.report_all()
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


def finish() -> None:
    """For the end of a process: waits, and raises any error that has not been raised yet."""
    wait()
    executor.report_all()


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


class Region(contextlib.ContextDecorator):
    """Code that is one step. What was pending before it runs first, so that its graph is the same each time."""

    def __init__(
        self,
        full_graph: bool = False,
        name: str | None = None,
        max_graphs: int | None = None,
        options: Mapping[str, Any] | None = None,
    ) -> None:
        if max_graphs is not None and max_graphs < 1:
            raise ValueError(f"max_different_graphs must be at least 1, but got {max_graphs}")
        self._full_graph, self._max_graphs = full_graph, max_graphs
        self._label = f"the compiled region {name!r}" if name else "the compiled region"
        self._graphs: set[Any] = set()
        self._options, self._outer_options = options, list[dict[str, Any]]()

    def __enter__(self) -> None:
        if not _thread.regions:
            launch()
        _thread.regions.append(self)
        if self._options is not None:
            self._outer_options.append(cache.set_options(self._options))
        if self._full_graph:
            executor.thread.objections.append(f"{self._label} has full_graph=True")

    def __exit__(self, kind: type[BaseException] | None, *_: Any) -> None:
        _thread.regions.pop()
        if self._full_graph:
            executor.thread.objections.pop()
        try:
            if kind is None and self._max_graphs is not None:
                self._count_graph(self._max_graphs)
            if kind is None and not _thread.regions:
                sync()
            elif kind is None and self._options is not None:
                launch()  # An inner region with options of its own cannot share a program.
        finally:
            if self._options is not None:
                cache.set_options(self._outer_options.pop())

    def _count_graph(self, limit: int) -> None:
        with executor.lock:
            key = Cut(tape.pending()).key
        if key not in self._graphs and len(self._graphs) == limit:
            raise RuntimeError(
                f"Maximum number of different graphs allowed per function exceeded: {self._label} has "
                f"max_different_graphs={limit}. A shape, a dtype or a branch has changed."
            )
        self._graphs.add(key)


def _after_optimizer_step(optimizer: torch.optim.Optimizer, args: Any, kwargs: Any) -> None:
    if torch.compiler.is_compiling():
        return
    optimizer_state.after_step(optimizer)
    _upload_initial_state()
    for hook in after_optimizer_step:
        hook(optimizer)
    if _thread.regions or (tape.is_empty() and not _thread.closures):
        return
    if callers.optimizer_depth() == 1:
        _end_step()


def _before_optimizer_step(optimizer: torch.optim.Optimizer, args: Any, kwargs: Any) -> None:
    if torch.compiler.is_compiling():
        return
    groups = [group["params"] for group in optimizer.param_groups if group["params"]]
    if any(parameters[0].device.type == "xla" for parameters in groups):
        optimizer_state.before_step(optimizer)
        for parameters in groups if failures.alive else ():
            backward.drop_lost_gradients(parameters)
    _thread.first_step_from = None if optimizer.state else tape.position()


def _upload_initial_state() -> None:
    """Makes inputs of the zeros that an optimizer starts from, so that its first step has the graph of the others."""
    start, _thread.first_step_from = _thread.first_step_from, None
    # Under SPMD they would be whole on every device.
    if start is not None and not platform.is_spmd():
        with executor.lock:
            for node in tape.since(start):
                if node.op.name in ("aten::zeros", "aten::zeros_like") and node.value is None:
                    zeros = transfer.upload(torch.zeros((), device="cpu"), node.op.data)
                    node.resolve(zeros.op, zeros.value)


def end_steps_at_optimizers() -> None:
    register_optimizer_step_pre_hook(_before_optimizer_step)
    register_optimizer_step_post_hook(_after_optimizer_step)
