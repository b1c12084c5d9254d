"""Traces, made by JAX's profiler."""

import contextlib
import threading
import time
from collections.abc import Iterator
from os import PathLike
from typing import Any

import lazyxla
from lazyxla import profiler
from lazyxla.profiler import stop_trace as stop_trace


def start_trace(log_dir: str | PathLike[str]) -> None:
    """Records a trace from now on, which `stop_trace` writes to `log_dir`."""
    profiler.start_trace(log_dir)


def Trace(name: str, **kwargs: object) -> profiler.annotate:
    """A context manager that names a span of the host's time in the trace."""
    return profiler.annotate(name, **kwargs)


def trace_me(scope: str) -> profiler.annotate:
    """A decorator that names each call of a function in the trace."""
    return profiler.annotate(scope)


@contextlib.contextmanager
def StepTrace(name: str, **kwargs: object) -> Iterator[None]:
    """Marks a step in the trace, and ends it with `sync()`."""
    with profiler.annotate(name, **{"step_num": 0} | kwargs):
        yield
        lazyxla.sync()


def start_server(port: int, only_on_master: bool = True) -> profiler.Server | None:
    """Listens on loopback, for `trace`."""
    return None if only_on_master and lazyxla.distributed.local_rank() else profiler.Server(port)


def trace(
    service_addr: str,
    logdir: str,
    duration_ms: int = 1000,
    num_tracing_attempts: int = 3,
    host_tracer_level: int = 2,
    device_tracer_level: int = 1,
    delay_ms: int = 0,
    timeout_s: float = 120,
    interval_s: float = 5,
) -> None:
    """Writes to `logdir` a trace of the process whose `start_server` listens at `service_addr`."""
    time.sleep(delay_ms / 1000)
    request = service_addr, logdir, duration_ms, host_tracer_level, device_tracer_level, timeout_s
    for _ in range(num_tracing_attempts - 1):
        with contextlib.suppress(ConnectionError):
            return profiler.capture(*request)
        time.sleep(interval_s)
    return profiler.capture(*request)


def trace_detached(*args: Any, **kwargs: Any) -> threading.Thread:
    """`trace`, on a thread of its own."""
    thread = threading.Thread(target=trace, args=args, kwargs=kwargs)
    thread.start()
    return thread
