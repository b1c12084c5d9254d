"""The compiled programs of this process, by the structure of their graphs."""

import itertools
from collections import OrderedDict
from collections.abc import Mapping
from typing import Any

from lazyxla import _settings
from lazyxla._diagnostics import events
from lazyxla._diagnostics.registry import counters
from lazyxla._errors import CompileError
from lazyxla._graph.cut import Cut
from lazyxla._graph.difference import Graph
from lazyxla._graph.numbers import binding_of
from lazyxla._lowering import trace
from lazyxla._runtime import compiler_limits, interrupts, platform, recompiles
from lazyxla._runtime.program import Program

_PROGRAMS_COMPARED = 32

#: Each program, and whether it already replaced one whose constants changed.
_programs: OrderedDict[Any, tuple[Program, bool]] = OrderedDict()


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


def has(cut: Cut) -> bool:
    return _key(cut) in _programs


def program_for(cut: Cut) -> Program:
    nodes = cut.nodes
    key = _key(cut)
    found = _programs.get(key)
    if found is None:
        numbers = ((slot, nodes[slot]) for slot in cut.numbers)
        constants = {slot: node.value for slot, node in numbers if binding_of(node.op).starts_constant(node.value)}
        return _compile(cut, constants, is_replacement=False)

    program, is_replacement = found
    unchanged = {slot: value for slot, value in program.constants.items() if nodes[slot].value == value}
    if len(unchanged) < len(program.constants):
        # Constants that change one after another must not cost a compile each.
        return _compile(cut, {} if is_replacement else unchanged, is_replacement=True)
    _programs.move_to_end(key)
    counters["CachedCompile"] += 1
    return program


def _compile(cut: Cut, constants: dict[int, Any], is_replacement: bool) -> Program:
    platform.current()
    compiler_limits.check(node.op.spec for node in cut.nodes)
    limit = _settings.cache_size.get()
    program = Program(cut, constants)
    with events.span(events.COMPILE) as event:
        graph = Graph(program.steps, cut.outputs, {slot: cut.nodes[slot].value for slot in cut.numbers})
        latest = itertools.islice(reversed(_programs.values()), _PROGRAMS_COMPARED)
        recompiles.examine(cut, graph, (Graph(old.steps, old.outputs, old.constants) for old, _ in latest), event)
        try:
            with interrupts.deferred():
                program.compile()
        except Exception as error:
            raise CompileError(f"XLA could not compile the pending graph, which is left as it was: {error}") from error
    _programs[_key(cut)] = (program, is_replacement)
    _programs.move_to_end(_key(cut))
    while len(_programs) > limit:
        _programs.popitem(last=False)
    return program
