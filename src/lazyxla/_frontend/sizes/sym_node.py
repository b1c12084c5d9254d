"""What PyTorch asks of the node behind a SymInt, SymFloat or SymBool, answered by our expressions."""

import contextlib
import functools
import os
import sys
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch

from lazyxla import _torch_private
from lazyxla._diagnostics.registry import counters
from lazyxla._engine.node import Node
from lazyxla._frontend import scalars
from lazyxla._frontend.sizes import expr, sizes, strides
from lazyxla._frontend.sizes.expr import Expr, Value

_WRAPPERS: dict[type, Any] = {int: torch.SymInt, float: torch.SymFloat, bool: torch.SymBool}
SYMBOLIC = tuple(_WRAPPERS.values())


def to_torch(value: Value) -> Any:
    return _wrapped(value) if isinstance(value, Expr) else value


@expr.memoised
def _wrapped(value: Expr) -> Any:
    return _WRAPPERS[value.kind](_node(value))


def _node(value: Value) -> "SizeNode":
    """One node for each value, so that the results of operations can be looked up by their operands."""
    key = (type(value), repr(value) if type(value) is float else value)  # 0.0 equals -0.0.
    return expr.MEMO.get(key) or expr.remember(key, SizeNode(value))


def is_ours(value: object) -> bool:
    """Whether it is a number made from a dynamic size. Those of `torch.compile` and `torch.export` are not."""
    return isinstance(value, SYMBOLIC) and isinstance(getattr(value, "node", None), SizeNode)


def from_torch(value: Any) -> Any:
    return value.node.value if isinstance(value, SYMBOLIC) else value


def dims(values: Sequence[Any]) -> tuple[Any, ...]:
    return tuple([value if type(value) is int else value.node.value for value in values])


class _ThreadState(threading.local):
    skips_shortcuts = False


_thread = _ThreadState()

#: These gradients branch on a size of 0 or 1 only to save work, or to reach the result that the general form gives.
_BACKWARD_WITH_SHORTCUTS = (
    "Cumsum",
    "Cummax",
    "Cummin",
    "Logcumsumexp",
    "Var",
    "Std",
    "Mean",
    "Cat",
    "Sum",
    "Repeat",
    "Index",
    "Gather",
)


#: These gradients, and the code in these files, ask about sizes only to choose a layout, and "no" is always safe.
_BACKWARD_WITH_LAYOUTS = ("MmBackward", "AddmmBackward")
_FILES_WITH_LAYOUTS = ("TensorImpl.h", "SymbolicShapeMeta.h", "SymbolicShapeMeta.cpp")


@contextlib.contextmanager
def skipping_shortcuts() -> Iterator[None]:
    """In this block, PyTorch's C++ is told that a dynamic size is neither 0 nor 1, and takes its general path."""
    before, _thread.skips_shortcuts = _thread.skips_shortcuts, True
    try:
        yield
    finally:
        _thread.skips_shortcuts = before


def _is_shortcut(condition: Expr) -> bool:
    if not (_thread.skips_shortcuts or _torch_private.running_backward().startswith(_BACKWARD_WITH_SHORTCUTS)):
        return False
    # It is one if the answer is the same for sizes of 2 and for large ones.
    is_between_sizes = condition.op in ("eq", "ne") and sum(map(bool, expr.terms(condition.args[0]))) > 1
    return not is_between_sizes and expr.evaluate(condition, lambda symbol: 2) == _for_large_sizes(condition)


def _for_large_sizes(condition: Expr) -> bool:
    """The answer if every size is large, and no two are equal."""
    return expr.evaluate(condition, lambda symbol: 1_000_003 + 1009 * expr.symbols(condition).index(symbol))


class _ShapeEnv:
    """The two questions that PyTorch's Python code puts to a node's environment."""

    def evaluate_sym_node(self, node: "SizeNode", size_oblivious: bool = False, fallback_value: Any = None) -> Any:
        if fallback_value is None:
            return sizes.read(node.value)
        decided = expr.decide(node.value)
        return fallback_value if decided is None else decided

    def _maybe_evaluate_static(self, value: Value) -> bool | None:
        return expr.decide(value)


class SizeNode(_torch_private.SymNode):
    """A subclass only because `torch.sym_ite` insists. It uses nothing of its base, and no sympy."""

    shape_env: Any = _ShapeEnv()
    _hint = fx_node = None
    constant: Any
    pytype: type

    def __init__(self, value: Value) -> None:
        self.value: Any = value
        self.constant, self.pytype = (None, value.kind) if isinstance(value, Expr) else (value, type(value))

    @property
    def expr(self) -> Any:
        return self.value

    def graph_value(self) -> Node:
        return sizes.node_of(self.value) if self.constant is None else scalars.number(self.constant)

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

    def maybe_as_int(self) -> Any:
        return self.constant

    maybe_as_float = maybe_as_bool = maybe_as_int

    def wrap_int(self, number: Any) -> "SizeNode":
        return _node(number)

    wrap_float = wrap_bool = wrap_int

    def clone(self) -> "SizeNode":
        counters["xla::size_clone"] += 1
        return self  # A node never changes.

    def __deepcopy__(self, memo: Any) -> "SizeNode":
        return self.clone()

    def __reduce__(self) -> Any:
        """A size that leaves the process becomes its value."""
        return SizeNode, (sizes.read(self.value),)

    def __repr__(self) -> Any:
        if self.constant is not None:
            return repr(self.constant)
        if self.pytype is bool:
            return repr(sizes.ask(self.value))
        if self.pytype is float or expr.is_running(self.value):  # It is no tensor's size, so its bound says nothing.
            return repr(sizes.read(self.value))
        if any(symbol.is_revealed for symbol in expr.symbols(self.value)) and sizes.is_known(self.value):
            return f"{sizes.read(self.value)} ({self.value})"
        return repr(self.value)

    str = _graph_repr = __str__ = __repr__

    def int_(self, file: Any = "", line: int = 0) -> Any:
        return sizes.read(self.value)

    guard_int = guard_float = require_hint = evaluate = int_

    def bool_(self) -> bool:
        answer = sizes.ask(self.value) if self.pytype is bool else bool(sizes.read(self.value))
        if self.constant is None and self.value.op == ("ne" if answer else "eq"):
            _reveal(self.value)
        return answer

    def guard_bool(self, file: Any, line: int) -> bool:
        if self.constant is None and expr.decide(self.value) is None:
            if file.endswith(_FILES_WITH_LAYOUTS) or _torch_private.running_backward().startswith(
                _BACKWARD_WITH_LAYOUTS
            ):
                return _for_large_sizes(self.value)
            if _is_shortcut(self.value):
                return _for_large_sizes(self.value)
        return self.bool_()

    guard_size_oblivious = guard_bool

    # A true answer to these would change the recorded ops, so even a size that the host knows does not give one.
    def guard_or_false(self, file: Any, line: int) -> bool:
        return expr.decide(self.value) is True

    def guard_or_true(self, file: Any, line: int) -> bool:
        return expr.decide(self.value) is not False

    statically_known_true = guard_or_false

    def expect_true(self, file: Any, line: int) -> bool:
        """Equality decides shapes, so it is asked. A range can wait for the program's checks."""
        if self.constant is not None or sizes.is_known(self.value) or "eq(" in self.value.key:
            return self.bool_()
        size = expr.symbols(self.value)[0]
        if "Indexing" in file:
            sizes.require(self.value, IndexError, "index is out of bounds for a dimension with size {value}", size)
        else:
            place = f"{os.path.basename(file)}:{line}"
            sizes.require(self.value, RuntimeError, f"A size of {{value}} failed PyTorch's check at {place}", size)
        return True

    def sym_sum(self, nodes: Sequence["SizeNode"]) -> "SizeNode":
        return SizeNode(sum(sizes.shortened(node.value) for node in nodes))

    def round(self, ndigits: int | None = None) -> "SizeNode":
        counters["xla::size_round"] += 1
        value = sizes.shortened(self.value)
        return SizeNode(expr.apply("round", value) if ndigits is None else expr.apply("round_to", value, ndigits))


def _reveal(comparison: Expr) -> None:
    """Lets sizes that were found to differ print their values, since an error message is likely to follow."""
    frame: Any = sys._getframe(2)
    while frame.f_back and frame.f_globals.get("__name__") in ("torch", __name__):
        frame = frame.f_back
    symbols = expr.symbols(comparison)
    is_library_check = frame.f_globals.get("__name__", "").startswith(("torch.nn.", "lazyxla."))
    if len(symbols) > 1 or (is_library_check and abs(expr.terms(comparison.args[0]).get((), 0)) > 1):
        for symbol in symbols:
            symbol.is_revealed = True


def _integer_or(name: str, on_integers: Callable[..., Any]) -> Callable[..., Any]:
    return lambda *args: on_integers(*args) if all(expr.kind_of(x) is int for x in args) else expr.apply(name, *args)


def _logical(name: str, absorbing: bool) -> Callable[[Value, Value], Any]:
    def combine(a: Value, b: Value) -> Any:
        if isinstance(a, Expr) and isinstance(b, Expr):
            return a if a == b else expr.apply(name, a, b)
        constant, other = (b, a) if isinstance(a, Expr) else (a, b)
        return absorbing if constant == absorbing else other

    return combine


def _named(name: str) -> Callable[..., Any]:
    return functools.partial(expr.apply, name)


def _power(base: Any, exponent: Any) -> Any:
    if isinstance(exponent, int) and exponent <= 8 and len(expr.terms(base)) <= 2:
        return strides.numel([base] * exponent)
    return expr.apply("pow", base, exponent)


def _to_integer(name: str) -> Callable[[Value], Any]:
    return lambda x: x if expr.kind_of(x) is int else expr.apply(name, x)


_MATH = ("sqrt", "cos", "cosh", "sin", "sinh", "tan", "tanh", "asin", "acos", "atan", "log2")

#: Each method of a node that makes another, and what it does to the values.
OPERATIONS: dict[str, Callable[..., Any]] = {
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
    **{f"sym_{name}": _named(name) for name in (*_MATH, "not", "float")},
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


def _operation(name: str, function: Callable[..., Any]) -> Callable[..., SizeNode]:
    counter = f"xla::size_{name.removeprefix('int_').removeprefix('float_')}"

    def method(*nodes: SizeNode) -> SizeNode:
        counters[counter] += 1
        key = (name, nodes)
        result = expr.MEMO.get(key)
        if result is None:
            result = expr.remember(key, _node(function(*[sizes.shortened(node.value) for node in nodes])))
        return result

    return method


def _layout_question(answer: Callable[[Any, Any], Any]) -> Callable[..., SizeNode]:
    def method(self: SizeNode, shape: Sequence[SizeNode], stride: Sequence[SizeNode]) -> SizeNode:
        return SizeNode(answer(tuple(node.value for node in shape), tuple(node.value for node in stride)))

    return method


for _name, _function in OPERATIONS.items():
    setattr(SizeNode, _name, _operation(_name, _function))
for _name, _answer in {
    "is_contiguous": strides.is_contiguous,
    "is_non_overlapping_and_dense": strides.is_dense,
    "is_non_overlapping_and_dense_indicator": lambda shape, stride: int(strides.is_dense(shape, stride)),
    **{f"is_channels_last_{what}_{n}d": strides.is_channels_last for what in ("contiguous", "strides") for n in (2, 3)},
}.items():
    setattr(SizeNode, _name, _layout_question(_answer))
