"""The compiled programs of this process, by their graphs and options."""

import gc
import itertools
import math
from collections import OrderedDict
from collections.abc import Mapping, Sequence
from typing import NamedTuple, Protocol

import torch

from lazyxla import _settings
from lazyxla._backend import capacity, compiler_limits, donation
from lazyxla._backend.donation import DonorWatch
from lazyxla._backend.program import Program
from lazyxla._backend.recompiles import CompileHistory
from lazyxla._diagnostics import events
from lazyxla._diagnostics.places import Place
from lazyxla._diagnostics.registry import counters
from lazyxla._errors import CompileError
from lazyxla._ir.difference import OTHER_DONORS, Difference
from lazyxla._ir.graph import Graph
from lazyxla._ir.numbers import starts_as_constant
from lazyxla._ir.op import Number
from lazyxla._lowering.options import CompileOptions

_PROGRAMS_COMPARED = 32
#: An op is up to a few kernels, of three maps each.
_MAPS_FOR_EACH_STEP = 6
_FEWEST_MAPS = 100


class Request(Protocol):
    """A graph that is about to be launched, with what decides between the programs that it could have."""

    @property
    def graph(self) -> Graph: ...

    @property
    def numbers(self) -> Mapping[int, Number]:
        """The value of each Python number, by position."""

    @property
    def held_inputs(self) -> Sequence[bool]:
        """For each leaf, whether the user's program still needs its value afterwards."""

    def place_of(self, position: int) -> Place | None:
        """The line that recorded an op, if that is known."""

    def cause(self) -> Difference | None:
        """Why the graph has no program yet, if the request knows better than a comparison of graphs would."""


class _Entry(NamedTuple):
    program: Program
    #: The program has already replaced one whose constants changed.
    is_replacement: bool
    #: None once the program has been compiled again to donate other inputs.
    watch: DonorWatch | None


class ProgramCache:
    """Keeps one program for each graph and options, and drops those that were used longest ago."""

    def __init__(self) -> None:
        self._entries: OrderedDict[tuple[Graph, CompileOptions], _Entry] = OrderedDict()
        self._history = CompileHistory()

    def __len__(self) -> int:
        return len(self._entries)

    def find(self, graph: Graph, options: CompileOptions) -> Program | None:
        entry = self._entries.get((graph, options))
        return entry.program if entry else None

    def program_for(self, request: Request, options: CompileOptions) -> Program:
        """Compiles if the graph is new, if a number that was compiled in has changed, or for better donors."""
        graph, numbers = request.graph, request.numbers
        entry = self._entries.get((graph, options))
        if entry is None:
            constants = {at: number for at, number in numbers.items() if starts_as_constant(graph.ops[at], number)}
            return self._add(request, options, constants, is_replacement=False, is_watched=True, cause=request.cause())
        program, is_replacement, watch = entry
        unchanged = {at: constant for at, constant in program.constants.items() if numbers[at] == constant}
        if len(unchanged) < len(program.constants):
            # Constants that change one after another must not cost a compile each.
            constants = {} if is_replacement else unchanged
            return self._add(request, options, constants, is_replacement=True, is_watched=watch is not None)
        if watch and watch.calls_for_a_compile(request.held_inputs):
            return self._add(request, options, unchanged, is_replacement, is_watched=False, cause=OTHER_DONORS)
        self._entries.move_to_end((graph, options))
        counters["CachedCompile"] += 1
        return program

    def _add(
        self,
        request: Request,
        options: CompileOptions,
        constants: Mapping[int, Number],
        is_replacement: bool,
        is_watched: bool,
        cause: Difference | None = None,
    ) -> Program:
        graph, held, limit = request.graph, request.held_inputs, _settings.cache_size.get()
        compiler_limits.check(graph)
        program = Program(graph, options, constants, donation.choose_donors(graph, held, options))
        with events.span(events.COMPILE) as event:
            cause = self._history.note(graph, request.numbers, self.latest(), event is not None, cause)
            if event and cause:
                event.reason, event.remedy = cause.reason, cause.remedy
                if cause.position is not None:
                    event.place = request.place_of(cause.position) or event.place
            self._make_room_for_code(len(graph.ops))
            _compile(program)
        watch = DonorWatch(graph, held, options) if is_watched else None
        self._entries[graph, options] = _Entry(program, is_replacement, watch)
        self._entries.move_to_end((graph, options))
        self._drop_oldest(len(self) - limit)
        return program

    def latest(self) -> list[Program]:
        """The programs that were used last, the very last first."""
        return [entry.program for entry in itertools.islice(reversed(self._entries.values()), _PROGRAMS_COMPARED)]

    def _drop_oldest(self, count: int) -> None:
        for _ in range(count):
            self._entries.popitem(last=False)

    def _make_room_for_code(self, steps: int) -> None:
        """Drops the programs used longest ago while memory maps are scarce. XLA:CPU crashes if it cannot get one."""
        while maps := capacity.memory_maps():
            free, limit = maps
            # An eighth is left for the rest of the process.
            if free >= limit // 8 + _MAPS_FOR_EACH_STEP * steps:
                return
            if not self._entries:
                if free < min(steps + _FEWEST_MAPS, limit // 8):
                    raise CompileError(
                        f"The process has only {free} of its {limit} memory maps left, too few to compile the pending "
                        "graph, which is left as it was. Raise the limit with `sysctl vm.max_map_count`."
                    )
                return
            self._drop_oldest(math.ceil(len(self) / 8))
            gc.collect()


def _compile(program: Program) -> None:
    try:
        program.compile()
    except Exception as error:
        if capacity.is_out_of_memory(error):
            raise torch.OutOfMemoryError(str(error)) from error
        raise CompileError(f"XLA could not compile the pending graph, which is left as it was: {error}") from error
