"""Why one graph could not reuse the program of another, in words for `explain`."""

from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

from lazyxla import _settings
from lazyxla._ir.graph import Graph
from lazyxla._ir.nested import flatten
from lazyxla._ir.op import DATA, NUMBER, PICK, Like, Number, Op, Spec, input_specs
from lazyxla._ir.padding import padding_of

#: Graphs that share less than this much at their starts and ends are not versions of one another.
_LEAST_LIKENESS = 0.3
_MORE_THAN_SIZES = "More than the sizes must differ, or they would be padded. Keep the ops and the model the same."
_SMALL_SIZES = "Each pattern of sizes 0 and 1 has its own program. If there are many patterns, keep the sizes above 1."
_PADDING_IS_OFF = f"Unset {_settings.auto_padding.variable}, so that one program serves a range of sizes."
FEWER_VALUES = "Each value has its own program. Keep it fixed, or limit it to a few values."


class Difference(NamedTuple):
    """What changed between two graphs, and what the user can do about it."""

    reason: str
    remedy: str
    #: The position of the new graph's op at which the difference shows, if any.
    position: int | None = None
    #: The compile is a step towards no more of them, and so no reason for a warning.
    settles: bool = False


#: For a graph that is the same as before, when other references to its inputs have come or gone.
OTHER_DONORS = Difference(
    "the program now keeps other inputs alive, so other buffers can be reused",
    "None is needed: it happens at most once for a graph.",
    settles=True,
)
_OTHER_SETTINGS = Difference("the compiler's settings or the matmul precision changed", "Choose them before the loop.")


def _shared_start(a: Sequence[str], b: Sequence[str]) -> int:
    return next((at for at, (x, y) in enumerate(zip(a, b)) if x != y), min(len(a), len(b)))


def _call_names(graph: Graph) -> list[str]:
    return [graph.ops[position].name for position in graph.calls]


def nearest(new: Graph, earlier: Iterable[Graph]) -> Graph | None:
    """The graph among `earlier` that is most like `new`, if any is like it at all. Of equals, the first."""
    names, ops = _call_names(new), set(new.ops)

    def likeness(old: Graph) -> tuple[float, int]:
        theirs = _call_names(old)
        shared = _shared_start(names, theirs) + _shared_start(names[::-1], theirs[::-1])
        return min(shared, len(names), len(theirs)) / max(len(names), len(theirs)), len(ops.intersection(old.ops))

    best = max(earlier, key=likeness, default=None)
    return best if best is not None and likeness(best)[0] >= _LEAST_LIKENESS else None


def between(old: Graph, new: Graph, constants: Mapping[int, Number], numbers: Mapping[int, Number]) -> Difference:
    """The first difference that costs a compile, in the order in which the ops were recorded.

    Args:
        constants: the numbers that were compiled into the old graph's program, by position.
        numbers: the numbers of the new graph, by position.
    """
    first = _first_difference(old, new, constants, numbers)
    # Padding may have hidden a size or a constant that differs, and the cause then comes later.
    if first.remedy not in (_MORE_THAN_SIZES, FEWER_VALUES) or not _settings.auto_padding.get():
        return first
    others = (_other_call(old, new, *at) or _other_small_size(old, new, *at) for at in zip(old.calls, new.calls))
    return next(filter(None, others), None) or _structure_difference(old, new) or first


def _other_small_size(old: Graph, new: Graph, before: int, position: int) -> Difference | None:
    """Whether a size of a call's operands or results is 0 or 1 in only one of the graphs."""
    was, op = old.ops[before], new.ops[position]
    operands, results = zip(input_specs(was.args), input_specs(op.args)), zip(flatten(was.outs), flatten(op.outs))
    for part, pairs in ("an operand", operands), ("the shape", results):
        for a, b in pairs:
            if len(a.shape) == len(b.shape) and _differ_in_small_sizes(a.shape, b.shape):
                reason = f"{part} of {_name(op)} was {list(a.shape)}, now {list(b.shape)}"
                return Difference(reason, _SMALL_SIZES, position)
    return None


def _differ_in_small_sizes(before: Sequence[int], now: Sequence[int]) -> bool:
    return any(a != b and min(a, b) < 2 for a, b in zip(before, now))


def _other_call(old: Graph, new: Graph, before: int, position: int) -> Difference | None:
    """Whether two calls differ in what no padding can make alike."""
    was, op = old.ops[before], new.ops[position]
    if was.name != op.name:
        return _branch(f"{_name(op)} comes where {_name(was)} did", position)
    for a, b in zip(was.args, op.args):
        if type(a) is tuple and type(b) is tuple and len(a) != len(b) and Spec in map(type, b):
            remedy = "Each length of the list compiles. If there are many, the graph soon runs in pieces that do not."
            return Difference(f"{op.name} took a list of {len(a)} tensors, now {len(b)}", remedy, position)
    return None


def _first_difference(
    old: Graph, new: Graph, constants: Mapping[int, Number], numbers: Mapping[int, Number]
) -> Difference:
    # An index is compiled in again whenever a graph is new, so it is the cause only if nothing else differs.
    settling = None
    for before, position in zip(old.calls, new.calls):
        was, instruction = old.instructions[before], new.instructions[position]
        if found := _other_call(old, new, before, position):
            return found
        if len(was.inputs) == len(instruction.inputs):
            for old_input, new_input in zip(was.inputs, instruction.inputs):
                ops = old.ops[old_input], new.ops[new_input]
                if ops[0].name == ops[1].name == NUMBER:
                    found = _number_difference(*ops, constants.get(old_input), numbers[new_input], instruction.op)
                else:
                    found = _array_difference(*ops, new, new_input)
                if found and found.settles:
                    settling = settling or found._replace(position=position)
                elif found:
                    return found._replace(position=position)
        if was.op is not instruction.op:
            return _argument_difference(was.op, instruction.op)._replace(position=position)
    return _structure_difference(old, new) or settling or _OTHER_SETTINGS


def _structure_difference(old: Graph, new: Graph) -> Difference | None:
    """For graphs whose ops agree as far as both go."""
    if len(new.calls) > len(old.calls):
        position = new.calls[len(old.calls)]
        return _branch(f"the graph goes on with {_name(new.ops[position])} where it ended before", position)
    if len(new.calls) < len(old.calls):
        return _branch(f"the graph ends where {_name(old.ops[old.calls[len(new.calls)]])} came before", None)
    for before, position in zip(old.calls, new.calls):
        if old.instructions[before].inputs != new.instructions[position].inputs:
            return _branch(f"{_name(new.ops[position])} takes another tensor than before", position)
    for position, (was, instruction) in enumerate(zip(old.instructions, new.instructions)):
        if (was.replaces, was.writes_state) != (instruction.replaces, instruction.writes_state):
            call = new.call_behind(position)
            reason = f"{_name(new.ops[call])} overwrites another tensor than before, or is called from other code"
            return _branch(reason, call)
    was_kept, is_kept = _kept_results(old), _kept_results(new)
    if changed := was_kept ^ is_kept:
        call = new.calls[min(changed)[0]]
        fate = "is now kept" if min(changed) in is_kept else "is no longer kept"
        remedy = "Hold on to the same tensors in every step, for instance by always or never storing this one."
        return Difference(f"the result of {_name(new.ops[call])} {fate} after the step", remedy, call)
    return None


def _kept_results(graph: Graph) -> set[tuple[int, int]]:
    """Each output as which call gives it, and which of that call's results it is.

    Positions would not do for comparing two graphs, since a result that nothing holds or uses has none.
    """
    ranks = {position: rank for rank, position in enumerate(graph.calls)}
    ops = graph.ops
    return {(ranks[graph.call_behind(at)], ops[at].index if ops[at].name == PICK else 0) for at in graph.outputs}


def _name(op: Op) -> str:
    return "a view" if op.name == "xla::view" else op.name


def _dtype(spec: Spec) -> str:
    return str(spec.dtype).removeprefix("torch.")


def _branch(what: str, position: int | None) -> Difference:
    remedy = "Each path compiles once. If there are many, choose with torch.where or torch.cond, or sync() before it."
    return Difference(f"the program took another branch: {what}", remedy, position)


def _number_difference(before: Op, op: Op, constant: Number | None, number: Number, user: Op) -> Difference | None:
    if before.spec != op.spec:
        reason = f"a Python number given to {_name(user)} had dtype {_dtype(before.spec)}, now {_dtype(op.spec)}"
        return Difference(reason, "Pass the same type each time, such as 1.0 rather than 1.")
    if constant is not None and constant != number:
        reason = f"a Python constant given to {_name(user)} was {constant}, now {number}"
        return Difference(reason, "None is needed: from now on the program takes it as an argument.", settles=True)
    return None


def _for_other_sizes(before: Sequence[int], now: Sequence[int]) -> str:
    """The remedy for sizes that have changed, and yet have not been padded."""
    if not _settings.auto_padding.get():
        return _PADDING_IS_OFF
    return _SMALL_SIZES if _differ_in_small_sizes(before, now) else _MORE_THAN_SIZES


def _array_difference(before: Op, op: Op, new: Graph, position: int) -> Difference | None:
    if before.name != DATA or op.name != DATA or before is op:
        return None
    label = f"input {new.arrays.index(position)}"
    if before.spec.shape != op.spec.shape:
        reason = f"{label} was {list(before.spec.shape)}, now {list(op.spec.shape)}"
        if len(before.spec.shape) != len(op.spec.shape):
            return Difference(reason, "Give it the same number of dimensions each time.")
        return Difference(reason, _for_other_sizes(before.spec.shape, op.spec.shape))
    if before.spec.dtype != op.spec.dtype:
        reason = f"{label} had dtype {_dtype(before.spec)}, now {_dtype(op.spec)}"
        return Difference(reason, "Convert it to one dtype on the CPU.")
    return Difference(f"{label} is sharded differently", "Give it the same sharding in every step, with mark_sharding.")


def _sets_a_size(values: Sequence[object], ops: Sequence[Op]) -> bool:
    """Whether an argument with these values in two calls is a size of their results, and has changed it."""
    sizes = [{size for out in flatten(op.outs) for size in out.shape} for op in ops]
    return sizes[0] != sizes[1] and all(set(flatten([value])) <= own for value, own in zip(values, sizes))


def _argument_difference(before: Op, op: Op) -> Difference:
    def constants(each: Op) -> list[object]:
        return [arg for arg in each.args if not any(isinstance(part, Spec | Like) for part in flatten([arg]))]

    def shown(arg: object) -> str:
        return str(list(arg) if type(arg) is tuple else arg).removeprefix("torch.")

    changed = [(a, b) for a, b in zip(constants(before), constants(op)) if repr(a) != repr(b)]
    if padding_of(before) or padding_of(op):
        changed = []  # Their sizes and bounds are among the constants.
    if changed and op.name.startswith("xla::call"):
        reason = f"the traced function {changed[0][1]} is not the one of before"
        return Difference(reason, "Keep its constants and shapes fixed.")
    if changed and not op.name.startswith("xla::"):
        reason = f"a Python constant given to {op.name} was {shown(changed[0][0])}, now {shown(changed[0][1])}"
        padding_would_help = not _settings.auto_padding.get() and _sets_a_size(changed[0], (before, op))
        return Difference(reason, _PADDING_IS_OFF if padding_would_help else FEWER_VALUES)
    for a, b in zip(flatten(before.outs), flatten(op.outs)):
        if a.shape != b.shape:
            return Difference(
                f"the shape of {_name(op)} was {list(a.shape)}, now {list(b.shape)}", _for_other_sizes(a.shape, b.shape)
            )
        if a.dtype != b.dtype:
            return Difference(f"{_name(op)} gave dtype {_dtype(a)}, now {_dtype(b)}", "Use one dtype in every step.")
    return Difference(f"{_name(op)} has other operands or strides than before", "Give it the same ones in every step.")
