"""The compiled programs of this process, by the structure of their graphs."""

import gc
import itertools
from collections import OrderedDict
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import torch

from lazyxla import _settings
from lazyxla._backend import capacity, compiler_limits, donation, platform, recompiles
from lazyxla._backend.program import Program
from lazyxla._diagnostics import events
from lazyxla._diagnostics.registry import counters
from lazyxla._engine import failures
from lazyxla._errors import CompileError
from lazyxla._ir.cut import Cut
from lazyxla._ir.difference import OTHER_DONORS, Difference, Graph
from lazyxla._ir.numbers import binding_of
from lazyxla._lowering import trace

_PROGRAMS_COMPARED = 32
#: An op is up to a few kernels, of three maps each.
_MAPS_FOR_EACH_STEP = 6
_FEWEST_MAPS = 100


class _Entry(NamedTuple):
    program: Program
    #: It already replaced a program whose constants changed.
    is_replacement: bool
    #: None once it has been compiled again to donate other inputs.
    watch: donation.Watch | None


_programs: OrderedDict[Any, _Entry] = OrderedDict()


def size() -> int:
    return len(_programs)


def set_options(options: Mapping[str, Any] | None) -> dict[str, Any]:
    """Returns the options of before."""
    before = dict(Program.custom_options)
    Program.custom_options = tuple(sorted((name, _option_value(value)) for name, value in (options or {}).items()))
    return before


def _option_value(value: Any) -> Any:
    return {"true": True, "false": False}.get(value.lower(), value) if isinstance(value, str) else value


def _key(cut: Cut) -> Any:
    return cut.key, trace.matmul_precision, Program.custom_options, platform.options()


def find(cut: Cut) -> Program | None:
    entry = _programs.get(_key(cut))
    return entry and entry.program


def program_for(cut: Cut) -> Program:
    nodes = cut.nodes
    key = _key(cut)
    found = _programs.get(key)
    if found is None:
        numbers = ((slot, nodes[slot]) for slot in cut.numbers)
        constants = {slot: node.value for slot, node in numbers if binding_of(node.op).starts_constant(node.value)}
        return _compile(cut, constants, is_replacement=False, is_watched=True)

    program, is_replacement, watch = found
    unchanged = {slot: value for slot, value in program.constants.items() if nodes[slot].value == value}
    if len(unchanged) < len(program.constants):
        # Constants that change one after another must not cost a compile each.
        return _compile(cut, {} if is_replacement else unchanged, is_replacement=True, is_watched=watch is not None)
    if watch and watch.calls_for_a_compile(cut, program.steps):
        return _compile(cut, unchanged, is_replacement, is_watched=False, cause=OTHER_DONORS)
    _programs.move_to_end(key)
    counters["CachedCompile"] += 1
    return program


def _compile(
    cut: Cut, constants: dict[int, Any], is_replacement: bool, is_watched: bool, cause: Difference | None = None
) -> Program:
    platform.current()
    compiler_limits.check(node.op.spec for node in cut.nodes)
    limit = _settings.cache_size.get()
    program = Program(cut, constants)
    with events.span(events.COMPILE) as event:
        graph = Graph(program.steps, cut.outputs, {slot: cut.nodes[slot].value for slot in cut.numbers})
        recompiles.examine(cut, graph, _latest_graphs(), event, cause)
        _make_room_for_code(len(program.steps))
        try:
            program.compile()
        except Exception as error:
            if failures.is_out_of_memory(error):
                raise torch.OutOfMemoryError(str(error)) from error
            raise CompileError(f"XLA could not compile the pending graph, which is left as it was: {error}") from error
    watch = donation.Watch(cut, program.arrays[: program.donated]) if is_watched else None
    _programs[_key(cut)] = _Entry(program, is_replacement, watch)
    _programs.move_to_end(_key(cut))
    while len(_programs) > limit:
        _programs.popitem(last=False)
    return program


def _latest_graphs() -> Iterator[Graph]:
    for entry in itertools.islice(reversed(_programs.values()), _PROGRAMS_COMPARED):
        yield Graph(entry.program.steps, entry.program.outputs, entry.program.constants)


def _make_room_for_code(steps: int) -> None:
    """Drops the programs used longest ago while memory maps are scarce. XLA:CPU crashes if it cannot get one."""
    while maps := capacity.memory_maps():
        free, limit = maps
        # An eighth is left for the rest of the process.
        if free >= limit // 8 + _MAPS_FOR_EACH_STEP * steps:
            return
        if not _programs:
            if free < min(steps + _FEWEST_MAPS, limit // 8):
                raise CompileError(
                    f"The process has only {free} of its {limit} memory maps left, too few to compile the pending "
                    "graph, which is left as it was. Raise the limit with `sysctl vm.max_map_count`."
                )
            return
        for _ in range(-(-len(_programs) // 8)):
            _programs.popitem(last=False)
        gc.collect()
