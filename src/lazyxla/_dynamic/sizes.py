"""The value of a size: in the graph, where it costs nothing, or on the host, where it may cost a read."""

from collections.abc import Iterable, Sequence
from typing import Any

import torch

from lazyxla._device import scalars
from lazyxla._device.storage import engine_op
from lazyxla._diagnostics import events
from lazyxla._diagnostics.registry import counters
from lazyxla._dynamic import expr
from lazyxla._dynamic.expr import Dim, Expr, Symbol, Value
from lazyxla._graph import tape
from lazyxla._graph.node import Node, Op, Spec, data_op
from lazyxla._runtime import executor, transfer

_SCALARS: dict[type, Op] = {kind: data_op(Spec((), dtype)) for kind, dtype in scalars.DTYPES.items()}

executor.before_cut.append(expr.MEMO.clear)


def record(name: str, args: Sequence[Any], result: Op | None) -> Any:
    """Records one of the engine's ops. Nodes and expressions among `args`, nested or not, are its inputs."""
    inputs: list[Node] = []

    def template(arg: Any) -> Any:
        if arg is None or type(arg) is int:
            return arg
        if isinstance(arg, Expr):
            inputs.append(node_of(arg))
            return _SCALARS[arg.kind]
        if isinstance(arg, Node):
            inputs.append(arg)
            return _SCALARS[type(arg.value)] if arg.op.spec.weak else arg.op.data
        return tuple(map(template, arg)) if isinstance(arg, tuple | list) else arg

    nodes = tape.record_all(engine_op(name, template(args), result), inputs)
    return nodes[0] if nodes else None


@expr.memoised
def node_of(value: Expr) -> Node:
    if isinstance(value, Symbol):
        return value.node
    inputs: list[Any] = []

    def formula(part: Value) -> Any:
        if isinstance(part, Symbol | float):
            # A float is an input, so that a new one compiles nothing.
            inputs.append(part if isinstance(part, Symbol) else scalars.number(part))
            return ("input", len(inputs) - 1)
        if not isinstance(part, Expr):
            return part
        if part.op == "polynomial":
            return ("sum", *(("product", factor, *map(formula, monomial)) for monomial, factor in part.args))
        return (part.op, *map(formula, part.args))

    return record("xla::size", (formula(value), inputs), _SCALARS[value.kind])


def is_known(value: Value) -> bool:
    return all(symbol.value is not None for symbol in expr.symbols(value))


def read_all(values: Iterable[Value], also: Sequence[Node] = ()) -> None:
    """Makes these values known on the host, and computes the nodes in `also`, with at most one program."""
    unknown = [symbol for value in values for symbol in expr.symbols(value) if symbol.value is None]
    if not unknown:
        executor.compute(also)
        return
    reason = f"a size from {' and '.join(sorted({symbol.source for symbol in unknown}))} was read back"
    with events.span(events.SIZE_READ, reason, "Use x.shape[dim] as it is, without int(), len() or a branch on it."):
        executor.compute([*(symbol.node for symbol in unknown), *also])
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
        record("xla::require", (condition, value, error, message), None)
    elif not read(condition):
        raise error(message.replace("{value}", str(read(value))))
