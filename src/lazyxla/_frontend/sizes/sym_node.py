"""What PyTorch asks of the node behind a SymInt, SymFloat or SymBool, answered by our expressions."""

import functools
import os
import sys
from collections.abc import Callable, Sequence
from typing import Any, overload

from torch import SymBool, SymFloat, SymInt

from lazyxla import _torch_private
from lazyxla._diagnostics.registry import counters
from lazyxla._engine.engine import engine
from lazyxla._engine.node import Node
from lazyxla._frontend import scalars
from lazyxla._frontend.sizes import expr, in_graph, on_host, shortcuts, strides
from lazyxla._frontend.sizes.expr import Dim, Dims, Expr, Value
from lazyxla._frontend.sizes.memo import MEMO_LIMIT, memoised
from lazyxla._tables import remember

Symbolic = SymInt | SymFloat | SymBool
#: A size as PyTorch passes it to a kernel.
Integer = int | SymInt

SYMBOLIC = (SymInt, SymFloat, SymBool)
_WRAPPERS: dict[type, type[Symbolic]] = {int: SymInt, float: SymFloat, bool: SymBool}
#: The files of PyTorch that expect an equality only where the op needs it, with their errors. Others also expect one
#: after they have assumed that a size is not 1, and a size that does broadcast would then fail the check.
_NEEDED_EQUALITIES: dict[str, tuple[type[Exception], str]] = {
    "LossNLL.cpp": (ValueError, "Expected input batch_size to match target batch_size, at a size of {value}"),
    "ReduceOps.cpp": (RuntimeError, "diff expects prepend and append to match the input, at a size of {value}"),
}


@overload
def to_torch(value: Dim) -> int: ...
@overload
def to_torch(value: Value) -> int | float | Symbolic: ...
def to_torch(value: Value) -> int | float | Symbolic:
    """The value as PyTorch takes it. A `SymInt` is annotated as `int`, as it is in `Tensor.shape` and in every op."""
    return _wrapped(value) if isinstance(value, Expr) else value


@overload
def from_torch(value: Integer) -> Dim: ...
@overload
def from_torch(value: float | Symbolic) -> Value: ...
def from_torch(value: float | Symbolic) -> Value:
    """The inverse of `to_torch`. Raises `AttributeError` for a symbolic number that is not ours."""
    result: Value = value.node.value if isinstance(value, SYMBOLIC) else value
    return result


def dims(values: Sequence[Any]) -> Dims:
    """`from_torch` for each of a tensor's sizes or strides, without a call for each."""
    return tuple([value if type(value) is int else value.node.value for value in values])


def is_ours(value: object) -> bool:
    """Whether the value is a number made from a dynamic size. Those of `torch.compile` and `torch.export` are not."""
    return isinstance(value, SYMBOLIC) and isinstance(getattr(value, "node", None), SizeNode)


@memoised
def _wrapped(value: Expr) -> Symbolic:
    return _WRAPPERS[value.kind](_node(value))


def _node(value: Value) -> "SizeNode":
    """One node for each value, so that the results of operations can be looked up by their operands."""
    key = (type(value), repr(value) if type(value) is float else value)  # 0.0 equals -0.0.
    known: SizeNode | None = engine.memo.get(key)
    return known or remember(engine.memo, key, SizeNode(value), MEMO_LIMIT)


class _ShapeEnv:
    """The two questions that PyTorch's Python code puts to a node's environment."""

    def evaluate_sym_node(
        self, node: "SizeNode", size_oblivious: bool = False, fallback_value: bool | None = None
    ) -> float:
        if fallback_value is None:
            return on_host.read(node.value)
        decided = expr.decide(node.value)
        return fallback_value if decided is None else decided

    def _maybe_evaluate_static(self, value: Value) -> bool | None:
        return expr.decide(value)


class SizeNode(_torch_private.SymNode):  # type: ignore[misc]
    """The `node` of our symbolic numbers. PyTorch dictates its methods, and `_OPERATIONS` adds the arithmetic ones.

    It is a subclass only because `torch.sym_ite` insists. It uses nothing of its base, and no sympy.
    """

    shape_env = _ShapeEnv()
    _hint = fx_node = None
    constant: float | None
    pytype: type

    def __init__(self, value: Value) -> None:
        self.value = value
        self.constant, self.pytype = (None, value.kind) if isinstance(value, Expr) else (value, type(value))

    @property
    def expr(self) -> Value:
        return self.value

    def graph_value(self) -> Node:
        """The number as an input of a recorded op."""
        return in_graph.node_of(self.value) if isinstance(self.value, Expr) else scalars.number(self.value)

    def is_int(self) -> bool:
        return self.pytype is int

    def is_float(self) -> bool:
        return self.pytype is float

    def is_bool(self) -> bool:
        return self.pytype is bool

    def is_constant(self) -> bool:
        return self.constant is not None

    def is_symbolic(self) -> bool:
        return self.constant is None

    def has_hint(self) -> bool:
        return False

    is_nested_int = has_hint

    def maybe_as_int(self) -> float | None:
        return self.constant

    maybe_as_float = maybe_as_bool = maybe_as_int

    def wrap_int(self, number: float) -> "SizeNode":
        return _node(number)

    wrap_float = wrap_bool = wrap_int

    def clone(self) -> "SizeNode":
        counters["xla::size_clone"] += 1
        return self  # A node never changes.

    def __deepcopy__(self, memo: object) -> "SizeNode":
        return self.clone()

    def __reduce__(self) -> tuple[type["SizeNode"], tuple[float]]:
        """A size that leaves the process becomes its value."""
        return SizeNode, (on_host.read(self.value),)

    def __repr__(self) -> str:
        if not isinstance(self.value, Expr):
            return repr(self.value)
        if self.pytype is bool:
            return repr(on_host.holds(self.value))
        if self.pytype is float or expr.spans_steps(self.value):  # It is no tensor's size, so its bound says nothing.
            return repr(on_host.read(self.value))
        if any(symbol.is_revealed for symbol in expr.symbols(self.value)) and on_host.is_known(self.value):
            return f"{on_host.read(self.value)} ({self.value})"
        return repr(self.value)

    def int_(self, file: str = "", line: int = 0) -> float:
        return on_host.read(self.value)

    guard_int = guard_float = require_hint = evaluate = int_

    def bool_(self) -> bool:
        answer = on_host.holds(self.value) if self.pytype is bool else bool(on_host.read(self.value))
        if isinstance(self.value, Expr) and (self.value.op, answer) in (("ne", True), ("eq", False)):
            _reveal(self.value)
        return answer

    def guard_bool(self, file: str, line: int) -> bool:
        if isinstance(self.value, Expr) and expr.decide(self.value) is None and shortcuts.is_shortcut(self.value, file):
            return shortcuts.for_large_sizes(self.value)
        return self.bool_()

    guard_size_oblivious = guard_bool

    # A true answer to these would change the recorded ops, so even a size that the host knows does not give one.
    def guard_or_false(self, file: str, line: int) -> bool:
        return expr.decide(self.value) is True

    def guard_or_true(self, file: str, line: int) -> bool:
        return expr.decide(self.value) is not False

    statically_known_true = guard_or_false

    def expect_true(self, file: str, line: int) -> bool:
        """A range can wait for the program's checks. Equality decides shapes, and is asked but in a few places."""
        if on_host.is_known(self.value):
            return self.bool_()
        assert isinstance(self.value, Expr)
        if "eq(" in self.value.key:
            return _expect_equality(self.value, file) or self.bool_()
        size = expr.symbols(self.value)[0]
        if "Indexing" in file:
            in_graph.require(self.value, IndexError, "index is out of bounds for a dimension with size {value}", size)
        else:
            place = f"{os.path.basename(file)}:{line}"
            in_graph.require(self.value, RuntimeError, f"A size of {{value}} failed PyTorch's check at {place}", size)
        return True

    def sym_sum(self, nodes: Sequence["SizeNode"]) -> "SizeNode":
        return SizeNode(sum(on_host.shortened(node.value) for node in nodes))

    def round(self, ndigits: int | None = None) -> "SizeNode":
        counters["xla::size_round"] += 1
        value = on_host.shortened(self.value)
        return SizeNode(expr.apply("round", value) if ndigits is None else expr.apply("round_to", value, ndigits))

    # Last, because it hides the type `str` from the annotations after it.
    str = _graph_repr = __str__ = __repr__


def _expect_equality(condition: Expr, file: str) -> bool:
    """Lets the program check that a size from data equals a fixed number, and says whether it does."""
    error, sizes = _NEEDED_EQUALITIES.get(os.path.basename(file)), expr.symbols(condition)
    if error is None or condition.op != "eq" or len(sizes) != 1:
        return False
    in_graph.require(condition, *error, sizes[0])
    return True


def _reveal(comparison: Expr) -> None:
    """Lets sizes that were found to differ print their values, since an error message is likely to follow."""
    frame = sys._getframe(2)
    while frame.f_back and frame.f_globals.get("__name__") in ("torch", __name__):
        frame = frame.f_back
    symbols = expr.symbols(comparison)
    is_library_check = frame.f_globals.get("__name__", "").startswith(("torch.nn.", "lazyxla."))
    if len(symbols) > 1 or (is_library_check and abs(expr.compared_terms(comparison).get((), 0)) > 1):
        for symbol in symbols:
            symbol.is_revealed = True


def _integer_or(name: str, on_integers: Callable[..., Value]) -> Callable[..., Value]:
    return lambda *args: on_integers(*args) if all(map(expr.is_integer, args)) else expr.apply(name, *args)


def _logical(name: str, absorbing: bool) -> Callable[[Value, Value], Value]:
    def combine(a: Value, b: Value) -> Value:
        if isinstance(a, Expr) and isinstance(b, Expr):
            return a if a == b else expr.apply(name, a, b)
        constant, other = (b, a) if isinstance(a, Expr) else (a, b)
        return absorbing if constant == absorbing else other

    return combine


def _named(name: str) -> Callable[..., Value]:
    return functools.partial(expr.apply, name)


def _power(base: Dim, exponent: Dim) -> Value:
    if isinstance(exponent, int) and exponent <= 8 and len(expr.terms(base)) <= 2:
        return strides.numel([base] * exponent)
    return expr.apply("pow", base, exponent)


def _to_integer(name: str) -> Callable[[Value], Value]:
    return lambda x: x if expr.is_integer(x) else expr.apply(name, x)


#: Each method of a node that makes another, and what it does to the values.
_OPERATIONS: dict[str, Callable[..., Value]] = {
    "add": _integer_or("add", expr.add),
    "sub": _integer_or("sub", lambda a, b: a - b),
    "mul": _integer_or("mul", expr.multiply),
    "neg": _integer_or("neg", lambda a: a * -1),
    "mod": _integer_or("mod", expr.modulo),
    "pos": lambda a: a,
    "abs": lambda a: a if expr.span(a)[0] >= 0 else expr.apply("abs", a),
    **dict.fromkeys(("floordiv", "int_floordiv"), _integer_or("floordiv", expr.floor_divide)),
    **dict.fromkeys(("truediv", "int_truediv", "float_truediv"), _named("truediv")),
    **dict.fromkeys(("pow", "float_pow"), _named("pow")),
    "pow_by_natural": _power,
    **{name: functools.partial(expr.compare, name) for name in ("eq", "ne", "lt", "le", "gt", "ge")},
    **{name: _named(name) for name in ("lshift", "rshift", "is_integer")},
    **{name: _to_integer(name) for name in ("floor", "ceil", "trunc")},
    **{f"sym_{name}": _named(name) for name in (*expr.REAL_FUNCTIONS, "not", "float")},
    **dict.fromkeys(("and_", "sym_and"), _logical("and_", False)),
    **dict.fromkeys(("or_", "sym_or"), _logical("or_", True)),
    "bitwise_and": _named("and_"),
    "bitwise_or": _named("or_"),
    **dict.fromkeys(("xor", "bitwise_xor"), _named("xor")),
    "sym_int": _to_integer("trunc"),
    "sym_max": expr.maximum,
    "sym_min": expr.minimum,
    "sym_ite": expr.choose,
}


def _operation(name: str, function: Callable[..., Value]) -> Callable[..., SizeNode]:
    counter = f"xla::size_{name.removeprefix('int_').removeprefix('float_')}"

    def method(*nodes: SizeNode) -> SizeNode:
        counters[counter] += 1
        key = (name, nodes)
        result: SizeNode | None = engine.memo.get(key)
        if result is None:
            value = function(*[on_host.shortened(node.value) for node in nodes])
            result = remember(engine.memo, key, _node(value), MEMO_LIMIT)
        return result

    return method


def _layout_question(answer: Callable[..., int]) -> Callable[..., SizeNode]:
    def method(self: SizeNode, shape: Sequence[SizeNode], stride: Sequence[SizeNode]) -> SizeNode:
        return SizeNode(answer(tuple(node.value for node in shape), tuple(node.value for node in stride)))

    return method


for _name, _function in _OPERATIONS.items():
    setattr(SizeNode, _name, _operation(_name, _function))
for _name, _answer in {
    "is_contiguous": strides.is_contiguous,
    "is_non_overlapping_and_dense": strides.is_dense,
    "is_non_overlapping_and_dense_indicator": lambda shape, stride: int(strides.is_dense(shape, stride)),
    **{f"is_channels_last_{what}_{n}d": strides.is_channels_last for what in ("contiguous", "strides") for n in (2, 3)},
}.items():
    setattr(SizeNode, _name, _layout_question(_answer))
