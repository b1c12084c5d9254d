"""One execution of a program, and what became of its outputs."""

import contextlib
import time
import weakref
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import jax
import numpy as np

from lazyxla._backend.program import Program
from lazyxla._diagnostics.registry import metrics
from lazyxla._engine.failures import Failure, FailureLog, Fate
from lazyxla._ir.op import RECEIVED
from lazyxla._lowering.context import Check

_DEVICE_ERRORS = (jax.errors.JaxRuntimeError, ValueError)


class Launch(NamedTuple):
    """What a run keeps until it has finished. It holds no input, whose memory could otherwise not be freed."""

    program: Program
    findings: jax.Array
    #: Two columns: the run that computes each of the program's arrays, if any, and which of its outputs that is.
    origins: tuple[Sequence["Run | None"], Sequence[int]]
    #: The fates that the host had given to nodes of the graph, by position.
    verdicts: Mapping[int, Fate]
    #: The serial numbers of the ops with checks, and a range with those of all ops.
    checked: Sequence[int]
    serials: range
    #: The time, by `time.perf_counter_ns`.
    started: int


class Run:
    """A launched program. It is finished once the host has waited for it and examined its checks."""

    def __init__(self, launch: Launch) -> None:
        #: What became of the outputs that depend on a failure, by their index.
        self.fates: dict[int, Fate] = {}
        self.fallible, self.spoilable = launch.program.fallible, launch.program.spoilable
        #: Something went wrong in this very run, and not only in one that it depends on.
        self.has_failed = False
        self._program = weakref.ref(launch.program)
        self._launch: Launch | None = launch
        # The run is counted now, and its time is filled in at the end.
        self._metric = metrics["ExecuteTime"]
        self._sample = self._metric.add(0)

    @property
    def is_finished(self) -> bool:
        return self._launch is None

    @property
    def is_ready(self) -> bool:
        """Whether the device is done with it."""
        return (launch := self._launch) is None or launch.findings.is_ready()  # type: ignore[attr-defined]

    def is_of(self, program: Program | None) -> bool:
        return program is not None and self._program() is program

    def block(self) -> None:
        """Waits for the program, and changes nothing. `finish` deals with any error."""
        if launch := self._launch:
            with contextlib.suppress(*_DEVICE_ERRORS):
                launch.findings.block_until_ready()

    def finish(self, log: FailureLog) -> None:
        """Examines the program's checks. Earlier runs must have finished."""
        if (launch := self._launch) is None:
            return
        try:
            found = np.asarray(launch.findings).tolist()
        except _DEVICE_ERRORS as error:
            inherited = [failure for fate in _fates_of_inputs(launch).values() for failure in fate.failures]
            lost = Fate((inherited[0] if inherited else log.add(Failure.of(error)),), has_value=False)
            self.fates, self.has_failed = dict.fromkeys(range(len(launch.program.outputs)), lost), True
        else:
            if log.alive:
                self._inherit(launch)
            if any(found[start] for start in launch.program.check_offsets):
                self._examine(launch, found, log)
        self._metric.revise(self._sample, time.perf_counter_ns() - launch.started)
        self._launch = None

    def _inherit(self, launch: Launch) -> None:
        """Passes the fates of the inputs on to the outputs that depend on them."""
        fates = _fates_of_inputs(launch)
        for position, instruction in enumerate(launch.program.graph.instructions if fates else ()):
            if sources := [fates[source] for source in (position, *instruction.inputs) if source in fates]:
                fates[position] = _combined(sources)
        self.fates = {index: fates[output] for index, output in enumerate(launch.program.outputs) if output in fates}

    def _examine(self, launch: Launch, found: list[float], log: FailureLog) -> None:
        """Makes a failure of each check that failed, and gives the outputs that it spoils their fate."""
        program, fallout = launch.program, launch.program.fallout
        self.has_failed = True
        # By the bit of each op that failed, the failures behind it. An op that got junk is not at fault itself.
        blame: dict[int, tuple[Failure, ...]] = {}

        def behind(faults: int) -> tuple[Failure, ...]:
            return tuple(dict.fromkeys(each for bit, blamed in blame.items() if faults & bit for each in blamed))

        # One bad value on another rank is one failure here, however many collectives it came through.
        from_peers: dict[str, tuple[Failure, ...]] = {}
        for index, kind, message in _failed_checks(program.checks, found):
            fault, serial, bit = fallout.faults[index], launch.checked[index], 1 << index
            is_received = program.graph.ops[fault.time].name == RECEIVED
            earlier = behind(fallout.spoilers[fault.time]) or from_peers.get(message)
            blame[bit] = earlier or (log.add(Failure(kind, message, serial, fault.is_assertion)),)
            if is_received:
                from_peers[message] = blame[bit]
            if fallout.step_enders & bit:
                log.note_skipped(range(serial, launch.serials.stop))
                for failure in blame[bit]:
                    failure.is_of_every_rank |= is_received
        failed = sum(blame)
        for index, output in enumerate(program.outputs):
            if fallout.spoilers[output] & failed:
                has_value = not fallout.spoilers[fallout.version_left(output, failed)] & failed
                own = Fate(behind(fallout.spoilers[output]), has_value)
                self.fates[index] = _combined([self.fates[index], own]) if index in self.fates else own


def _failed_checks(checks: Sequence[Sequence[Check]], found: list[float]) -> Iterator[tuple[int, type[Exception], str]]:
    """The first failed check of each op that has one. `found` has each check's flag and then its values."""
    start = 0
    for index, own in enumerate(checks):
        has_failed = False
        for check in own:
            if found[start] and not has_failed:
                has_failed = True
                yield index, check.error, check.describe(found[start + 1 : start + 1 + check.width])
            start += 1 + check.width


def _fates_of_inputs(launch: Launch) -> dict[int, Fate]:
    origins = zip(launch.program.arrays, *launch.origins)
    fates = {position: run.fates[output] for position, run, output in origins if run and output in run.fates}
    return {position: fate for position, fate in sorted({**fates, **launch.verdicts}.items()) if fate.errors()}


def _combined(fates: Sequence[Fate]) -> Fate:
    behind = dict.fromkeys(failure for fate in fates for failure in fate.failures)
    return Fate(tuple(behind), all(fate.has_value for fate in fates))
