"""One execution of a program, and what became of it."""

import time
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
import torch

from lazyxla._diagnostics.registry import metrics
from lazyxla._graph.cut import Step
from lazyxla._graph.node import Node
from lazyxla._lowering.context import Check
from lazyxla._runtime.program import Program


class Failure(NamedTuple):
    """An error to raise again and again, without a traceback that would keep tensors alive."""

    kind: type[Exception]
    message: str

    @classmethod
    def of(cls, error: BaseException) -> "Failure":
        if "RESOURCE_EXHAUSTED" in str(error) or "Out of memory" in str(error):
            return cls(torch.OutOfMemoryError, f"The xla device ran out of memory: {error}")
        return cls(RuntimeError, f"A program failed on the xla device: {error or type(error).__name__}")

    def exception(self) -> Exception:
        error = self.kind(self.message)
        error.add_note("This happened in the xla step that wrote the tensor, which raises it until it is overwritten.")
        return error


class Run:
    #: Whether any run has failed. Until one does, nothing needs to look for failed inputs.
    any_failed = False

    def __init__(self) -> None:
        #: The failure of the whole run, and those that single outputs have from failed inputs.
        self.failure: Failure | None = None
        self.inherited: dict[int, Failure] = {}
        self._unfinished: tuple[Any, ...] | None = None

    def fail(self, failure: Failure) -> None:
        self.failure = failure
        Run.any_failed = True

    def start(self, program: Program, findings: jax.Array, origins: Sequence[Any], started: int) -> None:
        metric = metrics["ExecuteTime"]
        self._unfinished = (program, findings, origins, metric, metric.add(0), started)

    @property
    def is_finished(self) -> bool:
        return self._unfinished is None

    def finish(self) -> None:
        """Waits for the program and examines its checks. Earlier runs must have finished."""
        if self._unfinished is None:
            return
        program, findings, origins, metric, sample, started = self._unfinished
        try:
            found = np.asarray(findings.block_until_ready()).tolist()
        except (jax.errors.JaxRuntimeError, ValueError) as error:
            self.fail(Failure.of(error))
        else:
            if Run.any_failed:
                inputs = {slot: failure for slot, origin in zip(program.arrays, origins) if (failure := _of(origin))}
                tainted = spread(inputs, program.steps)
                self.inherited = {at: tainted[slot] for at, slot in enumerate(program.outputs) if slot in tainted}
            if failure := _first_failure(program.checks, found):
                self.fail(failure)
        metric.revise(sample, time.perf_counter_ns() - started)
        self._unfinished = None


def _first_failure(checks: Sequence[Check], found: list[float]) -> Failure | None:
    """`found` has, for each check, whether it failed and then its values."""
    start = 0
    for check in checks:
        if found[start]:
            return Failure(check.error, check.describe(found[start + 1 : start + 1 + check.width]))
        start += 1 + check.width
    return None


def failure_of(node: Node) -> Failure | None:
    """What is known to be wrong with a computed node."""
    return _of(node.origin)


def _of(origin: tuple[Run, int] | None) -> Failure | None:
    if origin is None:
        return None
    run, output = origin
    return run.inherited.get(output) or run.failure


def spread(failures: dict[int, Failure], steps: Sequence[Step]) -> dict[int, Failure]:
    """Adds to the failed slots every slot that depends on one."""
    if failures:
        for slot, step in enumerate(steps):
            for source in step.inputs:
                if source in failures:
                    failures.setdefault(slot, failures[source])
    return failures
