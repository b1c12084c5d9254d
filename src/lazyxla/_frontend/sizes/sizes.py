"""The value of a size: in the graph, where it costs nothing, or on the host, where it may cost a read."""

import contextlib
import math
from collections.abc import Iterable, Sequence
from typing import Any

import torch

from lazyxla._diagnostics import events
from lazyxla._diagnostics.registry import counters
from lazyxla._engine import calls, transfer
from lazyxla._engine.engine import engine
from lazyxla._engine.node import Node
from lazyxla._frontend import scalars
from lazyxla._frontend.sizes import expr
from lazyxla._frontend.sizes.expr import Dim, Expr, Symbol, Value
from lazyxla._ir.nested import map_to_tuples
from lazyxla._ir.op import Op, Spec, leaf_op_of

#: The name of a function, and its operands.
Formula = tuple[object, ...]

_SCALARS: dict[type, Op] = {kind: leaf_op_of(Spec((), dtype)) for kind, dtype in scalars.DTYPES.items()}


#: A running sum of this length gives way to its value, if that takes no program.
_LONG = 48
#: Beyond either of these any expression does, so that neither an operation's cost nor the recursion keeps growing.
_LONGEST, _DEEPEST = 512, 128
_INT64 = range(-(1 << 63), 1 << 63)


def record(name: str, args: Sequence[object], result: Op) -> Node:
    """Records one of the engine's ops. Nodes and expressions among `args`, nested or not, are its inputs."""
    return calls.record_call(name, map_to_tuples(_as_input, args), [result])[0]


def _as_input(arg: object) -> object:
    return node_of(arg) if isinstance(arg, Expr) else arg


@expr.memoised
def node_of(value: Expr) -> Node:
    """Each part that the host can work out is one number, so the graph is the same whatever went into that part."""
    if isinstance(value, Symbol):
        return value.node
    is_running = expr.is_running(value)
    if is_running:
        read_all([symbol for symbol in value.inner_symbols if _is_computed(symbol)])

    def on_host(part: Value) -> float | None:
        # A size that merely happens to have been read stays in the graph, or reading it would compile.
        if all(symbol.is_from_host or (is_running and symbol.value is not None) for symbol in expr.symbols(part)):
            # Only the device can go on after a division by a size of zero, whose result an empty tensor never uses.
            with contextlib.suppress(ArithmeticError, ValueError):
                return expr.kind_of(part)(read(part))  # type: ignore[no-any-return]
        return None

    inputs: list[Node] = []

    def as_input(node: Node) -> Formula:
        inputs.append(node)
        return "input", len(inputs) - 1

    def formula(part: Value) -> Formula:
        if (number := on_host(part)) is not None:
            return as_input(_number(number))
        assert isinstance(part, Expr)
        if isinstance(part, Symbol):
            return as_input(part.node)
        if part.op == "round_to":  # JAX needs a constant for the number of digits.
            return part.op, formula(part.args[0]), read(part.args[1])
        if part.op != "polynomial":
            return part.op, *map(formula, part.args)
        factors: dict[tuple[Expr, ...], float] = {(): 0}
        for monomial, factor in part.args:
            numbers = list(map(on_host, monomial))
            rest = tuple(atom for atom, number in zip(monomial, numbers) if number is None)
            factors[rest] = factors.get(rest, 0) + factor * math.prod(x for x in numbers if x is not None)
        return "sum", *[("product", formula(factor), *map(formula, rest)) for rest, factor in factors.items()]

    whole = formula(value)
    return inputs[0] if whole[0] == "input" else record("xla::size", (whole, inputs), _SCALARS[value.kind])


def _number(value: float) -> Node:
    if type(value) is int and value not in _INT64:
        raise OverflowError("An integer that was computed from dynamic sizes does not fit 64 bits")
    return scalars.number(value)


def _is_computed(symbol: Symbol) -> bool:
    return symbol.node.result is not None


def shortened(value: Value) -> Value:
    """The same value. An expression that has grown long, as a running loss does, is worked out and starts afresh."""
    if not isinstance(value, Expr) or value.length < _LONG:
        return value
    is_due = (value.kind is float or expr.is_running(value)) and all(map(_is_computed, value.inner_symbols))
    if is_due or value.length > _LONGEST or value.depth > _DEEPEST:
        return expr.total(value, read(value))
    return value


def is_known(value: Value) -> bool:
    return all(symbol.value is not None for symbol in expr.symbols(value))


def read_all(values: Iterable[Value], also: Sequence[Node] = ()) -> None:
    """Makes these values known on the host, and computes the nodes in `also`, with at most one program."""
    unknown = [symbol for value in values for symbol in expr.symbols(value) if symbol.value is None]
    if not unknown:
        engine.compute(also)
        return
    reason = f"a size from {' and '.join(sorted({symbol.source for symbol in unknown}))} was read back"
    with events.span(events.SIZE_READ, reason, "Use x.shape[dim] as it is, without int(), len() or a branch on it."):
        engine.compute([*(symbol.node for symbol in unknown), *also])
        for symbol in unknown:
            if symbol.value is None:
                counters["SizeRead"] += 1
                count = torch.empty((), dtype=torch.int64, device="cpu")
                transfer.download(symbol.node, count)
                symbol.value = int(count)


def read(value: Value) -> Any:
    if not isinstance(value, Expr):
        return value
    if not is_known(value):
        read_all([value])
    return expr.evaluate(value, lambda symbol: symbol.value)


def ask(condition: Value) -> bool:
    decided = expr.decide(condition)
    return bool(read(condition)) if decided is None else decided


def are_equal(a: Dim, b: Dim) -> bool:
    return a == b or ask(expr.compare("eq", a, b))


def require(condition: Value, error: type[Exception], message: str, value: Dim = 0) -> None:
    """Raises unless the condition holds: now if the host can tell, or else through the program's checks."""
    if isinstance(condition, Expr) and not is_known(condition):
        calls.record_call("xla::require", (node_of(condition), _as_input(value), error, message), [])
    elif not read(condition):
        raise error(message.replace("{value}", str(read(value))))
