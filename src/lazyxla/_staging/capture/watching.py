"""Runs a step's Python, and takes down a recording of it, or finds out why there can be none."""

import contextlib
import gc
import itertools
import operator
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch.optim import Optimizer

from lazyxla import _torch_private
from lazyxla._containers import map_tensors
from lazyxla._diagnostics import events, places
from lazyxla._engine.cut import find_held
from lazyxla._engine.engine import engine
from lazyxla._engine.node import Buffer, Node, next_serial
from lazyxla._engine.scope import scope
from lazyxla._frontend import callers, steps
from lazyxla._frontend.optimizers import fused
from lazyxla._frontend.slot import Slot, slot_of
from lazyxla._ir.op import GRADIENT_OF, Spec
from lazyxla._staging.capture import host_work
from lazyxla._staging.capture.arguments import Parts
from lazyxla._staging.capture.call import Call
from lazyxla._staging.capture.effects import Ledger
from lazyxla._staging.capture.obstacle import Obstacle, has_other_threads
from lazyxla._staging.capture.recording import History, Hole, Recording, Segment
from lazyxla._staging.capture.segmenting import Cutout, FusedStep, OutOfReach, Stretch, Values
from lazyxla._staging.capture.tensors import Tensors
from lazyxla._staging.python_state import Identity

#: The hooks around every optimizer's step that lazyxla itself has.
_OWN_STEP_HOOKS = 2


class _ThreadState(threading.local):
    watcher: "Watcher | None" = None


_thread = _ThreadState()


def current() -> "Watcher | None":
    """The watcher of the step that this thread is running."""
    return _thread.watcher if scope.is_watched else None


def is_announced() -> bool:
    """Whether libraries should take their paths for CUDA graphs, which avoid reads but may do more work."""
    return (watcher := current()) is not None and watcher.is_announced


class Watched(NamedTuple):
    result: object
    recording: Recording | Obstacle
    #: Slots that the step used or left, and that no tensor in its reach has.
    hidden: Sequence[Slot] = ()
    has_read: bool = False


def watch(run: Callable[[], object], arguments: object, call: Call, is_announced: bool) -> Watched:
    """Calls `run`, which is the step with these arguments, and leaves its ops pending."""
    watcher = Watcher(call, is_announced)
    with watcher.watching():
        result = run()
        try:
            return Watched(result, watcher.finish(arguments, result))
        except OutOfReach as obstacle:
            hidden = [owner for owner in gc.get_referrers(*obstacle.nodes) if type(owner) is Slot]
            return Watched(result, obstacle.without_traceback(), hidden)
        except Obstacle as obstacle:
            return Watched(result, obstacle.without_traceback(), has_read=watcher.reads.first is not None)


class Watcher:
    """One run. An optimizer's step is either part of a segment, if it is fused, or lies between two segments."""

    def __init__(self, call: Call, is_announced: bool) -> None:
        self._call, self.is_announced = call, is_announced
        _give_each_its_own_node(call.tensors)
        self._values, self._ledger, self._stretch = Values(call.tensors.nodes), Ledger(call), Stretch(call)
        self._segments: list[Segment] = []
        self.reads = host_work.Reads()
        self._cpu_use = host_work.CpuUse(call.on_host, len(call.in_reach_on_host))
        self._random_states = host_work.random_states(call.surroundings.host_generators)
        self._settings = _settings_of(call)
        self._cuts, self._closures = engine.cuts, steps.count_closures()
        self._obstacle: Obstacle | None = None
        #: The optimizer that is taking its step, as far as is known before that ends. Its `prediction` may be None.
        self._step: tuple[int, fused.Members | None, fused.Prediction | None, int] | None = None
        self._have_stepped: set[int] = set()
        #: The serial numbers of the steps between segments.
        self._between: list[range] = []

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        _thread.watcher, scope.is_watched = self, True
        events.listeners.append(self.reads)
        # All that the step makes stays in the youngest generation, which is quick to collect at a segment's end.
        was_collecting = gc.isenabled()
        gc.disable()
        try:
            with self._cpu_use if self._call.on_host else contextlib.nullcontext():
                yield
        finally:
            if was_collecting:
                gc.enable()
            events.listeners.remove(self.reads)
            _thread.watcher, scope.is_watched = None, False

    # Optimizers

    def before_optimizer(self, optimizer: Optimizer, arguments: Sequence[object]) -> None:
        if callers.optimizer_depth() == 1:
            with self._keeping_the_obstacle():
                self._begin_step(optimizer, arguments)

    def after_optimizer(self) -> None:
        if callers.optimizer_depth() == 1:
            with self._keeping_the_obstacle():
                self._end_step()

    @contextlib.contextmanager
    def _keeping_the_obstacle(self) -> Iterator[None]:
        """The step goes on whatever is found, and from then on as plain Python."""
        try:
            yield
        except Obstacle as obstacle:
            self._obstacle, scope.is_watched = obstacle, False
            obstacle.place = obstacle.place or places.current()
            obstacle.__traceback__ = None

    def _begin_step(self, optimizer: Optimizer, arguments: Sequence[object]) -> None:
        self.reads.is_paused = self._cpu_use.is_paused = True
        known = [id(each) for each in self._call.surroundings.optimizers]
        if id(optimizer) not in known:
            raise Obstacle("it steps an optimizer that is out of its reach", "Pass the optimizer as an argument.")
        if any(argument is not None for argument in arguments):
            raise Obstacle("it passes a closure or another argument to its optimizer", "Call `step()` with none.")
        if _torch_private.count_global_step_hooks() > _OWN_STEP_HOOKS:
            raise Obstacle("a hook is registered for all optimizers", "Register it on this optimizer alone.")
        self._settings.refuse_changes()
        index = known.index(id(optimizer))
        members = None if index in self._have_stepped else fused.members_of(optimizer)
        prediction = None if members is None else fused.predict(optimizer, members)
        self._have_stepped.add(index)
        if prediction is None:
            self._close_segment(index)
        self._step = index, members, prediction, next_serial()

    def _end_step(self) -> None:
        assert self._step is not None
        index, members, prediction, start = self._step
        serials = range(start, next_serial())
        if prediction is not None and members is not None:
            self._stretch.fused_steps.append(FusedStep(index, members, prediction, serials))
        else:
            self._ledger.after_optimizer(self._tensors_in_cells())
            self._values.extend(slot.node for slot in self._ledger.slots)
            self._between.append(serials)
            self._stretch, self._cuts = Stretch(self._call, self._stretch), engine.cuts
        self._step, self._settings = None, _settings_of(self._call)
        self.reads.is_paused = self._cpu_use.is_paused = False

    # Segments

    def finish(self, arguments: object, result: object) -> Recording:
        """Raises `Obstacle` if the step cannot be replayed."""
        self._cpu_use.is_paused = True
        if self._obstacle:
            raise self._obstacle
        self._refuse_work_on_the_host(Parts(arguments))
        parts = Parts(result)
        if parts.on_host:
            raise Obstacle("it returns a CPU tensor", "Return the tensor on the device, and move it outside.")
        self._close_segment(None, parts.on_device)
        self._refuse_live_histories()
        indices = tuple(map(self._ledger.index_of, parts.on_device))
        with_holes = map_tensors(result, lambda x: x if (at := self._ledger.index_of(x)) is None else Hole(at))  # type: ignore[arg-type, return-value]
        return Recording(tuple(self._segments), with_holes, (parts.shape, *map(Identity, parts.objects)), indices)

    def _refuse_work_on_the_host(self, arguments: Parts) -> None:
        if self.reads.first:
            raise self.reads.first
        if self._step:
            raise Obstacle("its optimizer raised an exception")
        if not arguments.is_same_as(self._call.arguments):
            raise Obstacle("it changes a list or a dict that it was given", "Change a copy.")
        if steps.count_closures() != self._closures:
            raise Obstacle("it adds a closure for the end of the step")
        if host_work.random_states(self._call.surroundings.host_generators) != self._random_states:
            raise Obstacle("it draws random numbers on the host", "Draw them on the device.", may_be_chance=True)
        self._settings.refuse_changes()

    def _close_segment(self, optimizer: int | None, results: Sequence[Tensor] = ()) -> None:
        if self.reads.first:
            raise self.reads.first
        gc.collect(0)  # Garbage in a cycle would hold nodes in one run and not in another.
        cells, ledger = self._tensors_in_cells(), self._ledger
        with engine.lock:
            if engine.cuts != self._cuts:
                raise Obstacle("another thread launched a program meanwhile", "", may_be_chance=True)
            engine.memo.clear()
            engine.marks.restore()
            for slot in ledger.slots:
                slot.nonzero_count = None
            ledger.refuse_new_storages()
            new_tensors = ledger.new_tensors(cells, results)
            if optimizer is None:
                self._refuse_other_holders(ledger.nodes(new_tensors))
            cutout = Cutout(self._stretch, ledger.nodes(new_tensors))
            shifted = {slot: self._if_only_read(slot, new_tensors) for slot in self._call.tensors.shifts}
            sources = cutout.sources(self._call, self._values, self._cpu_use.uploads, shifted)
            leaves = tuple(map(self._values.__getitem__, cutout.leaves))
            first_output = len(self._values)
            self._values.extend(cutout.outputs)
            effects = ledger.close(cells, new_tensors, self._values)
        sources += self._cpu_use.conditions() if optimizer is None else []
        self._segments.append(
            Segment(tuple(sources), leaves, cutout.graph, first_output, effects, optimizer, cutout.places())
        )

    def _tensors_in_cells(self) -> list[Tensor]:
        """What the cells of the surroundings hold now. Anything else in reach must be as it was."""
        call = self._call
        before, objects = call.surroundings, call.arguments.objects
        if (found := before.tensors_if_current(objects)) is None:
            now = before.again()
            if now.key is not before.key:
                reason = f"it changes Python state: {now.change_since(before)}"
                raise Obstacle(reason, may_be_chance=has_other_threads())
            found = now.tensors_if_current(objects)
            if found is None or not before.still_has(found[0]) or _differ(now.optimizers, before.optimizers):
                raise Obstacle("it replaces a tuple, a list or an object that holds tensors", "Write with `copy_`.")
        if _differ(found[1], call.in_reach_on_host):
            raise Obstacle("it replaces a CPU tensor", "Keep that tensor on the device.")
        return found[0]

    def _if_only_read(self, index: int, new_tensors: Sequence[Tensor]) -> Node | None:
        """The node of a slot, unless the step has written that slot or gives out a view of it."""
        slot, node = self._ledger.slots[index], self._call.tensors.nodes[index]
        is_given_out = slot in map(slot_of, new_tensors) or self._ledger.nodes(new_tensors).count(node) > 1
        return node if slot.node is node and not is_given_out else None

    def _refuse_other_holders(self, known: Sequence[Node]) -> None:
        """A value that outlives the step must be where a replay can put it."""

        def strays() -> list[Node]:
            cut, accounted = engine.look_at(), set(known)
            held = [cut.nodes[position] for position in cut.graph.outputs]
            own = [node for node in held if not any(node.serial in serials for serials in self._between)]
            return [node for node in own if node not in accounted and not _is_size(node)]

        if strays():
            gc.collect()  # They may be in a cycle with older objects.
            if nodes := strays():
                raise OutOfReach(nodes, engine.tape.places.get(nodes[0]))

    def _refuse_live_histories(self) -> None:
        has_backward = any(op.name == GRADIENT_OF for segment in self._segments for op in segment.graph.ops)
        has_history = any(
            new and new.history is History.SPENT for each in self._segments for new in each.effects.new_tensors
        )
        if has_history and (not has_backward or self._ledger.gives_out_an_unused_history()):
            remedy = "Use `torch.no_grad()`, or move the backward pass into the captured function."
            raise Obstacle("it gives out a tensor that autograd still tracks", remedy)
        tensors, used = self._call.tensors, {value for segment in self._segments for value in segment.leaves}
        if has_backward and any(tensors.slots.index(slot_of(x)) in used for x in tensors.all if not x.is_leaf):
            raise Obstacle("it uses a tensor that has a history from before the call", "Detach that tensor.")


def _give_each_its_own_node(tensors: Tensors) -> None:
    """A clone shares its original's node, so a graph would not show which of the two it reads."""
    nodes = [node for node in tensors.nodes if node is not None]
    own_references = [*range(len(nodes))] * 2  # The slot's, and that of `tensors.nodes`.
    shared = set(map(id, itertools.compress(nodes, find_held(nodes, own_references))))
    for index, (slot, node) in enumerate(zip(tensors.slots, tensors.nodes)):
        slot.nonzero_count = None  # A count that is known would be used without a read.
        if node is not None and id(node) in shared and isinstance(node.result, Buffer):
            node.result.is_shared = True
            slot.node = tensors.nodes[index] = twin = Node(node.op, (), node.result)
            twin.verdict = node.verdict


def _is_size(node: Node) -> bool:
    """Autograd keeps the bounded sizes of a finished pass, and those keep their nodes."""
    return node.replaces is None and node.op.spec == Spec((), torch.int64)


def _settings_of(call: Call) -> host_work.Settings:
    return host_work.Settings(call.surroundings.optimizers, call.surroundings.fixed.cells)


def _differ(some: Sequence[object], others: Sequence[object]) -> bool:
    return len(some) != len(others) or any(map(operator.is_not, some, others))
