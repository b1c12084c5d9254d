"""Interval arithmetic. An interval may be wider than the values that occur, never narrower."""

import itertools
import math
import operator
from collections.abc import Callable

#: The least and the greatest value, which may be infinite. A condition's are booleans.
Interval = tuple[float, float]

_UNBOUNDED: Interval = (-math.inf, math.inf)
_MAYBE: Interval = (False, True)


def product(a: Interval, b: Interval) -> Interval:
    try:
        return _corners(lambda x, y: x * y if x and y else 0, a, b)
    except OverflowError:  # Infinity, times an integer that no float holds.
        return _UNBOUNDED


def apply(name: str, args: list[Interval], kind: type) -> Interval:
    """The interval of a function's result, which has the type `kind`, given the intervals of its operands."""
    if kind is float and name in ("floordiv", "mod"):
        return _UNBOUNDED  # Their rules count on whole numbers.
    try:
        return _RULES[name](*args)
    except (KeyError, ArithmeticError, ValueError):
        return _MAYBE if kind is bool else _UNBOUNDED


def _corners(function: Callable[..., float], *args: Interval) -> Interval:
    """For a function that is monotonic in each argument."""
    values = [function(*corner) for corner in itertools.product(*args)]
    has_nan = any(value != value for value in values)  # `math.isnan` overflows on a large integer.
    return _UNBOUNDED if has_nan else (min(values), max(values))


def _monotonic(function: Callable[..., float]) -> Callable[..., Interval]:
    return lambda *args: _corners(function, *args)


def _equal(a: Interval, b: Interval) -> Interval:
    return a[0] == a[1] == b[0] == b[1], a[0] <= b[1] and b[0] <= a[1]


def _not(a: Interval) -> Interval:
    return not a[1], not a[0]


def _floor_divide(a: Interval, b: Interval) -> Interval:
    # A divisor is not zero.
    sides = [(max(b[0], 1), b[1]), (b[0], min(b[1], -1))]
    parts = [_corners(operator.floordiv, a, side) for side in sides if side[0] <= side[1]]
    return min(low for low, _ in parts), max(high for _, high in parts)


def _modulo(a: Interval, b: Interval) -> Interval:
    if b[0] < 0:
        return b[0] + 1, max(b[1] - 1, 0)
    return 0, min(b[1] - 1, a[1]) if a[0] >= 0 else b[1] - 1


def _of_naturals(rule: Callable[..., Interval]) -> Callable[..., Interval]:
    return lambda *args: rule(*args) if all(low >= 0 for low, _ in args) else _UNBOUNDED


def _bitwise(function: Callable[..., float]) -> Callable[..., Interval]:
    def rule(a: Interval, b: Interval) -> Interval:
        if isinstance(a[0], bool) and isinstance(b[0], bool):
            return _corners(function, a, b)
        return (0, 2 * max(a[1], b[1])) if a[0] >= 0 and b[0] >= 0 else _UNBOUNDED

    return rule


def _power(a: Interval, b: Interval) -> Interval:
    return _corners(lambda x, y: x**y if y <= 64 or x <= 1 else math.inf, a, b)


_RULES: dict[str, Callable[..., Interval]] = {
    **{name: _monotonic(getattr(operator, name)) for name in ("lt", "le", "gt", "ge", "add", "sub", "neg")},
    **{name: _monotonic(getattr(math, name)) for name in ("floor", "ceil", "trunc", "sqrt", "tanh", "atan", "sinh")},
    **{name: _bitwise(getattr(operator, name)) for name in ("and_", "or_", "xor")},
    "max": _monotonic(max),
    "min": _monotonic(min),
    "float": _monotonic(float),
    "round": _monotonic(round),
    "mul": product,
    "eq": _equal,
    "ne": lambda a, b: _not(_equal(a, b)),
    "not": _not,
    "ite": lambda _, a, b: (min(a[0], b[0]), max(a[1], b[1])),
    "abs": lambda a: (max(a[0], -a[1], 0), max(-a[0], a[1])),
    "floordiv": _floor_divide,
    "mod": _modulo,
    "truediv": lambda a, b: _corners(operator.truediv, a, b) if b[0] > 0 or b[1] < 0 else _UNBOUNDED,
    "pow": _of_naturals(_power),
    "lshift": _of_naturals(lambda a, b: product(a, _power((2, 2), b))),
    "rshift": _of_naturals(lambda a, b: (0, a[1])),
    "sin": lambda _: (-1.0, 1.0),
    "cos": lambda _: (-1.0, 1.0),
}
