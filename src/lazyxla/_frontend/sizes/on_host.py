"""The value of a size on the host. For a size from data that means a read, which runs the graph and waits for it."""

import operator
from collections.abc import Iterable, Sequence
from typing import overload

import torch

from lazyxla._diagnostics import events
from lazyxla._diagnostics.registry import counters
from lazyxla._engine import transfer
from lazyxla._engine.engine import engine
from lazyxla._engine.node import Node
from lazyxla._frontend.sizes import expr
from lazyxla._frontend.sizes.expr import Dim, Expr, Value

#: A running sum of this length gives way to its value, if that takes no program.
_LONG = 48
#: Beyond either of these any expression does, so that neither an operation's cost nor the recursion keeps growing.
_LONGEST, _DEEPEST = 512, 128


def is_known(value: Value) -> bool:
    """Whether `read` would cost nothing."""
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


@overload
def read(value: Dim) -> int: ...
@overload
def read(value: Value) -> int | float: ...
def read(value: Value) -> int | float:
    """The value as a Python number. Each symbol is read from the device at most once."""
    if not isinstance(value, Expr):
        return value
    if not is_known(value):
        read_all([value])
    return expr.evaluate(value, operator.attrgetter("value"))


def holds(condition: Value) -> bool:
    """Whether the condition is true. It is read only if the bounds leave it open: `n <= 10` is free if `n` is `<=8`."""
    decided = expr.decide(condition)
    return bool(read(condition)) if decided is None else decided


def are_equal(a: Dim, b: Dim) -> bool:
    return a == b or holds(expr.compare("eq", a, b))


def shortened(value: Value) -> Value:
    """The same value. An expression that has grown long, as a running loss does, is worked out and starts afresh."""
    if not isinstance(value, Expr) or value.length < _LONG:
        return value
    is_no_size = value.kind is float or expr.spans_steps(value)
    is_due = is_no_size and all(symbol.is_computed for symbol in value.inner_symbols)
    if is_due or value.length > _LONGEST or value.depth > _DEEPEST:
        return expr.evaluated(value, read(value))
    return value
