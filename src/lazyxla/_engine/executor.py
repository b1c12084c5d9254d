"""Runs pending nodes, with a bounded number of programs in flight, and raises what goes wrong in them."""

import os
import time
from collections import deque
from collections.abc import Callable, Iterable, Mapping, Sequence
from itertools import count, repeat
from typing import NoReturn

import torch

from lazyxla import _settings
from lazyxla._backend import allocator, cache, capacity, dumps, platform
from lazyxla._backend.program import Program
from lazyxla._diagnostics import events
from lazyxla._diagnostics.registry import metrics
from lazyxla._engine import collector, failures, host_integers, interrupts, recovery
from lazyxla._engine.failures import Failure, Fate
from lazyxla._engine.interrupts import lock
from lazyxla._engine.run import Run, errors_of, is_lost, origin_with
from lazyxla._engine.threads import thread
from lazyxla._ir import tape
from lazyxla._ir.cut import Cut
from lazyxla._ir.node import GONE, Node

#: Called before each cut, to let go of nodes that should not count as held.
before_cut: list[Callable[[], None]] = []

#: A program takes its memory when it is launched, not when it starts. One this large waits for those before it.
_TOO_LARGE_TO_QUEUE = 64 << 20

_in_flight: deque[Run] = deque()

Selection = Callable[[], list[Node]]


def run_all() -> Run | None:
    """Launches everything that is pending as one program. Then raises any known failure that it depends on."""
    met = [failure for failure in failures.unreported if failure.is_assertion]
    run = _run(tape.pending, met)
    if (met := [failure for failure in met if failure in failures.unreported]) and not thread.is_bystander:
        report(met)
    return run


def compute(targets: Sequence[Node]) -> None:
    """Runs what `targets` need, waits for them, and raises the error of any that failed."""
    if any(node.value is None for node in targets):
        _run(lambda: tape.ancestors(targets), [])
    for node in targets:
        if node.origin is not None:
            wait(node.origin[0])
    if failures.alive:
        _raise_for_a_read(targets)


def _raise_for_a_read(targets: Sequence[Node]) -> None:
    unreported = list(failures.unreported)
    errors = [failure for node in targets for failure in errors_of(node)]
    errors = errors or [failure for failure in unreported if failure.is_assertion]
    errors += [failure for failure in unreported if failure.is_of_every_rank]
    if not errors:
        return
    if not thread.is_bystander or any(map(is_lost, targets)):
        report(errors)
    # A handler saves the state from before the bad step, and the error stays for the loop or for the exit.
    with lock:
        wait()
        for callback in failures.before_raising:
            callback()


def report(errors: Sequence[Failure], blamed: Mapping[Node, Failure] | None = None) -> NoReturn:
    """Raises the first. The program then knows of them all, and the pending work that they spoil is dropped."""
    with lock:
        if new := [failure for failure in errors if failure in failures.unreported]:
            wait()
            recovery.discard_spoiled(new, blamed)
            for callback in failures.before_raising:
                callback()
            for failure in new:
                failures.unreported.pop(failure, None)
    raise errors[0].exception()


def report_all() -> None:
    """Waits for every run, and raises if any failure has not been raised yet."""
    wait()
    if failures.unreported:
        report(list(failures.unreported))


def has_array(node: Node) -> bool:
    return node.value is not None and node.value is not GONE


def wait(run: Run | None = None) -> None:
    """Waits for `run` and those before it, or for every run."""
    while not (run and run.is_finished) and _in_flight:
        _finish_oldest()


def _finish_oldest() -> None:
    platform.current()
    # After a failure the later runs are finished too, or a loop would always stay ahead of its error.
    for run in list(_in_flight):
        with events.span(events.EXECUTE), interrupts.allowing_ctrl_c():
            run.block()
        with lock:
            if _in_flight and _in_flight[0] is run:
                run.finish()
                _in_flight.popleft()
        if not (run.has_failed or run.fates):
            break


def refuse_while_tracing(action: str) -> None:
    if thread.tracing:
        raise RuntimeError(f"{action}, but the function is being traced")


def abandon(nodes: Iterable[Node], kind: type[Exception], message: str) -> None:
    """Makes pending nodes that can never run raise this error when they are used."""
    origin = origin_with(Fate((Failure(kind, message),), has_value=False))
    for node in nodes:
        node.resolve(node.op.data, GONE, origin)


def _run(select: Selection, met: list[Failure]) -> Run | None:
    """Adds to `met` the failures, known before this call, that the selected nodes depend on."""
    platform.refuse_if_forked()
    with lock:
        run = _cut_and_launch(select, met)
    limit = _settings.max_steps_in_flight.get()
    while len(_in_flight) > limit:
        _finish_oldest()
    return run


def _cut_and_launch(select: Selection, met: list[Failure], may_split: bool = True) -> Run | None:
    for release in before_cut:
        release()
    if not (nodes := select()):
        return None
    cut = Cut(nodes)
    if thread.objections:
        raise RuntimeError(f"A read, a fallback or a sync would split the step, but {thread.objections[-1]}")
    if failures.alive:
        used = {source for node in cut.nodes for source in node.inputs}
        met += [failure for node in cut.nodes if node in used or node.value is None for failure in errors_of(node)]
        del used
    known = cache.find(cut)
    _wait_for_fallible_inputs(cut, known)
    if failures.alive:
        ending = _failures_earlier_in_the_step(cut, known) if cut.has_writes else []
        if ending or any(is_lost(cut.nodes[slot]) for slot in cut.arrays):
            del cut
            met += [*ending, *recovery.discard_spoiled(ending)]
            return _cut_and_launch(select, met, may_split)
    if may_split and not known and (ends := host_integers.ends_of(cut)):
        del cut
        return _run_between(ends, select, met)
    with events.span(events.EXECUTE, "a program was launched"):
        outcome, size = _launch(cut), len(cut.nodes)
    del cut
    if not isinstance(outcome, Run):
        report(list(outcome.values()), outcome)
    collector.after_launch(size)
    if outcome.has_failed:
        report_all()
    return outcome


def _wait_for_fallible_inputs(cut: Cut, program: Program | None) -> None:
    """A program must not overwrite anything with what it computes from a value that turns out to be lost.

    Nor may it go on with a step that has failed. A run of the same program is an earlier step, and is not waited for.
    """
    unsafe = {
        run: run.spoilable if cut.has_writes and run.ran_another_than(program) else run.fallible for run in _in_flight
    }
    if any(unsafe.values()):
        for node in cut.nodes[: cut.leaves]:
            if (origin := node.origin) and origin[1] in unsafe.get(origin[0], ()):
                wait(origin[0])


def _failures_earlier_in_the_step(cut: Cut, program: Program | None) -> list[Failure]:
    """The unraised failures behind inputs from other programs, as when a GAN's second optimizer follows its first."""
    used = dict.fromkeys(source for node in cut.nodes for source in node.inputs if source.value is not None)
    inputs = (node for node in used if node.origin and node.origin[0].ran_another_than(program))
    return list(dict.fromkeys(each for node in inputs for each in errors_of(node) if each in failures.unreported))


def _run_between(ends: host_integers.Ends, select: Selection, met: list[Failure]) -> Run | None:
    """Runs the middle of a graph as a program, and its ends on the host."""
    _work_out(ends.head)
    tail = set(ends.tail)
    run = _cut_and_launch(lambda: [node for node in select() if node not in tail], met, may_split=False)
    tail.clear()
    _work_out(ends.tail)
    return _cut_and_launch(select, met, may_split=False) or run


def _work_out(nodes: list[Node]) -> None:
    """Empties the list, so that it does not hold the nodes."""
    for run in {source.origin[0] for node in nodes for source in node.inputs if source.origin}:
        wait(run)
    if not failures.unreported and not any(errors_of(source) for node in nodes for source in node.inputs):
        host_integers.work_out(nodes)
    nodes.clear()


def _launch(cut: Cut) -> Run | dict[Node, Failure]:
    """The run, or else the node to blame for a program that does not fit. Its inputs are then untouched."""
    platform.current()
    try:
        program = cache.program_for(cut)
    except torch.OutOfMemoryError as error:
        return _refusal(cut, str(error), None)
    dumps.append_to_file(cut, program)
    if program.new_bytes > _TOO_LARGE_TO_QUEUE:
        wait()
        if shortage := capacity.shortage(program.new_bytes):
            return _refusal(cut, shortage, program.new_bytes)
    allocator.release_if_grown()
    arguments = program.arguments(cut)
    run, started = Run(), time.perf_counter_ns()
    # From here on donated inputs are gone, and the nodes must get their results.
    try:
        *results, findings = program(arguments)
    except Exception as error:
        if failures.is_out_of_memory(error) and not program.has_consumed(arguments):
            return _refusal(cut, str(error), program.new_bytes)
        run.fail(failures.found(Failure.of(error)), len(program.outputs))
        results = [GONE] * len(program.outputs)  # type: ignore[list-item]
    else:
        run.start(program, cut, findings, started)
        _in_flight.append(run)
    nodes = cut.nodes
    for slot, op, result, origin in zip(program.outputs, program.result_ops, results, zip(repeat(run), count())):
        nodes[slot].resolve(op, result, origin)
    for node in nodes:
        if node.value is None:
            node.value, node.inputs, node.replaces = GONE, (), None
    tape.forget_finished_effects()
    metrics["TensorsGraphSize"].add(len(cut.nodes))
    metrics["InputOutputAliasCount"].add(program.donated)
    return run


def _refusal(cut: Cut, reason: str, needed_bytes: int | None) -> dict[Node, Failure]:
    # It counts as a failure at the program's start, so that no optimizer is left with half a step.
    failure = Failure(torch.OutOfMemoryError, f"The xla device ran out of memory: {reason}", cut.serials.start - 1)
    return {recovery.largest_node(cut, needed_bytes): failures.found(failure)}


def _forget_the_parent() -> None:
    """A forked child may not use the device, but its CPU optimizers, and its exit, look for work."""
    if platform.is_started():
        _in_flight.clear()
        failures.unreported.clear()
        tape.clear()


os.register_at_fork(after_in_child=_forget_the_parent)
