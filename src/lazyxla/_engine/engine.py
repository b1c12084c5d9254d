"""The engine: records nodes, launches them as programs, and raises what goes wrong in those."""

import atexit
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple, NoReturn
from weakref import ref

import jax
import torch

from lazyxla import _settings
from lazyxla._backend import allocator, capacity, dumps, platform, topology
from lazyxla._backend.devices import Platform
from lazyxla._backend.program import Program
from lazyxla._backend.program_cache import ProgramCache
from lazyxla._diagnostics import debug_log, events
from lazyxla._diagnostics.events import listeners
from lazyxla._diagnostics.registry import counters, metrics
from lazyxla._engine import host_integers, interrupts, recovery
from lazyxla._engine.collector import Collector
from lazyxla._engine.cut import Cut
from lazyxla._engine.cut_policy import CutPolicy
from lazyxla._engine.failures import Failure, FailureLog
from lazyxla._engine.host_integers import EndFinder, Ends
from lazyxla._engine.modes import OpModes
from lazyxla._engine.node import Buffer, Node
from lazyxla._engine.placing import Marks
from lazyxla._engine.random_stream import RandomStream
from lazyxla._engine.ranks import Ranks
from lazyxla._engine.run import Launch, Run
from lazyxla._engine.run_queue import RunQueue
from lazyxla._engine.scope import scope
from lazyxla._engine.tape import Tape, needed_by
from lazyxla._ir.op import Op
from lazyxla._lowering.options import CompileOptions, XlaFlags

#: A program takes its memory when it is launched, not when it starts. One this large waits for those before it.
_TOO_LARGE_TO_QUEUE = 64 << 20
#: The result of the nodes that nothing held when their graph ran.
_DROPPED = Buffer(None)

#: Gives the pending nodes to launch. It is called anew for each attempt, because a list would hold the nodes.
Selection = Callable[[], list[Node]]


class _Refusal(NamedTuple):
    """A program did not fit in memory. It was not launched, and its inputs are untouched."""

    failure: Failure
    blamed: Node


class Engine:
    """Owns all that is pending, compiled or running. The device has one, `engine`."""

    def __init__(self) -> None:
        #: Held while a storage is written, and while the graph is cut and launched. A new result does not need it.
        self.lock = interrupts.lock
        self.tape = Tape()
        self.cut_policy = CutPolicy(self.tape)
        self.marks = Marks(self.tape)
        self.programs = ProgramCache()
        self.failures = FailureLog()
        self.runs = RunQueue(self.failures)
        self.ranks = Ranks(self.compute, self.runs)
        self.random = RandomStream(torch.initial_seed())
        self.modes = OpModes()
        #: The parts of `options` that the user sets through calls.
        self.matmul_precision = "highest"
        self.xla_flags: XlaFlags = ()
        #: A table for results that refer to nodes, such as those of arithmetic on dynamic sizes. It is emptied before
        #: each cut, or those nodes would count as held, and before a failure is raised, which may have spoiled them.
        self.memo: dict[object, Any] = {}
        #: How many times the graph has been cut for a launch.
        self.cuts = 0
        self._end_finder = EndFinder()
        self._collector = Collector()
        self._has_started = False

    def options(self) -> CompileOptions:
        """What a graph is compiled with, if it is launched now."""
        checks_values = _settings.value_checks.get()
        return CompileOptions(platform.name(), self.matmul_precision, platform.is_spmd(), checks_values, self.xla_flags)

    def start(self) -> Platform:
        """The platform, which the first call starts. Code above the engine gets it from here."""
        target = platform.current()
        if not self._has_started:
            self._has_started = True
            self.follow_debug_settings()  # Again, since a script may set them after its imports.
            if topology.current().world_size > 1:
                # Now, to come before the program's earlier handlers. One of those might meet a peer's barrier.
                atexit.register(self.ranks.leave_at_exit)
        return target

    def follow_debug_settings(self) -> None:
        self.modes.follow_settings()
        debug_log.follow_settings()

    def forget_programs(self) -> None:
        """Drops every compiled program, and all that was learnt from compiling, as if no graph had ever been seen."""
        self.programs, self._end_finder = ProgramCache(), EndFinder()

    def forget_the_parent(self) -> None:
        """For a forked child. It may not use the device, but its CPU optimizers, and its exit, look for work."""
        if platform.is_started():
            self.runs.clear()
            self.failures.mark_reported(self.failures.unreported)
            self.tape.clear()

    # Recording

    def record(self, op: Op, inputs: Sequence[Node]) -> Node:
        """A pending node for an op with one result. If the graph has grown too large, it is launched first."""
        policy = self.cut_policy
        if len(policy.history) >= policy.quiet_length:
            self._launch_if_too_large(op)
        policy.history.append(op)
        if listeners:
            return self.tape.add(op, inputs)
        # The rest of `Tape.add`, inlined. The call is a measurable part of what recording an op costs.
        node = Node(op, inputs)
        self.tape.entries.append(ref(node))
        return node

    def record_all(self, op: Op, inputs: Sequence[Node]) -> list[Node]:
        """Records an op with any number of results, and returns a node for each."""
        if op.has_one_result:
            return [self.record(op, inputs)]
        if len(self.cut_policy.history) >= self.cut_policy.quiet_length:
            self._launch_if_too_large(op)
        self.cut_policy.history.append(op)
        return self.tape.add_with_picks(op, inputs)

    def _launch_if_too_large(self, next_op: Op) -> None:
        if self.cut_policy.is_due_before(next_op) and not scope.launch_bans:
            counters["SizeLimitCut"] += 1
            self._launch_pending()

    def abandon(self, nodes: Iterable[Node], kind: type[Exception], message: str) -> None:
        """Makes pending nodes that can never run raise this error when they are used."""
        failure = self.failures.add(Failure(kind, message), must_be_raised=False)
        for node in nodes:
            node.lose((failure,))

    def look_at(self, outputs: Sequence[Node] | None = None) -> Cut:
        """A cut of what these nodes need, or of everything pending, which will not be launched. Hold the lock."""
        if outputs is None:
            return Cut(self.tape.pending(), self.tape)
        return Cut(needed_by(outputs, self.tape.pending(), to_run=True), self.tape, outputs)

    # Running

    def launch_all(self) -> bool:
        """Launches everything that is pending as one program, and says whether there was anything."""
        self.cut_policy.note_step()
        return bool(self.tape) and self._launch_pending()

    def _launch_pending(self) -> bool:
        """Afterwards it raises any failure that was known before, and that the pending nodes depend on."""
        known = [failure for failure in self.failures.unreported if failure.is_assertion]
        has_launched = self._run(self.tape.pending, known)
        if (known := [failure for failure in known if failure.is_unreported]) and not scope.is_bystander:
            self._raise(known)
        return has_launched

    def compute(self, targets: Sequence[Node]) -> None:
        """Runs what `targets` need, waits for them, and raises the error of any that failed."""
        if any(node.result is None for node in targets):
            self._run(lambda: self.tape.needed_for_a_read(targets), [])
        for node in targets:
            if run := node.run:
                self.runs.wait(run)
        if self.failures.alive:
            self._raise_for_a_read(targets)

    def _run(self, select: Selection, known: list[Failure]) -> bool:
        """Adds to `known` the failures, found before this call, that the selected nodes depend on."""
        platform.refuse_if_forked()
        with self.lock:
            has_launched = self._cut_and_launch(select, known)
        self.runs.shorten_to(_settings.max_steps_in_flight.get())
        return has_launched

    def _cut(self, select: Selection) -> Cut | None:
        self.memo.clear()
        self.cuts += 1
        self.marks.restore()
        nodes = select()
        return Cut(nodes, self.tape) if nodes else None

    def _cut_and_launch(self, select: Selection, known: list[Failure], may_split: bool = True) -> bool:
        # The cut is deleted before anything cuts again or raises, since it holds every node.
        if (cut := self._cut(select)) is None:
            return False
        if scope.launch_bans:
            raise RuntimeError(f"A read, a fallback or a sync would split the step, but {scope.launch_bans[-1]}")
        self.start()
        options = self.options()
        if program := self.programs.find(cut.graph, options):
            cut.graph = program.graph  # Equal, and the next lookups need not compare the two again.
        if self.failures.alive:
            known += _errors_of_used_nodes(cut)
        self.runs.wait_for_fallible_inputs(cut, program)
        if self.failures.alive:
            ending = _failures_earlier_in_the_step(cut, program)
            if ending or any(cut.nodes[position].is_lost for position in cut.buffers):
                del cut
                known += [*ending, *recovery.discard_spoiled(self.tape, self.failures, ending, {})]
                return self._cut_and_launch(select, known, may_split)
        if may_split and not (program or options.is_partitioned) and (ends := self._end_finder.ends_of(cut.pending)):
            del cut
            return self._launch_between(ends, select, known)

        with events.span(events.EXECUTE, "a program was launched"):
            trouble, size = self._launch(cut, options), len(cut.nodes)
        del cut
        if isinstance(trouble, _Refusal):
            self._raise([trouble.failure], {trouble.blamed: trouble.failure})
        self._collector.after_launch(size)
        if trouble:
            self.raise_unreported()
        return True

    def _launch_between(self, ends: Ends, select: Selection, known: list[Failure]) -> bool:
        """Runs the middle of a graph as a program, and its ends on the host."""
        self._work_out_on_host(ends.head)
        tail = set(ends.tail)
        has_middle = self._cut_and_launch(lambda: [x for x in select() if x not in tail], known, may_split=False)
        tail.clear()
        self._work_out_on_host(ends.tail)
        return self._cut_and_launch(select, known, may_split=False) or has_middle

    def _work_out_on_host(self, nodes: list[Node]) -> None:
        """Empties the list, so that it does not hold the nodes."""
        for run in {source.run for node in nodes for source in node.inputs} - {None}:
            self.runs.wait(run)
        if not self.failures.unreported and not any(source.errors for node in nodes for source in node.inputs):
            host_integers.work_out(nodes)
        nodes.clear()

    def _launch(self, cut: Cut, options: CompileOptions) -> _Refusal | Failure | None:
        """Gives the cut's nodes their results, and returns what went wrong, if anything did."""
        try:
            program = self.programs.program_for(cut, options)
        except torch.OutOfMemoryError as error:
            return self._refusal(cut, str(error), None)
        dumps.append_to_file(program, cut.numbers)
        if program.new_bytes > _TOO_LARGE_TO_QUEUE:
            self.runs.wait()
            if shortage := capacity.shortage(program.new_bytes):
                return self._refusal(cut, shortage, program.new_bytes)
        allocator.release_if_grown()

        arrays = _input_arrays(cut, program)
        arguments, started = program.arguments(cut.numbers, arrays), time.perf_counter_ns()
        # From here on donated inputs are gone, and the nodes must get their results.
        try:
            *results, findings = program(arguments)
        except Exception as error:
            if capacity.is_out_of_memory(error) and not any(array.is_deleted() for array in arrays):
                return self._refusal(cut, str(error), program.new_bytes)
            failure = self.failures.add(Failure.of(error))
            for position in program.outputs:
                cut.nodes[position].lose((failure,))
            self._drop_the_rest(cut, program)
            return failure
        run = Run(self._launch_record(cut, program, findings, started))
        self.runs.add(run)
        for index, (position, op, array) in enumerate(zip(program.outputs, program.result_ops, results)):
            cut.nodes[position].resolve(op, Buffer(array, run, index))
        self._drop_the_rest(cut, program)
        return None

    def _launch_record(self, cut: Cut, program: Program, findings: jax.Array, started: int) -> Launch:
        origins = [(buffer.run, buffer.output) for buffer in map(cut.buffers.__getitem__, program.arrays)]
        verdicts = {at: x.verdict for at, x in enumerate(cut.nodes) if x.verdict} if self.failures.alive else {}
        checked = [cut.nodes[fault.time].serial for fault in program.fallout.faults]
        return Launch(program, findings, origins, verdicts, checked, cut.serials, started)

    def _drop_the_rest(self, cut: Cut, program: Program) -> None:
        """Ends a launch. The nodes that are no outputs let go of their inputs."""
        for node in cut.nodes:
            if node.result is None:
                node.result, node.inputs, node.replaces = _DROPPED, (), None  # `resolve`, without a call for each node.
        self.tape.forget_finished_assertions()
        metrics["TensorsGraphSize"].add(len(cut.nodes))
        metrics["InputOutputAliasCount"].add(program.donated)

    # Failures

    def _refusal(self, cut: Cut, reason: str, needed_bytes: int | None) -> _Refusal:
        # It counts as a failure at the program's start, so that no optimizer is left with half a step.
        failure = Failure(torch.OutOfMemoryError, f"The xla device ran out of memory: {reason}", cut.serials.start - 1)
        return _Refusal(self.failures.add(failure), recovery.largest_node(cut, needed_bytes))

    def raise_unreported(self) -> None:
        """Waits for every run, and raises if any failure has not been raised yet."""
        self.runs.wait()
        if self.failures.unreported:
            self._raise(list(self.failures.unreported))

    def _raise_for_a_read(self, targets: Sequence[Node]) -> None:
        unreported = list(self.failures.unreported)
        errors = [failure for node in targets for failure in node.errors]
        errors = errors or [failure for failure in unreported if failure.is_assertion]
        errors += [failure for failure in unreported if failure.is_of_every_rank]
        if not errors:
            return
        if not scope.is_bystander or any(node.is_lost for node in targets):
            self._raise(errors)
        # A handler saves the state from before the bad step, and the error stays for the loop or for the exit.
        with self.lock:
            self.runs.wait()
            self._undo_on_the_host()

    def _raise(self, errors: Sequence[Failure], blamed: Mapping[Node, Failure] | None = None) -> NoReturn:
        """Raises the first. The program then knows of them all, and the pending work that they spoil is dropped."""
        with self.lock:
            if new := [failure for failure in errors if failure.is_unreported]:
                self.runs.wait()
                recovery.discard_spoiled(self.tape, self.failures, new, blamed or {})
                self._undo_on_the_host()
                self.failures.mark_reported(new)
        raise errors[0].exception()

    def _undo_on_the_host(self) -> None:
        self.failures.undo_host_states()
        self.memo.clear()


def _input_arrays(cut: Cut, program: Program) -> list[jax.Array]:
    """The program's arrays. A donor that is still needed is copied, which costs less than another compile."""
    arrays = [cut.buffers[position].get() for position in program.arrays]
    for index, position in enumerate(program.arrays[: program.donated]):
        if cut.held[position] or cut.buffers[position].is_shared:
            arrays[index] = platform.current().copy(arrays[index])
    return arrays


def _errors_of_used_nodes(cut: Cut) -> list[Failure]:
    """Leaves out the values that are only overwritten."""
    used = {source for node in cut.nodes for source in node.inputs}
    return [failure for node in cut.nodes if node in used or node.result is None for failure in node.errors]


def _failures_earlier_in_the_step(cut: Cut, program: Program | None) -> list[Failure]:
    """The unraised failures behind inputs from other programs, as when a GAN's second optimizer follows its first."""
    if not cut.graph.writes.positions:
        return []
    used = dict.fromkeys(source for node in cut.nodes for source in node.inputs)
    inputs = (node for node in used if node.run and not node.run.is_of(program))
    return list(dict.fromkeys(failure for node in inputs for failure in node.errors if failure.is_unreported))


engine = Engine()
