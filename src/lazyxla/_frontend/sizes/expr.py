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
from typing import Literal, TypeAlias, TypeGuard, TypeVar, overload

from lazyxla._engine.engine import engine
from lazyxla._engine.node import Node
from lazyxla._frontend.sizes import intervals
from lazyxla._frontend.sizes.intervals import Interval
from lazyxla._frontend.sizes.memo import MEMO_LIMIT, memoised
from lazyxla._tables import remember

#: A size, stride or offset, fixed or dynamic.
Dim: TypeAlias = "int | Expr"
Dims = tuple[Dim, ...]
#: Any number or condition that may depend on sizes, such as `n / 2` or `n > 3`.
Value: TypeAlias = "bool | int | float | Expr"
#: The factors of a product, in the order of their keys.
Monomial = tuple["Expr", ...]
#: A polynomial, as the coefficient of each monomial. `2 * n * m + 3` is `{(n, m): 2, (): 3}`.
Terms = dict[Monomial, int]
Operand = TypeVar("Operand", Dim, Value)


class Expr:
    """`op` applied to `args`, whose value is an int, float or bool, as `kind` says, between `low` and `high`.

    Expressions are interned by `key`, which spells them out. So `==` compares structure, while `<` gives a condition.
    """

    def __init__(self, op: str, args: tuple[Value, ...], kind: type, key: str, span: Interval) -> None:
        self.op, self.args, self.kind, self.key = op, args, kind, key
        self.low, self.high = span
        self.inner_symbols: tuple[Symbol, ...] = tuple({symbol: None for arg in args for symbol in symbols(arg)})
        #: How many operations and symbols it would take to write out, and how deeply they are nested.
        self.length: int = 1
        self.depth: int = 1
        self.has_evaluated_part: bool = op == "evaluated"
        for arg in args:
            if isinstance(arg, Expr):
                self.length += arg.length
                self.depth = max(self.depth, arg.depth + 1)
                self.has_evaluated_part |= arg.has_evaluated_part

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

    def __neg__(self) -> Dim:
        return multiply(self, -1)

    def __lt__(self, other: Dim) -> Value:
        return compare("lt", self, other)

    def __le__(self, other: Dim) -> Value:
        return compare("le", self, other)

    def __gt__(self, other: Dim) -> Value:
        return compare("gt", self, other)

    def __ge__(self, other: Dim) -> Value:
        return compare("ge", self, other)

    __radd__, __rmul__ = __add__, __mul__


_LARGEST_BOUND = 1 << 63
_serials = itertools.count()
_interned: weakref.WeakValueDictionary[str, Expr] = weakref.WeakValueDictionary()


class Polynomial(Expr):
    """A sum of products with integer coefficients. Its `args` are all the factors."""

    def __init__(self, terms: Terms, key: str) -> None:
        atoms = tuple([atom for monomial in terms for atom in monomial])
        super().__init__("polynomial", atoms, int, key, _polynomial_span(terms, span))
        self.terms = terms


class Symbol(Expr):
    """A size between 0 and its bound, whose value is `node`. `source` names its maker, such as "nonzero"."""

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

    @property
    def is_computed(self) -> bool:
        return self.node.result is not None


def evaluated(expression: Expr, value: float) -> Expr:
    """Stands for a long expression whose value is known. Unlike a plain number, it does not fix a shape made of it."""
    # The bounds of a running product would grow for ever.
    low = -math.inf if expression.low < -_LARGEST_BOUND else min(expression.low, _LARGEST_BOUND)
    high = math.inf if expression.high > _LARGEST_BOUND else max(expression.high, -_LARGEST_BOUND)
    return Expr("evaluated", (value,), expression.kind, f"t{next(_serials):012x}", (low, high))


def spans_steps(value: Expr) -> bool:
    """Whether the value gathers sizes from step after step, as a running sum does and a tensor's shape does not."""
    return value.has_evaluated_part or len({symbol.step for symbol in value.inner_symbols}) > 2


def bound(size: Dim) -> int:
    """The length to which a dimension of this size is padded."""
    return size if isinstance(size, int) else max(size.high, 0)  # type: ignore[return-value]  # `high` is finite.


def span(value: Value) -> Interval:
    """The least and the greatest that the value can be."""
    return (value.low, value.high) if isinstance(value, Expr) else (value, value)


def is_integer(value: Value) -> TypeGuard[Dim]:
    return (value.kind if isinstance(value, Expr) else type(value)) is int


def kind_of(value: Value) -> type:
    return value.kind if isinstance(value, Expr) else type(value)


def has_dynamic(shape: Iterable[Dim]) -> bool:
    return any(isinstance(size, Expr) for size in shape)


# Polynomials


def terms(size: Dim) -> Terms:
    """The size as a polynomial, in a new dict."""
    if not isinstance(size, Expr):
        return {(): size} if size else {}
    return dict(size.terms) if type(size) is Polynomial else {(size,): 1}


def _rank(term: tuple[Monomial, int]) -> tuple[int, list[str]]:
    return len(term[0]), [atom.key for atom in reversed(term[0])]


def _polynomial(found: Terms) -> Dim:
    ordered = sorted([(monomial, factor) for monomial, factor in found.items() if factor], key=_rank)
    match ordered:
        case []:
            return 0
        case [((), constant)]:
            return constant
        case [((atom,), 1)]:
            return atom
    text = "+".join("*".join([str(factor), *(atom.key for atom in monomial)]) for monomial, factor in ordered)
    key = f"({text})"
    return _interned.get(key) or _interned.setdefault(key, Polynomial(dict(ordered), key))


def _polynomial_span(found: Terms, span_of: Callable[[Value], Interval]) -> Interval:
    products = [
        functools.reduce(intervals.product, map(span_of, atoms), span(factor)) for atoms, factor in found.items()
    ]
    return sum(low for low, _ in products), sum(high for _, high in products)


def add(a: Dim, b: Dim) -> Dim:
    if type(a) is int:
        a, b = b, a
    if type(a) is int and type(b) is int:
        return a + b
    return a if b == 0 else _add(a, b)


def multiply(a: Dim, b: Dim) -> Dim:
    if type(a) is int:
        a, b = b, a
    if type(a) is int and type(b) is int:
        return a * b
    return 0 if b == 0 else a if b == 1 else _multiply(a, b)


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
    lead, factor = max(terms(b).items(), key=_rank)
    quotient: Dim = 0
    while True:
        for monomial, multiple in sorted(terms(a).items(), key=_rank, reverse=True):
            if multiple % factor == 0 and (rest := _cancel(monomial, lead)) is not None:
                part = _polynomial({rest: multiple // factor})
                quotient, a = quotient + part, a - part * b
                break
        else:
            return quotient, a


def _cancel(monomial: Monomial, divisor: Monomial) -> Monomial | None:
    """The factors that remain after a division, or None if the monomial is no multiple of the divisor."""
    rest = list(monomial)
    for atom in divisor:
        if atom not in rest:
            return None
        rest.remove(atom)
    return tuple(rest)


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


def maximum(a: Operand, b: Operand) -> Operand:
    if decide(compare("ge", a, b), use_pins=False):
        return a
    return b if decide(compare("ge", b, a), use_pins=False) else apply("max", *sorted((a, b), key=_key))


def minimum(a: Operand, b: Operand) -> Operand:
    if decide(compare("le", a, b), use_pins=False):
        return a
    return b if decide(compare("le", b, a), use_pins=False) else apply("min", *sorted((a, b), key=_key))


def compare(name: str, a: Value, b: Value) -> Value:
    """A condition. `name` is "eq", "ne", "lt", "le", "gt" or "ge". Integers are compared as `a - b` with 0."""
    if is_integer(a) and is_integer(b):
        if type(b) is int and name in ("eq", "ne") and not span(a)[0] <= b <= span(a)[1]:
            return name == "ne"
        return apply(name, a - b, 0)
    return apply(name, a, b)


def compared_terms(comparison: Expr) -> Terms:
    """The terms of `a - b`, for a comparison of the integers `a` and `b`."""
    difference = comparison.args[0]
    return terms(difference) if isinstance(difference, Expr) else {}


def choose(condition: Value, a: Operand, b: Operand) -> Operand:
    """`a if condition else b`, without a read."""
    if isinstance(condition, Expr) and a != b:
        return apply("ite", condition, a, b)
    return a if condition else b


# Applications

REAL_FUNCTIONS = ("sqrt", "cos", "cosh", "sin", "sinh", "tan", "tanh", "asin", "acos", "atan", "log2")
#: The functions that an expression may apply, beside those of `operator`.
_FUNCTIONS: dict[str, Callable[..., float]] = {
    **{name: getattr(math, name) for name in (*REAL_FUNCTIONS, "floor", "ceil", "trunc")},
    "max": max,
    "min": min,
    "ite": lambda condition, a, b: a if condition else b,
    "not": operator.not_,
    "float": float,
    "is_integer": lambda x: float(x).is_integer(),
    "round": round,
    "round_to": round,
    "evaluated": lambda value: value,
}
#: The type of a function's result, where that does not follow its operands.
_KINDS: dict[str, type] = {
    **dict.fromkeys(("eq", "ne", "lt", "le", "gt", "ge", "not", "is_integer"), bool),
    **dict.fromkeys(("floor", "ceil", "trunc", "round"), int),
    **dict.fromkeys(("float", "truediv", *REAL_FUNCTIONS), float),
}


def _function(name: str) -> Callable[..., float]:
    return _FUNCTIONS.get(name) or getattr(operator, name)


def _key(value: Value) -> str:
    return value.key if isinstance(value, Expr) else repr(value)


@overload
def apply(name: Literal["floordiv", "mod", "max", "min", "ite"], *args: Dim) -> Dim: ...
@overload
def apply(name: str, *args: Value) -> Value: ...
def apply(name: str, *args: Value) -> Value:
    """Applies a function by its name. The result is a plain number if its interval leaves it only one value."""
    if not any(isinstance(arg, Expr) for arg in args):
        return _function(name)(*args)
    key = f"{name}({','.join(map(_key, args))})"
    result: Value | None = engine.memo.get(key)
    if result is None:
        kind = _KINDS.get(name) or (float if float in map(kind_of, args) else kind_of(args[-1]))
        low, high = intervals.apply(name, list(map(span, args)), kind)
        result = kind(low) if low == high else _interned.setdefault(key, Expr(name, args, kind, key, (low, high)))
        remember(engine.memo, key, result, MEMO_LIMIT)
    return result


def symbols(value: Value) -> tuple[Symbol, ...]:
    """The symbols of an expression, each once."""
    if type(value) is Symbol:
        return (value,)  # Among its own `inner_symbols` it would be a cycle, and keep its node alive.
    return value.inner_symbols if isinstance(value, Expr) else ()


def evaluate(value: Value, value_of: Callable[[Symbol], int]) -> float:
    """The number that results if each symbol is `value_of(symbol)`."""
    if not isinstance(value, Expr):
        return value
    if type(value) is Symbol:
        return value_of(value)
    if type(value) is Polynomial:
        return sum(factor * math.prod(evaluate(x, value_of) for x in atoms) for atoms, factor in value.terms.items())
    return _function(value.op)(*[evaluate(arg, value_of) for arg in value.args])


def decide(condition: Value, use_pins: bool = True) -> bool | None:
    """The answer that the intervals and the pinned symbols give, or None if only a read could tell."""
    if not isinstance(condition, Expr):
        return bool(condition)
    if use_pins:
        for symbol in condition.inner_symbols:
            if symbol.is_pinned:
                low, high = _pinned_span(condition)
                return bool(low) if low == high else None
    return None


def _pinned_span(value: Value) -> Interval:
    if type(value) is Symbol and value.is_pinned and value.value is not None:
        return value.value, value.value
    if not isinstance(value, Expr) or value.op in ("symbol", "evaluated"):
        return span(value)
    if type(value) is Polynomial:
        return _polynomial_span(value.terms, _pinned_span)
    return intervals.apply(value.op, list(map(_pinned_span, value.args)), value.kind)
