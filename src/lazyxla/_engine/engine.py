"""The engine: records nodes, launches them as programs, and raises what goes wrong in those."""

import atexit
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from operator import attrgetter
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
from lazyxla._diagnostics.events import Event, listeners
from lazyxla._diagnostics.registry import counters, metrics
from lazyxla._engine import interrupts, pieces, recovery
from lazyxla._engine.collector import Collector
from lazyxla._engine.cut import Cut
from lazyxla._engine.cut_policy import CutPolicy
from lazyxla._engine.failures import Failure, FailureLog
from lazyxla._engine.modes import OpModes
from lazyxla._engine.node import Node
from lazyxla._engine.order import Order
from lazyxla._engine.pieces import Piece
from lazyxla._engine.placing import Marks
from lazyxla._engine.precision import PrecisionRequests
from lazyxla._engine.random_stream import RandomStream
from lazyxla._engine.ranks import Ranks
from lazyxla._engine.replay import Rerun
from lazyxla._engine.run import Launch, Run
from lazyxla._engine.run_queue import RunQueue
from lazyxla._engine.scope import scope
from lazyxla._engine.tape import Tape, needed_by
from lazyxla._ir.op import Op
from lazyxla._lowering.options import CompileOptions, XlaFlags
from lazyxla._passes import explaining
from lazyxla._passes.family import Unpadded
from lazyxla._passes.planner import Exact, Padded, Pieces, Plan, Planner, Role

#: A program takes its memory when it is launched, not when it starts. One this large waits for those before it.
_TOO_LARGE_TO_QUEUE = 32 << 20
#: The pieces of one graph are short, so more of them may be unfinished than steps may.
_PIECES_IN_FLIGHT = 16
#: A captured step ends by itself, so it may record this many times as much as other code before it is cut.
_CAPTURED_STEP_FACTOR = 50
_AS_IT_IS = Exact()
_LAUNCHED = "a program was launched"

#: Gives the pending nodes to launch. It is called anew for each attempt, because a list would hold the nodes.
Selection = Callable[[], list[Node]]


class _Shortage(NamedTuple):
    """A program did not fit in memory. It was not launched, and its inputs are untouched."""

    reason: str
    needed_bytes: int | None


class Engine:
    """Owns all that is pending, compiled or running. The device has one, `engine`."""

    def __init__(self) -> None:
        #: Held while a storage is written, and while the graph is cut and launched. A new result does not need it.
        self.lock = interrupts.lock
        self.tape = Tape()
        self.cut_policy = CutPolicy(self.tape)
        self.marks = Marks(self.tape)
        self.programs = ProgramCache()
        self.planner = Planner()
        self.failures = FailureLog()
        self.runs = RunQueue(self.failures)
        self.ranks = Ranks(self.compute, self.runs)
        self.random = RandomStream(torch.initial_seed())
        self.modes = OpModes()
        #: The parts of `options` that the user sets through calls.
        self.precision = PrecisionRequests()
        self.xla_flags: XlaFlags = ()
        #: A table for results that refer to nodes, such as those of arithmetic on dynamic sizes. It is emptied before
        #: each cut, or those nodes would count as held, and before a failure is raised, which may have spoiled them.
        self.memo: dict[object, Any] = {}
        #: How many times the graph has been cut for a launch.
        self.cuts = 0
        self._collector = Collector()
        self._has_started = False

    def options(self) -> CompileOptions:
        """What a graph is compiled with, if it is launched now."""
        name, checks_values = platform.name(), _settings.value_checks.get()
        return CompileOptions(
            name, self.precision.on(name), platform.is_spmd(), checks_values, self.xla_flags, platform.chip()
        )

    def start(self) -> Platform:
        """The platform, which the first call starts. Code above the engine gets it from here."""
        target = platform.current()
        if not self._has_started:
            self._has_started = True
            self.follow_debug_settings()  # Again, since a script may set them after its imports.
            if topology.current().world_size > 1:
                # Now, to come before the program's earlier handlers. One of those might meet a peer's barrier.
                atexit.register(self.ranks.leave_at_exit)
                if platform.name() == "cuda" and target.runs_programs:
                    self.ranks.watch_for_deadlocks()
        return target

    def follow_debug_settings(self) -> None:
        self.modes.follow_settings()
        debug_log.follow_settings()

    def forget_programs(self) -> None:
        """Drops every compiled program, and all that was learnt from compiling, as if no graph had ever been seen."""
        self.programs, self.planner = ProgramCache(), Planner()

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
        is_spared = scope.is_watched and len(self.tape) < _CAPTURED_STEP_FACTOR * _settings.max_pending_ops.get()
        if self.cut_policy.is_due_before(next_op) and not (scope.launch_bans or is_spared):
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
        try:
            return bool(self.tape) and self._launch_pending()
        finally:
            scope.keeps_step_whole = False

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
        self.keep_pace()
        return has_launched

    def keep_pace(self) -> None:
        """Waits while the host is too many steps ahead of the device."""
        self.runs.shorten_to(_settings.max_steps_in_flight.get())

    def launch_again(self, rerun: Rerun) -> bool:
        """Hold the lock. Gives False, and changes nothing, if the graph needs more than its program: padding, say."""
        options = self.options()
        if rerun.misfits or (program := self.programs.find(rerun.graph, options)) is None:
            return False
        self.runs.wait_for_fallible_inputs(rerun.cut, program)
        if self.failures.alive or not rerun.claim():
            return False
        self.cuts += 1
        self.planner.note_exact(program.graph, Role.DIVISIBLE)
        try:
            with events.span(events.EXECUTE, _LAUNCHED):
                return not isinstance(self._launch(rerun, options), _Shortage)
        finally:
            rerun.release()

    def _cut(self, select: Selection) -> Cut | None:
        self.memo.clear()
        self.cuts += 1
        self.marks.restore()
        nodes = select()
        return Cut(nodes, self.tape) if nodes else None

    def _cut_and_launch(self, select: Selection, known: list[Failure], piece_of: Pieces | None = None) -> bool:
        # The cut is deleted before anything cuts again or raises, since it holds every node.
        if (cut := self._cut(select)) is None:
            return False
        if scope.launch_bans:
            raise RuntimeError(f"A read, a fallback or a sync would split the step, but {scope.launch_bans[-1]}")
        self.start()
        options = self.options()
        if program := self.programs.find(cut.graph, options):
            cut.graph = program.graph  # Equal, and the next lookups need not compare the two again.
        role = Role.PIECE if piece_of else Role.WHOLE if scope.keeps_step_whole else Role.DIVISIBLE
        plan = self._plan(cut, options, program is not None, role)
        if isinstance(plan, Padded):
            order = Order(cut, plan.choice, None)
            program = self.programs.find(order.graph, options)
        else:
            order = Order(cut, None, plan.cause or (piece_of.cause._replace(position=None) if piece_of else None))
        if self.failures.alive:
            known += _errors_of_used_nodes(cut)
        self.runs.wait_for_fallible_inputs(cut, program)
        for run in filter(None, [cut.buffers[position].run for position in order.misfits]):
            self.runs.wait(run)
        if self.failures.alive:
            ending = _failures_earlier_in_the_step(cut, program)
            if ending or any(cut.nodes[position].is_lost for position in cut.buffers):
                del cut, order
                known += [*ending, *recovery.discard_spoiled(self.tape, self.failures, ending, {})]
                return self._cut_and_launch(select, known, piece_of)
        if isinstance(plan, Pieces):
            parts = pieces.divide(cut, plan.alone)
            del cut, order
            return self._launch_in_turn(parts, plan, known)

        with events.span(events.EXECUTE, _LAUNCHED) as event:
            if isinstance(plan, Padded):
                trouble = self._launch_padded(order, plan, options, event)
            else:
                trouble = self._launch(order, options)
        size = len(cut.nodes)
        blamed = self._refusal(cut, trouble) if isinstance(trouble, _Shortage) else {}
        del cut, order
        if blamed:
            self._raise(list(blamed.values()), blamed)
        self._collector.after_launch(size)
        if trouble:
            self.raise_unreported()
        return True

    def _plan(self, cut: Cut, options: CompileOptions, is_compiled: bool, role: Role) -> Plan:
        if is_compiled and not cut.padded_shapes():
            self.planner.note_exact(cut.graph, role)
        elif _settings.auto_padding.get():
            return self.planner.plan(cut.graph, cut.numbers, cut.shapes_of_results(), options, is_compiled, role)
        return _AS_IT_IS

    def _launch_padded(
        self, order: Order, plan: Padded, options: CompileOptions, event: Event | None
    ) -> _Shortage | Failure | None:
        """If the padded graph does not fit in memory, the exact one runs."""
        if isinstance(trouble := self._launch(order, options), _Shortage):
            plan.family.give_up(plan.choice.version)
            return self._launch(Order(order.cut, None, explaining.CAUSES_OF_EXACT[Unpadded.TOO_LARGE]), options)
        counters["PaddedLaunch"] += 1
        if event:
            event.padding = explaining.padding_of_launch(plan.choice)
        return trouble

    def _launch_in_turn(self, parts: Sequence[Piece], plan: Pieces, known: list[Failure]) -> bool:
        def launch(piece: Piece) -> None:
            self._cut_and_launch(piece.pending, known, plan)
            self.runs.shorten_to(_PIECES_IN_FLIGHT)

        counters["LaunchInPieces"] += 1
        for piece in parts:
            pieces.shorten_list(piece, self.tape, launch)
            launch(piece)
        return True

    def _launch(self, order: Order, options: CompileOptions) -> _Shortage | Failure | None:
        """Gives the cut's nodes their results, and returns what went wrong, if anything did."""
        cut = order.cut
        try:
            program = self.programs.program_for(order, options)
        except torch.OutOfMemoryError as error:
            return _Shortage(str(error), None)
        dumps.append_to_file(program, order.numbers)
        # An accelerator would stand idle during the wait and the launch, so it waits only if it must.
        if program.new_bytes > _TOO_LARGE_TO_QUEUE and (
            options.platform == "cpu" or capacity.shortage(program.new_bytes)
        ):
            self.runs.wait()
            allocator.let_the_last_run_free_its_memory(program.new_bytes)
            if shortage := capacity.shortage(program.new_bytes):
                return _Shortage(shortage, program.new_bytes)
        allocator.release_if_grown()

        arrays = order.input_arrays(program)
        arguments, started = program.arguments(order.numbers, arrays), time.perf_counter_ns()
        # From here on donated inputs are gone, and the nodes must get their results.
        try:
            *results, findings = program(arguments)
        except Exception as error:
            if capacity.is_out_of_memory(error) and not any(array.is_deleted() for array in arrays):
                return _Shortage(str(error), program.new_bytes)
            failure = self.failures.add(Failure.of(error))
            order.lose(program, failure)
            self._end_launch(order, program)
            return failure
        run = Run(self._launch_record(cut, program, findings, started))
        self.runs.add(run)
        for callers, description in program.collectives:
            self.ranks.ledger.note(callers, description)
        order.hand_out(program, results, run)
        self._end_launch(order, program)
        return None

    def _launch_record(self, cut: Cut, program: Program, findings: jax.Array, started: int) -> Launch:
        buffers = list(map(cut.buffers.__getitem__, program.arrays))
        origins = list(map(attrgetter("run"), buffers)), list(map(attrgetter("output"), buffers))
        verdicts = {at: x.verdict for at, x in enumerate(cut.nodes) if x.verdict} if self.failures.alive else {}
        checked = [cut.serial_of(fault.time) for fault in program.fallout.faults]
        return Launch(program, findings, origins, verdicts, checked, cut.serials, started)

    def _end_launch(self, order: Order, program: Program) -> None:
        order.drop_the_rest()
        self.tape.forget_finished_assertions()
        metrics["TensorsGraphSize"].add(len(order.cut.graph.ops))
        metrics["InputOutputAliasCount"].add(program.donated)

    # Failures

    def _refusal(self, cut: Cut, shortage: _Shortage) -> dict[Node, Failure]:
        """The node to blame for a program that does not fit, with its failure."""
        message = f"The xla device ran out of memory: {shortage.reason}"
        # It counts as a failure at the program's start, so that no optimizer is left with half a step.
        failure = Failure(torch.OutOfMemoryError, message, cut.serials.start - 1)
        return {recovery.largest_node(cut, shortage.needed_bytes): self.failures.add(failure)}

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
