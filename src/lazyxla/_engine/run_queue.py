"""The runs that have been launched and have not finished, so that Python can record ahead of the device."""

from collections import deque

from lazyxla._backend import platform
from lazyxla._backend.program import Program
from lazyxla._diagnostics import events
from lazyxla._engine import interrupts
from lazyxla._engine.cut import Cut
from lazyxla._engine.failures import FailureLog
from lazyxla._engine.run import Run


class RunQueue:
    """Runs finish in the order of their launch. Their failures go into the log, and nothing here raises them."""

    def __init__(self, failures: FailureLog) -> None:
        self._failures = failures
        self._runs: deque[Run] = deque()

    def add(self, run: Run) -> None:
        self._runs.append(run)

    def clear(self) -> None:
        self._runs.clear()

    def wait(self, run: Run | None = None) -> None:
        """Waits for `run` and those before it, or for every run."""
        while not (run and run.is_finished) and self._runs:
            self._finish_oldest()

    def at_work(self) -> Run | None:
        """The run that the device has yet to complete. Any thread may ask."""
        return next((run for run in self._runs.copy() if not run.is_ready), None)

    def shorten_to(self, length: int) -> None:
        while len(self._runs) > length:
            self._finish_oldest()

    def wait_for_fallible_inputs(self, cut: Cut, program: Program | None) -> None:
        """A program must not overwrite anything with what it computes from a value that turns out to be lost.

        Nor may it go on with a step that has failed. A run of the same `program` is an earlier step, and so its
        skipped writes are not waited for.
        """
        has_writes = bool(cut.graph.writes.positions)
        unsafe = {run: run.spoilable if has_writes and not run.is_of(program) else run.fallible for run in self._runs}
        if any(unsafe.values()):
            for buffer in cut.buffers.values():
                if buffer.run in unsafe and buffer.output in unsafe[buffer.run]:
                    self.wait(buffer.run)

    def _finish_oldest(self) -> None:
        platform.refuse_if_forked()
        # After a failure the later runs are finished too, or a loop would always stay ahead of its error.
        for run in list(self._runs):
            with events.span(events.EXECUTE), interrupts.allowing_ctrl_c():
                run.block()
            with interrupts.lock:
                if self._runs and self._runs[0] is run:
                    run.finish(self._failures)
                    self._runs.popleft()
            if not (run.has_failed or run.fates):
                break
