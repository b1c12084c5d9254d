"""Why one graph could not reuse the program of another."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from lazyxla._ir.cut import Step, call_behind, is_leaf
from lazyxla._ir.node import DATA, NUMBER, PICK, Like, Op, Spec, flatten

#: Graphs that share less than this much at their starts and ends are not versions of one another.
_LEAST_LIKENESS = 0.3

_BUCKETS = "Keep the size fixed, by padding or by a few buckets, or bound it with lazyxla.bounded."


class Graph(NamedTuple):
    steps: Sequence[Step]
    outputs: Sequence[int]
    #: The numbers that are compiled in, by slot.
    constants: Mapping[int, Any]

    @property
    def calls(self) -> list[int]:
        return [slot for slot, step in enumerate(self.steps) if not is_leaf(step.op) and step.op.name != PICK]

    @property
    def names(self) -> list[str]:
        return [self.steps[slot].op.name for slot in self.calls]


class Difference(NamedTuple):
    reason: str
    remedy: str
    #: The slot of the new graph's op at which it shows, if any.
    slot: int | None = None


#: For a graph that is the same as before, when other references to its inputs have come or gone.
OTHER_DONORS = Difference(
    "the program now keeps other inputs alive, so other buffers can be reused",
    "None is needed: it happens at most once for a graph.",
)


def _shared_start(a: Sequence[Any], b: Sequence[Any]) -> int:
    return next((at for at, (x, y) in enumerate(zip(a, b)) if x != y), min(len(a), len(b)))


def nearest(new: Graph, earlier: Iterable[Graph]) -> Graph | None:
    """The most alike of `earlier`, and of equals the first."""
    names, ops = new.names, {step.op for step in new.steps}

    def likeness(old: Graph) -> tuple[float, int]:
        theirs = old.names
        shared = _shared_start(names, theirs) + _shared_start(names[::-1], theirs[::-1])
        return min(shared, len(names), len(theirs)) / max(len(names), len(theirs)), len(ops & {s.op for s in old.steps})

    scored = [(likeness(old), old) for old in earlier]
    score, best = max(scored, key=lambda pair: pair[0], default=((0.0, 0), None))
    return best if score[0] >= _LEAST_LIKENESS else None


def between(old: Graph, new: Graph) -> Difference:
    """The first difference, in the order in which the ops were recorded."""
    for before, slot in zip(old.calls, new.calls):
        (old_op, old_inputs, *_), (op, inputs, *_) = old.steps[before], new.steps[slot]
        if old_op.name != op.name:
            return _branch(f"{_name(op)} comes where {_name(old_op)} did", slot)
        if len(old_inputs) == len(inputs):
            for was, source in zip(old_inputs, inputs):
                if found := _input_difference(old, was, new, source, op):
                    return Difference(*found, slot)
        if old_op is not op:
            return Difference(*_argument_difference(old_op, op), slot)
    if len(new.calls) > len(old.calls):
        slot = new.calls[len(old.calls)]
        return _branch(f"the graph goes on with {_name(new.steps[slot].op)} where it ended before", slot)
    if len(new.calls) < len(old.calls):
        return _branch(f"the graph ends where {_name(old.steps[old.calls[len(new.calls)]].op)} came before", None)
    for before, slot in zip(old.calls, new.calls):
        if old.steps[before].inputs != new.steps[slot].inputs:
            return _branch(f"{_name(new.steps[slot].op)} takes another tensor than before", slot)
    for slot, (earlier, step) in enumerate(zip(old.steps, new.steps)):
        if (earlier.replaces, earlier.writes_state) != (step.replaces, step.writes_state):
            call = call_behind(new.steps, slot)
            reason = f"{_name(new.steps[call].op)} overwrites another tensor than before, or is called from other code"
            return _branch(reason, call)
    for slot in sorted(set(old.outputs) ^ set(new.outputs)):
        call = call_behind(new.steps, slot)
        fate = "is now kept" if slot in new.outputs else "is no longer kept"
        remedy = "Hold on to the same tensors in every step, for instance by always or never storing this one."
        return Difference(f"the result of {_name(new.steps[call].op)} {fate} after the step", remedy, call)
    return Difference("the compiler's settings or the matmul precision changed", "Choose them before the loop.")


def _name(op: Op) -> str:
    return "a view" if op.name == "xla::view" else op.name


def _dtype(spec: Spec) -> str:
    return str(spec.dtype).removeprefix("torch.")


def _branch(what: str, slot: int | None) -> Difference:
    remedy = "Each path compiles once. If there are many, choose with torch.where or torch.cond, or sync() before it."
    return Difference(f"the program took another branch: {what}", remedy, slot)


def _input_difference(old: Graph, was: int, new: Graph, slot: int, user: Op) -> tuple[str, str] | None:
    before, op = old.steps[was].op, new.steps[slot].op
    if before.name == op.name == NUMBER:
        if before.spec != op.spec:
            reason = f"a Python number given to {_name(user)} had dtype {_dtype(before.spec)}, now {_dtype(op.spec)}"
            return reason, "Pass the same type each time, such as 1.0 rather than 1."
        if was in old.constants and old.constants[was] != new.constants.get(slot, old.constants[was]):
            reason = f"a Python constant given to {_name(user)} was {old.constants[was]}, now {new.constants[slot]}"
            return reason, "None is needed: from now on the program takes it as an argument."
    if before.name != DATA or op.name != DATA or before is op:
        return None
    label = f"input {sum(step.op.name == DATA for step in new.steps[:slot])}"
    if before.spec.shape != op.spec.shape:
        reason = f"{label} was {list(before.spec.shape)}, now {list(op.spec.shape)}"
        if len(before.spec.shape) != len(op.spec.shape):
            return reason, "Give it the same number of dimensions each time."
        dims = [dim for dim, (a, b) in enumerate(zip(before.spec.shape, op.spec.shape)) if a != b]
        named = f"dimension {dims[0]}" if len(dims) == 1 else f"dimensions {' and '.join(map(str, dims))}"
        call = f"lazyxla.bounded(x, {dims[0]}, limit)" if len(dims) == 1 else f"lazyxla.bounded(x, {dims}, limits)"
        return f"{reason}; bound {named}", f"Upload it with {call}, or pad it to a fixed shape."
    if before.spec.dtype != op.spec.dtype:
        return f"{label} had dtype {_dtype(before.spec)}, now {_dtype(op.spec)}", "Convert it to one dtype on the CPU."
    return f"{label} is sharded differently", "Give it the same sharding in every step, with mark_sharding."


def _argument_difference(before: Op, op: Op) -> tuple[str, str]:
    def constants(each: Op) -> list[Any]:
        return [arg for arg in each.args if not any(isinstance(part, Spec | Like) for part in flatten([arg]))]

    def shown(arg: Any) -> str:
        return str(list(arg) if type(arg) is tuple else arg).removeprefix("torch.")

    changed = [(a, b) for a, b in zip(constants(before), constants(op)) if repr(a) != repr(b)]
    if changed and op.name.startswith("xla::call"):
        return f"the traced function {changed[0][1]} is not the one of before", "Keep its constants and shapes fixed."
    if changed and not op.name.startswith("xla::"):
        reason = f"a Python constant given to {op.name} was {shown(changed[0][0])}, now {shown(changed[0][1])}"
        return reason, "Each value has its own program. Keep it fixed, or limit it to a few values."
    for a, b in zip(flatten(before.outs), flatten(op.outs)):
        if a.shape != b.shape:
            return f"the shape of {_name(op)} was {list(a.shape)}, now {list(b.shape)}", _BUCKETS
        if a.dtype != b.dtype:
            return f"{_name(op)} gave dtype {_dtype(a)}, now {_dtype(b)}", "Use one dtype in every step."
    return f"{_name(op)} has other operands or strides than before", "Give it the same ones in every step."
