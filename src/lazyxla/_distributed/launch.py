"""Starts one process for each device, and ends them all if one fails."""

import contextlib
import dataclasses
import multiprocessing
import multiprocessing.connection
import os
import shutil
import signal
import subprocess
import sys
import tempfile
import threading
import time
import traceback
from collections.abc import Callable, Sequence
from multiprocessing.connection import Connection
from typing import Any

import torch
from torch.multiprocessing import ProcessExitedException, ProcessRaisedException

from lazyxla import _jax_private, _requirements, _settings
from lazyxla._backend import platform, topology, tpu
from lazyxla._backend.topology import Topology
from lazyxla._engine import interrupts
from lazyxla._engine.engine import engine
from lazyxla._engine.ranks import end_now
from lazyxla._frontend import steps

#: What a rank sends when its function has returned. A rank that fails sends the time and its traceback.
_DONE = "done"
#: How long a rank that handles SIGTERM has to end, as under `torch.multiprocessing`. It may be saving a checkpoint.
_SECONDS_OF_GRACE = 30
_SECONDS_FOR_A_SIGNAL_TO_ARRIVE = 0.2


def local_device_count() -> int:
    """How many processes `spawn` starts. Starts no runtime in this process."""
    place = topology.current()
    if place.world_size > 1 or place.folder:
        return place.local_world_size
    if platform.is_spmd() or place.is_alone:
        return 1
    if platform.expected() == "cpu":
        return _settings.cpu_devices.get()
    _requirements.require_plugin(platform.expected())
    if platform.expected() == "tpu" and tpu.current_slice():
        return _jax_private.count_tpu_chips()  # The probe below would wait for the other hosts.
    # The cores of one TPU chip share their coordinates, and cannot go to different processes.
    count = "len({str(getattr(device, 'coords', device)) for device in jax.local_devices(backend=sys.argv[1])})"
    probe = f"import sys, jax; print({count})"
    done = subprocess.run([sys.executable, "-c", probe, platform.expected()], capture_output=True, text=True)
    if done.returncode:
        raise _requirements.cannot_start(platform.expected(), done.stderr.strip().splitlines()[-1])
    return int(done.stdout)


def spawn(
    function: Callable[..., object],
    args: Sequence[object] = (),
    processes: int | None = None,
    join: bool = True,
    daemon: bool = False,
    start_method: str = "spawn",
) -> "Job | None":
    """Calls `function(rank, *args)` in one process for each device, or in `processes` of them.

    With one process, or under `torchrun`, which has started them already, the call is made in this process.
    Without `join`, this returns a `Job` to wait on.
    """
    platform.refuse_a_late_change()
    available = local_device_count()
    place = topology.current()
    if place.folder:
        raise RuntimeError("spawn was called inside a process that spawn started")
    if processes is not None and (processes < 1 or (processes > available and platform.expected() != "cpu")):
        remedy = ". A preview has as many as --ranks says." if place.is_alone else ""
        raise ValueError(f"Cannot start {processes} processes on a host with {available} devices{remedy}")
    count = processes or available
    if place.world_size > 1 or (count == 1 and join):
        function(place.rank, *args)
        return None
    if start_method == "fork" and platform.is_started():
        raise RuntimeError("start_method='fork' cannot follow a use of the xla device in this process. Use 'spawn'.")
    job = Job(function, args, count, daemon, start_method)
    if not join:
        return job
    job.join()
    return None


class Job:
    """The processes that `spawn` started. A thread watches them, and ends them all once any has failed."""

    def __init__(
        self, function: Callable[..., object], args: Sequence[object], count: int, daemon: bool, method: str
    ) -> None:
        context: Any = multiprocessing.get_context(method)
        self.processes: list[Any] = []
        self._reports: list[Connection] = []
        places = _places(count)
        self._folder = tempfile.mkdtemp(prefix="lazyxla-")
        self._error: BaseException | None = None
        #: The ranks that have ended with an error, and only wait to be killed.
        self._failed: set[int] = set()
        self._is_interrupted = False
        try:
            for place in places:
                report, sender = context.Pipe()
                place = dataclasses.replace(place, folder=self._folder)
                arguments = place, sender, function, args, method == "fork"
                process = context.Process(target=_run_rank, args=arguments, daemon=daemon)
                process.start()
                sender.close()
                self.processes.append(process)
                self._reports.append(report)
        except BaseException:
            self._kill()
            raise
        self._ended = threading.Event()
        threading.Thread(target=self._supervise, name="lazyxla-supervisor", daemon=True).start()

    def pids(self) -> list[int]:
        """The processes' ids, by rank."""
        return [process.pid for process in self.processes]

    def join(self, timeout: float | None = None) -> bool:
        """Whether the job has ended within `timeout`. Raises the error of the rank that failed first."""
        try:
            has_ended = self._ended.wait(timeout)
        except BaseException:
            self._is_interrupted = True
            try:
                self._ended.wait()
            finally:
                self._kill()  # A second Ctrl-C ends the grace.
            raise
        if self._error:
            raise self._error
        return has_ended

    def _supervise(self) -> None:
        try:
            self._watch()
        except BaseException as error:
            self._error = error
        finally:
            self._ask_to_stop()
            self._kill()
            self._ended.set()

    def _watch(self) -> None:
        """Returns when every rank has ended well, and raises for the first that has not."""
        running = set(range(len(self.processes)))
        done: set[int] = set()
        while running and not self._is_interrupted:
            # A rank's own children may keep its pipe open, so its end is polled for as well.
            multiprocessing.connection.wait([self._reports[rank] for rank in running - done], timeout=0.05)
            errors = []
            for rank in sorted(running):
                # In this order, so that a report sent just before the end is not missed.
                code, report = self.processes[rank].exitcode, _receive(self._reports[rank])
                if report == _DONE:
                    done.add(rank)
                if isinstance(report, tuple):
                    errors.append((*report, rank))
                    self._failed.add(rank)
                elif code == 0 and rank in done:
                    running.remove(rank)
                elif code is not None:
                    # A rank that died says nothing, and is the cause of what the others report.
                    raise self._exit_error(rank, code)
            if errors:
                _, text, rank = min(errors)
                message = f"\n\n-- Rank {rank} ended with this error:\n{text}"
                raise ProcessRaisedException(message, rank, self.processes[rank].pid)

    def _exit_error(self, rank: int, code: int) -> ProcessExitedException:
        name = signal.Signals(-code).name if code < 0 else None
        cause = f"was killed by signal {name}" if name else f"exited early with code {code}"
        return ProcessExitedException(f"Rank {rank} {cause}", rank, self.processes[rank].pid, code, name)

    def _ask_to_stop(self) -> None:
        for process, report in zip(self.processes, self._reports):
            if process.is_alive():
                with contextlib.suppress(OSError):
                    report.send(None)
        deadline = time.monotonic() + _SECONDS_OF_GRACE
        for rank, (process, report) in enumerate(zip(self.processes, self._reports)):
            while rank not in self._failed and process.is_alive() and time.monotonic() < deadline:
                process.join(0.05)
                if isinstance(_receive(report), tuple):
                    self._failed.add(rank)

    def _kill(self) -> None:
        for process in self.processes:
            process.kill()
        for process in self.processes:
            process.join()
        shutil.rmtree(self._folder, ignore_errors=True)


def _places(count: int) -> list[Topology]:
    """Those of this host's ranks. On a TPU slice each host calls `spawn`, and all their ranks are one job."""
    is_on_a_tpu = platform.expected() == "tpu"
    if is_on_a_tpu and (found := tpu.current_slice()):
        places = [topology.among_hosts(*found, rank, count) for rank in range(count)]
    else:
        places = [Topology(rank, count, rank, count) for rank in range(count)]
    if is_on_a_tpu:
        tpu.process_grid(places[0])  # For its error, before any process starts.
    return places


def _receive(report: Connection) -> str | tuple[float, str] | None:
    try:
        return report.recv() if report.poll() else None
    except (EOFError, ConnectionError):
        return None


def _run_rank(
    place: Topology,
    report: Connection,
    function: Callable[..., object],
    args: Sequence[object],
    is_forked: bool,
) -> None:
    """The whole life of a process that `spawn` started."""
    if is_forked:
        torch.set_num_threads(1)  # The parent's OpenMP threads are not here, and a parallel op would wait for them.
    topology.assume(place)
    has_failed = threading.Event()
    watch = (place, report, has_failed)
    threading.Thread(target=_end_with_the_job, args=watch, name="lazyxla-job-watch", daemon=True).start()
    try:
        engine.start()
        try:
            function(place.rank, *args)
        except SystemExit as request:
            if request.code not in (None, 0):
                raise
        steps.finish()
        engine.ranks.leave()
    except BaseException:
        sys.stdout.flush()
        has_failed.set()
        with contextlib.suppress(OSError):
            report.send((time.monotonic(), traceback.format_exc()))
        # Staying until the job is ended keeps peers from losing their connection, which aborts them.
        time.sleep(_SECONDS_OF_GRACE)
        end_now(1)
    report.send(_DONE)


def _end_with_the_job(place: Topology, report: Connection, has_failed: threading.Event) -> None:
    """Waits until the parent asks for the end, or dies."""
    parent = multiprocessing.parent_process()
    assert parent is not None and place.folder is not None
    multiprocessing.connection.wait([report, parent.sentinel])
    if not parent.is_alive():
        shutil.rmtree(place.folder, ignore_errors=True)
    # A signal to the whole group may have reached the parent first. A second signal would interrupt the rank's save.
    time.sleep(_SECONDS_FOR_A_SIGNAL_TO_ARRIVE)
    if not has_failed.is_set() and interrupts.received.isdisjoint((signal.SIGINT, signal.SIGTERM)):
        os.kill(os.getpid(), signal.SIGTERM)
    time.sleep(_SECONDS_OF_GRACE)
    os._exit(1)
