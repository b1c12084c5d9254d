"""Expressions over dynamic sizes, in a normal form and with an interval.

An integer expression is a polynomial whose variables are symbols and applications such as `max(n, 3)`.
Whatever simplifies to a constant is a plain Python number, so code can treat sizes and integers alike.
"""

import functools
import itertools
import math
import operator
import weakref
from collections.abc import Callable, Iterable
from typing import Any, TypeVar, Union

from lazyxla import _tables
from lazyxla._engine.engine import engine
from lazyxla._engine.node import Node
from lazyxla._frontend.sizes import intervals

Dim = Union[int, "Expr"]
Value = Union[bool, int, float, "Expr"]
Terms = dict[tuple["Expr", ...], int]
Result = TypeVar("Result")

#: Results worked out since the graph was last cut. The engine empties it then, so unused sizes die with their step.
MEMO = engine.memo
#: For a loop that never runs the graph.
_MEMO_LIMIT = 50_000


def remember(key: object, result: Result) -> Result:
    _tables.remember(MEMO, key, result, _MEMO_LIMIT)
    return result


def memoised(function: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(function)
    def lookup(*args: Any) -> Any:
        key = (function, *args)
        result = MEMO.get(key, MEMO)
        return remember(key, function(*args)) if result is MEMO else result

    return lookup


class Expr:
    """`op` applied to `args`. Expressions are interned, so `==` compares structure; `compare` compares values."""

    __slots__ = (
        "__weakref__",
        "args",
        "depth",
        "has_total",
        "high",
        "inner_symbols",
        "key",
        "kind",
        "length",
        "low",
        "op",
    )

    def __init__(self, op: str, args: tuple[Any, ...], kind: type, key: str, span: intervals.Interval) -> None:
        self.op, self.args, self.kind, self.key = op, args, kind, key
        self.low, self.high = span
        parts = [atom for monomial, _ in args for atom in monomial] if op == "polynomial" else args
        self.inner_symbols = tuple({symbol: None for part in parts for symbol in symbols(part)})
        #: How many operations and symbols it would take to write out, and how deeply they are nested.
        self.length: int = 1
        self.depth: int = 1
        #: Whether it is, or is computed from, a `total`.
        self.has_total: bool = op == "total"
        for part in parts:
            if isinstance(part, Expr):
                self.length += part.length
                self.depth = max(self.depth, part.depth + 1)
                self.has_total |= part.has_total

    def __repr__(self) -> str:
        return f"<={self.high}"

    def __add__(self, other: Dim) -> Dim:
        return add(self, other)

    def __sub__(self, other: Dim) -> Dim:
        return add(self, multiply(other, -1))

    def __rsub__(self, other: Dim) -> Dim:
        return add(other, multiply(self, -1))

    def __mul__(self, other: Dim) -> Dim:
        return multiply(self, other)

    def __floordiv__(self, other: Dim) -> Dim:
        return floor_divide(self, other)

    def __rfloordiv__(self, other: Dim) -> Dim:
        return floor_divide(other, self)

    __radd__, __rmul__ = __add__, __mul__


_LARGEST_BOUND = 1 << 63
_serials = itertools.count()
_interned: weakref.WeakValueDictionary[str, Expr] = weakref.WeakValueDictionary()


class Symbol(Expr):
    """A size between 0 and its bound, whose value is `node`."""

    __slots__ = ("is_from_host", "is_pinned", "is_revealed", "node", "source", "step", "value")

    def __init__(self, bound: int, node: Node, source: str, value: int | None = None) -> None:
        # Keys sort as the symbols were made, so that each step builds the same graph.
        super().__init__("symbol", (), int, f"s{next(_serials):012x}", (0, bound))
        self.node, self.source, self.step = node, source, engine.cuts
        #: The host gave the size, rather than read it.
        self.is_from_host = value is not None
        #: Its value, once the host knows it.
        self.value = value
        #: It was broadcast as a dimension of size 1, which autograd must be able to prove.
        self.is_pinned = False
        #: It was found to differ from another size, so it prints with its value.
        self.is_revealed = False


def total(expression: Expr, value: float) -> Expr:
    """Stands for a long expression whose value is known. Unlike a plain number, it does not fix a shape made of it."""
    # The bounds of a running product would grow for ever.
    low = -math.inf if expression.low < -_LARGEST_BOUND else min(expression.low, _LARGEST_BOUND)
    high = math.inf if expression.high > _LARGEST_BOUND else max(expression.high, -_LARGEST_BOUND)
    return Expr("total", (value,), expression.kind, f"t{next(_serials):012x}", (low, high))


def is_running(value: Expr) -> bool:
    """Whether it gathers sizes from step after step, as a running sum does and a tensor's shape does not."""
    return value.has_total or len({symbol.step for symbol in value.inner_symbols}) > 2


def bound(size: Dim) -> int:
    return size if isinstance(size, int) else max(size.high, 0)


def span(value: Value) -> intervals.Interval:
    return (value.low, value.high) if isinstance(value, Expr) else (value, value)


def kind_of(value: Value) -> type:
    return value.kind if isinstance(value, Expr) else type(value)


# Polynomials


def terms(size: Dim) -> Terms:
    if not isinstance(size, Expr):
        return {(): size} if size else {}
    return dict(size.args) if size.op == "polynomial" else {(size,): 1}


def _rank(monomial: tuple[Expr, ...]) -> tuple[int, list[str]]:
    return len(monomial), [atom.key for atom in reversed(monomial)]


def _polynomial(found: Terms) -> Dim:
    ordered = sorted(((monomial, factor) for monomial, factor in found.items() if factor), key=lambda t: _rank(t[0]))
    if not ordered or not ordered[-1][0]:
        return ordered[0][1] if ordered else 0
    if len(ordered) == 1 and ordered[0][1] == 1 and len(ordered[0][0]) == 1:
        return ordered[0][0][0]
    key = "+".join("*".join([str(factor), *(atom.key for atom in monomial)]) for monomial, factor in ordered)
    key = f"({key})"
    known = _interned.get(key)
    return known or _interned.setdefault(
        key, Expr("polynomial", tuple(ordered), int, key, _polynomial_span(ordered, span))
    )


def _polynomial_span(ordered: Iterable[Any], span_of: Callable[[Value], intervals.Interval]) -> intervals.Interval:
    products = [
        functools.reduce(intervals.product, map(span_of, monomial), (factor, factor)) for monomial, factor in ordered
    ]
    return sum(low for low, _ in products), sum(high for _, high in products)


def add(a: Dim, b: Dim) -> Dim:
    if type(a) is int:
        return a + b if type(b) is int else _add(b, a) if a else b
    return _add(a, b) if b else a


def multiply(a: Dim, b: Dim) -> Dim:
    if type(a) is int:
        a, b = b, a
    if type(b) is int and (type(a) is int or 0 <= b <= 1):
        return a * b if type(a) is int else b and a
    return _multiply(a, b)


@memoised
def _add(a: Dim, b: Dim) -> Dim:
    found = terms(a)
    for monomial, factor in terms(b).items():
        found[monomial] = found.get(monomial, 0) + factor
    return _polynomial(found)


@memoised
def _multiply(a: Dim, b: Dim) -> Dim:
    found: Terms = {}
    for (left, m), (right, n) in itertools.product(terms(a).items(), terms(b).items()):
        monomial = tuple(sorted(left + right, key=operator.attrgetter("key")))
        found[monomial] = found.get(monomial, 0) + m * n
    return _polynomial(found)


@memoised
def divide(a: Dim, b: Dim) -> tuple[Dim, Dim]:
    """`(q, r)` with `a = q * b + r`, where no term of `r` is a multiple of the leading term of `b`."""
    if b == 1 or a == 0 or a == b:
        return 1 if a == b else a, 0
    lead, factor = max(terms(b).items(), key=lambda term: _rank(term[0]))
    quotient: Dim = 0
    while True:
        for monomial, multiple in sorted(terms(a).items(), key=lambda term: _rank(term[0]), reverse=True):
            rest = list(monomial)
            if multiple % factor == 0 and all(atom in rest and not rest.remove(atom) for atom in lead):  # type: ignore[func-returns-value]
                part = _polynomial({tuple(rest): multiple // factor})
                quotient, a = quotient + part, a - part * b
                break
        else:
            return quotient, a


def floor_divide(a: Dim, b: Dim) -> Dim:
    if b == 0:
        raise ZeroDivisionError("integer division or modulo by zero")
    quotient, rest = divide(a, b)
    return quotient + apply("floordiv", rest, b) if rest != 0 else quotient


def modulo(a: Dim, b: Dim) -> Dim:
    if b == 0:
        raise ZeroDivisionError("integer division or modulo by zero")
    rest = divide(a, b)[1]
    return apply("mod", rest, b) if rest != 0 else 0


def maximum(a: Any, b: Any) -> Any:
    if decide(compare("ge", a, b), pins=False):
        return a
    return b if decide(compare("ge", b, a), pins=False) else apply("max", *sorted((a, b), key=_key))


def minimum(a: Any, b: Any) -> Any:
    if decide(compare("le", a, b), pins=False):
        return a
    return b if decide(compare("le", b, a), pins=False) else apply("min", *sorted((a, b), key=_key))


def compare(name: str, a: Value, b: Value) -> Any:
    """`name` is one of "eq", "ne", "lt", "le", "gt" and "ge"."""
    if kind_of(a) is int and kind_of(b) is int:
        if type(b) is int and name in ("eq", "ne") and not span(a)[0] <= b <= span(a)[1]:
            return name == "ne"
        return apply(name, a - b, 0)  # type: ignore[operator]
    return apply(name, a, b)


def choose(condition: Value, a: Value, b: Value) -> Any:
    if isinstance(condition, Expr) and a != b:
        return apply("ite", condition, a, b)
    return a if condition else b


# Applications

_FUNCTIONS: dict[str, Callable[..., Any]] = {
    "max": max,
    "min": min,
    "ite": lambda condition, a, b: a if condition else b,
    "not": operator.not_,
    "float": float,
    "is_integer": lambda x: float(x).is_integer(),
    "round": round,
    "round_to": round,
    "total": lambda value: value,
}
_KINDS: dict[str, type] = {
    **dict.fromkeys(("eq", "ne", "lt", "le", "gt", "ge", "not", "is_integer"), bool),
    **dict.fromkeys(("floor", "ceil", "trunc", "round"), int),
}


def _function(name: str) -> Callable[..., Any]:
    return _FUNCTIONS.get(name) or getattr(operator, name, None) or getattr(math, name)


def _key(value: Value) -> str:
    return value.key if isinstance(value, Expr) else repr(value)


def apply(name: str, *args: Value) -> Any:
    """Applies a function of `operator` or `math`, or one of the few above, by its name."""
    if not any(isinstance(arg, Expr) for arg in args):
        return _function(name)(*args)
    key = f"{name}({','.join(map(_key, args))})"
    result = MEMO.get(key)
    if result is None:
        is_float = name in ("float", "truediv") or hasattr(math, name) > hasattr(operator, name)
        kind = _KINDS.get(name) or (float if is_float or float in map(kind_of, args) else kind_of(args[-1]))
        low, high = intervals.apply(name, list(map(span, args)), kind)
        result = kind(low) if low == high else _interned.setdefault(key, Expr(name, args, kind, key, (low, high)))
        remember(key, result)
    return result


def symbols(value: Value) -> tuple[Symbol, ...]:
    """The symbols of an expression, each once."""
    if type(value) is Expr:
        return value.inner_symbols
    return (value,) if type(value) is Symbol else ()


def evaluate(value: Value, value_of: Callable[[Symbol], Any]) -> Any:
    if not isinstance(value, Expr):
        return value
    if isinstance(value, Symbol):
        return value_of(value)
    if value.op == "polynomial":
        return sum(factor * math.prod(evaluate(x, value_of) for x in monomial) for monomial, factor in value.args)
    return _function(value.op)(*[evaluate(arg, value_of) for arg in value.args])


def decide(condition: Value, pins: bool = True) -> bool | None:
    """The answer that the expression and the intervals give without any value, if they give one."""
    if not isinstance(condition, Expr):
        return bool(condition)
    for symbol in condition.inner_symbols if pins else ():
        if symbol.is_pinned:
            low, high = _pinned_span(condition)
            return bool(low) if low == high else None
    return None


def _pinned_span(value: Value) -> intervals.Interval:
    if isinstance(value, Symbol) and value.is_pinned:
        return value.value, value.value
    if not isinstance(value, Expr) or value.op in ("symbol", "total"):
        return span(value)
    if value.op == "polynomial":
        return _polynomial_span(value.args, _pinned_span)
    return intervals.apply(value.op, list(map(_pinned_span, value.args)), value.kind)
