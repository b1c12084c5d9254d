"""One execution of a program, and what became of it."""

import contextlib
import time
import weakref
from collections.abc import Sequence
from typing import NamedTuple

import jax
import numpy as np

from lazyxla._backend.program import Program
from lazyxla._diagnostics.registry import Metric, metrics
from lazyxla._engine import failures
from lazyxla._engine.failures import Failure, Fate
from lazyxla._ir.cut import Cut
from lazyxla._ir.node import RECEIVED, Node
from lazyxla._lowering.context import Check

#: A run, and the place of one of its outputs.
Origin = tuple["Run", int]

_DEVICE_ERRORS = (jax.errors.JaxRuntimeError, ValueError)


class _Unfinished(NamedTuple):
    program: Program
    findings: jax.Array
    #: Where the values that it uses came from, by slot.
    origins: list[Origin | None]
    #: The serial numbers of its ops with checks, and a range with those of all its ops.
    checked: list[int]
    serials: range
    metric: Metric
    sample: list[float]
    started: int


class Run:
    def __init__(self) -> None:
        #: What became of the outputs that depend on a failure, by their place.
        self.fates: dict[int, Fate] = {}
        #: As for its program.
        self.fallible: frozenset[int] = frozenset()
        self.spoilable: frozenset[int] = frozenset()
        self._program: weakref.ref[Program] | None = None
        self.has_failed = False
        self._unfinished: _Unfinished | None = None

    def start(self, program: Program, cut: Cut, findings: jax.Array, started: int) -> None:
        nodes, metric = cut.nodes, metrics["ExecuteTime"]
        # After a failure, a pending node can stand for a value that is out of date.
        origins = [node.origin for node in (nodes if failures.alive else nodes[: cut.leaves])]
        checked = [nodes[cause.position].serial for cause in program.fallout.causes]
        self.fallible, self.spoilable, self._program = program.fallible, program.spoilable, weakref.ref(program)
        self._unfinished = _Unfinished(program, findings, origins, checked, cut.serials, metric, metric.add(0), started)

    def ran_another_than(self, program: Program | None) -> bool:
        return self._program is not None and (program is None or self._program() is not program)

    def fail(self, failure: Failure, outputs: int) -> None:
        self.fates, self.has_failed = dict.fromkeys(range(outputs), Fate((failure,), has_value=False)), True

    @property
    def is_finished(self) -> bool:
        return self._unfinished is None

    def block(self) -> None:
        """Waits for the program, and changes nothing. `finish` deals with any error."""
        if unfinished := self._unfinished:
            with contextlib.suppress(*_DEVICE_ERRORS):
                unfinished.findings.block_until_ready()

    def finish(self) -> None:
        """Examines the program's checks. Earlier runs must have finished."""
        if (unfinished := self._unfinished) is None:
            return
        try:
            found = np.asarray(unfinished.findings.block_until_ready()).tolist()
        except _DEVICE_ERRORS as error:
            inherited = [each for fate in _fates_by_slot(unfinished).values() for each in fate.failures]
            self.fail(inherited[0] if inherited else failures.found(Failure.of(error)), len(unfinished.program.outputs))
        else:
            if failures.alive:
                self._inherit(unfinished)
            if any(found[start] for start in unfinished.program.verdicts):
                self._examine(unfinished, found)
        unfinished.metric.revise(unfinished.sample, time.perf_counter_ns() - unfinished.started)
        self._unfinished = None

    def _inherit(self, unfinished: _Unfinished) -> None:
        fates = _fates_by_slot(unfinished)
        for slot, step in enumerate(unfinished.program.steps if fates else ()):
            if sources := [fates[source] for source in (slot, *step.inputs) if source in fates]:
                fates[slot] = _combined(sources)
        self.fates = {at: fates[slot] for at, slot in enumerate(unfinished.program.outputs) if slot in fates}

    def _examine(self, unfinished: _Unfinished, found: list[float]) -> None:
        program, fallout = unfinished.program, unfinished.program.fallout
        self.has_failed = True
        # By the bit of each op that failed, the failures behind it. An op that got junk is not at fault itself.
        blame: dict[int, tuple[Failure, ...]] = {}

        def behind(causes: int) -> tuple[Failure, ...]:
            return tuple(dict.fromkeys(each for bit, blamed in blame.items() if causes & bit for each in blamed))

        # One bad value on another rank is one failure here, however many collectives it came through.
        from_peers: dict[str, tuple[Failure, ...]] = {}
        for index, (kind, message) in _errors(program.checks, found):
            cause, serial, bit = fallout.causes[index], unfinished.checked[index], 1 << index
            is_received = program.steps[cause.position].op.name == RECEIVED
            earlier = behind(fallout.spoilers[cause.position]) or from_peers.get(message)
            blame[bit] = earlier or (failures.found(Failure(kind, message, serial, cause.is_assertion)),)
            if is_received:
                from_peers[message] = blame[bit]
            if fallout.step_enders & bit:
                failures.skipped.append(range(serial, unfinished.serials.stop))
                for failure in blame[bit]:
                    failure.is_of_every_rank |= is_received
        failed = sum(blame)
        for at, slot in enumerate(program.outputs):
            if fallout.spoilers[slot] & failed:
                has_value = not fallout.spoilers[fallout.version_left(slot, failed)] & failed
                own = Fate(behind(fallout.spoilers[slot]), has_value)
                self.fates[at] = _combined([self.fates[at], own]) if at in self.fates else own


def _errors(checks: Sequence[Sequence[Check]], found: list[float]) -> list[tuple[int, tuple[type[Exception], str]]]:
    """The first failed check of each op that has one. `found` has, for each check, its verdict and then its values."""
    errors, start = {}, 0
    for index, own in enumerate(checks):
        for check in own:
            if found[start] and index not in errors:
                errors[index] = check.error, check.describe(found[start + 1 : start + 1 + check.width])
            start += 1 + check.width
    return list(errors.items())


def _fates_by_slot(unfinished: _Unfinished) -> dict[int, Fate]:
    fates = {slot: origin[0].fates.get(origin[1]) for slot, origin in enumerate(unfinished.origins) if origin}
    return {slot: fate for slot, fate in fates.items() if fate and fate.errors()}


def _combined(fates: Sequence[Fate]) -> Fate:
    behind = dict.fromkeys(failure for fate in fates for failure in fate.failures)
    return Fate(tuple(behind), all(fate.has_value for fate in fates))


def origin_with(fate: Fate) -> Origin:
    """For a node whose fate the host has decided."""
    run = Run()
    run.fates[0] = fate
    return run, 0


def fate_of(node: Node) -> Fate | None:
    """What is known to be wrong with a node."""
    return node.origin and node.origin[0].fates.get(node.origin[1])


def errors_of(node: Node) -> list[Failure]:
    fate = fate_of(node)
    return fate.errors() if fate else []


def is_lost(node: Node) -> bool:
    """Whether a failure is known to have left the node with no value."""
    fate = fate_of(node)
    return fate is not None and not fate.has_value


def can_be_lost(node: Node) -> bool:
    """Whether a computed node has been lost or ever could have been. It does not depend on how far the device is."""
    return node.origin is not None and (node.origin[1] in node.origin[0].fallible or is_lost(node))
