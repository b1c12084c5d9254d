"""Runs pending nodes, with a bounded number of programs in flight."""

import threading
import time
from collections import deque
from collections.abc import Callable, Iterable, Sequence
from itertools import count, repeat

from lazyxla import _settings
from lazyxla._diagnostics import events
from lazyxla._diagnostics.registry import metrics
from lazyxla._graph import tape
from lazyxla._graph.cut import Cut
from lazyxla._graph.node import Node
from lazyxla._runtime import allocator, cache, collector, dumps, growth, interrupts, platform
from lazyxla._runtime.run import Failure, Run, failure_of, spread

#: Held while the graph is cut and launched. Recording does not need it.
lock = threading.RLock()

#: Called before each cut, to let go of nodes that should not count as held.
before_cut: list[Callable[[], None]] = []

#: A program takes its memory when it is launched, not when it starts. One this large waits for those before it.
_TOO_LARGE_TO_QUEUE = 64 << 20

_in_flight: deque[Run] = deque()
#: The value of a node that has run but has no array: it failed, or no one holds it.
_GONE = object()


class _ThreadState(threading.local):
    def __init__(self) -> None:
        #: Why no program may be launched now.
        self.objections: list[str] = []
        #: How many functions are being traced, on inputs that have no values.
        self.tracing = 0


thread = _ThreadState()


def run_all() -> Run | None:
    """Launches everything that is pending as one program."""
    return _run(tape.pending)


def compute(targets: Sequence[Node]) -> None:
    """Runs what `targets` need, waits for them, and raises the error of any that failed."""
    if any(node.value is None for node in targets):
        _run(lambda: tape.ancestors(targets))
    for node in targets:
        if node.origin is not None:
            wait(node.origin[0])
            if failure := failure_of(node):
                raise failure.exception()


def has_array(node: Node) -> bool:
    return node.value is not None and node.value is not _GONE


def wait(run: Run | None = None) -> None:
    """Waits for `run` and those before it, or for every run."""
    while not (run and run.is_finished) and _in_flight:
        _finish_oldest()


def _finish_oldest() -> None:
    platform.current()
    with lock:
        while _in_flight:
            with events.span(events.EXECUTE):
                _in_flight[0].finish()
            run = _in_flight.popleft()
            # After a failure the later runs are finished too, or a loop would always stay ahead of its error.
            if not (run.failure or run.inherited):
                break


def refuse_while_tracing(action: str) -> None:
    if thread.tracing:
        raise RuntimeError(f"{action}, but the function is being traced")


def abandon(nodes: Iterable[Node], failure: Failure) -> None:
    """Makes pending nodes that can never run raise `failure` when they are used."""
    run = Run()
    run.fail(failure)
    for node in nodes:
        _mark_failed(node, (run, 0))


def _run(select: Callable[[], list[Node]], may_split: bool = True) -> Run | None:
    with lock:
        for release in before_cut:
            release()
        cut = Cut(select())
        if Run.any_failed and (failure := _abandon_dependents_of_failures(cut)):
            del cut
            _run(select)
            raise failure.exception()
        if not cut.nodes:
            return None
        if thread.objections:
            raise RuntimeError(f"A read, a fallback or a sync would split the step, but {thread.objections[-1]}")
        if may_split and not cache.has(cut) and (ends := growth.ends_of(cut)):
            del cut
            return _run_between(ends, select)
        with events.span(events.EXECUTE, "a program was launched"):
            run, size = _launch(cut), len(cut.nodes)
        del cut
        collector.after_launch(size)
        if run.failure:
            raise run.failure.exception()
        limit = _settings.max_steps_in_flight.get()
        while len(_in_flight) > limit:
            _finish_oldest()
        return run


def _run_between(ends: growth.Ends, select: Callable[[], list[Node]]) -> Run | None:
    """Runs the middle of a graph as a program, and its ends on the host."""
    _work_out(ends.head)
    tail = set(ends.tail)
    run = _run(lambda: [node for node in select() if node not in tail], may_split=False)
    tail.clear()
    _work_out(ends.tail)
    return _run(select, may_split=False) or run


def _work_out(nodes: list[Node]) -> None:
    """Empties the list, so that it does not hold the nodes."""
    for run in {source.origin[0] for node in nodes for source in node.inputs if source.origin}:
        wait(run)
    if not any(failure_of(source) for node in nodes for source in node.inputs):
        with interrupts.deferred():
            growth.work_out(nodes)
    nodes.clear()


def _launch(cut: Cut) -> Run:
    platform.current()
    program = cache.program_for(cut)
    dumps.append_to_file(cut, program)
    if program.new_bytes > _TOO_LARGE_TO_QUEUE:
        wait()
    allocator.release_if_grown()
    arguments = program.arguments(cut)
    origins = [cut.nodes[slot].origin for slot in program.arrays]
    run, started = Run(), time.perf_counter_ns()
    # From here on donated inputs are gone, and the nodes must get their results.
    with interrupts.deferred():
        try:
            *results, findings = program(arguments)
        except Exception as error:
            run.fail(Failure.of(error))
            results = [_GONE] * len(program.outputs)  # type: ignore[list-item]
        else:
            run.start(program, findings, origins, started)
            _in_flight.append(run)
        nodes = cut.nodes
        for slot, op, result, origin in zip(program.outputs, program.result_ops, results, zip(repeat(run), count())):
            node = nodes[slot]
            # The value comes last, because other threads take it as the sign that the node is computed.
            node.op, node.inputs, node.origin, node.value = op, (), origin, result
        for node in nodes:
            if node.value is None:
                node.value, node.inputs = _GONE, ()
        _drop_finished_effects()
    metrics["TensorsGraphSize"].add(len(cut.nodes))
    metrics["InputOutputAliasCount"].add(program.donated)
    return run


def _mark_failed(node: Node, origin: tuple[Run, int]) -> None:
    node.op, node.inputs, node.origin, node.value = node.op.data, (), origin, _GONE


def _drop_finished_effects() -> None:
    seen = len(tape.effects)
    tape.effects[:seen] = [node for node in tape.effects[:seen] if node.value is None]


def _abandon_dependents_of_failures(cut: Cut) -> Failure | None:
    """Marks as failed, without running them, the nodes that use a failed value. Returns the first such failure."""
    inputs = {slot: failure for slot in cut.arrays if (failure := failure_of(cut.nodes[slot]))}
    if not inputs:
        return None
    first = next(iter(inputs.values()))
    run = Run()
    run.inherited = spread(inputs, cut.steps())
    with interrupts.deferred():
        for slot in run.inherited:
            if cut.nodes[slot].value is None:
                _mark_failed(cut.nodes[slot], (run, slot))
        _drop_finished_effects()
    return first
