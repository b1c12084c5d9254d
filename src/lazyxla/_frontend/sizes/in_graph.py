"""The value of a size as a node of the graph, where using it costs no read."""

import contextlib
import math
from collections.abc import Sequence

from lazyxla._engine import calls
from lazyxla._engine.node import Node
from lazyxla._frontend import scalars
from lazyxla._frontend.sizes import expr, on_host
from lazyxla._frontend.sizes.expr import Dim, Expr, Monomial, Polynomial, Symbol, Value
from lazyxla._frontend.sizes.memo import memoised
from lazyxla._ir.nested import map_to_tuples
from lazyxla._ir.op import Op, Spec, leaf_op_of

#: The name of a function, and its operands.
Formula = tuple[object, ...]

_SCALARS: dict[type, Op] = {kind: leaf_op_of(Spec((), dtype)) for kind, dtype in scalars.DTYPES.items()}
_INT64 = range(-(1 << 63), 1 << 63)


def record(name: str, args: Sequence[object], result: Op) -> Node:
    """Records one of the engine's ops. Nodes and expressions among `args`, nested or not, are its inputs."""
    return calls.record_call(name, map_to_tuples(_as_input, args), [result])[0]


def _as_input(arg: object) -> object:
    return node_of(arg) if isinstance(arg, Expr) else arg


@memoised
def node_of(value: Expr) -> Node:
    """A scalar node with the expression's value.

    Each part that the host can work out is one number, so the graph is the same whatever went into that part.
    """
    if isinstance(value, Symbol):
        return value.node
    spans_steps = expr.spans_steps(value)
    if spans_steps:
        on_host.read_all([symbol for symbol in value.inner_symbols if symbol.is_computed])

    def host_value(part: Value) -> float | None:
        # A size that merely happens to have been read stays in the graph, or reading it would compile.
        if all(symbol.is_from_host or (spans_steps and symbol.value is not None) for symbol in expr.symbols(part)):
            # Only the device can go on after a division by a size of zero, whose result an empty tensor never uses.
            with contextlib.suppress(ArithmeticError, ValueError):
                number: float = expr.kind_of(part)(on_host.read(part))
                return number
        return None

    inputs: list[Node] = []

    def as_input(node: Node) -> Formula:
        inputs.append(node)
        return "input", len(inputs) - 1

    def formula(part: Value) -> Formula:
        if (number := host_value(part)) is not None:
            return as_input(_number(number))
        assert isinstance(part, Expr)
        if isinstance(part, Symbol):
            return as_input(part.node)
        if part.op == "round_to":  # JAX needs a constant for the number of digits.
            return part.op, formula(part.args[0]), on_host.read(part.args[1])
        if not isinstance(part, Polynomial):
            return part.op, *map(formula, part.args)
        factors: dict[Monomial, float] = {(): 0}
        for monomial, factor in part.terms.items():
            numbers = list(map(host_value, monomial))
            rest = tuple(atom for atom, number in zip(monomial, numbers) if number is None)
            factors[rest] = factors.get(rest, 0) + factor * math.prod(x for x in numbers if x is not None)
        return "sum", *[("product", formula(factor), *map(formula, rest)) for rest, factor in factors.items()]

    whole = formula(value)
    return inputs[0] if whole[0] == "input" else record("xla::size", (whole, inputs), _SCALARS[value.kind])


def _number(value: float) -> Node:
    if type(value) is int and value not in _INT64:
        raise OverflowError("An integer that was computed from dynamic sizes does not fit 64 bits")
    return scalars.number(value)


def require(condition: Value, error: type[Exception], message: str, value: Dim = 0) -> None:
    """Raises `error` unless the condition holds: now if the host can tell, or else through the program's checks.

    `value` takes the place of "{value}" in the message.
    """
    if isinstance(condition, Expr) and not on_host.is_known(condition):
        calls.record_call("xla::require", (node_of(condition), _as_input(value), error, message), [])
    elif not on_host.read(condition):
        raise error(message.replace("{value}", str(on_host.read(value))))
