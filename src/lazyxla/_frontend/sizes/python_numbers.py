"""What Python's `int` and `float` do, and PyTorch's `SymInt` and `SymFloat` lack or do otherwise.

PyTorch makes those objects in C++, so ours cannot be of a subclass. The classes are patched, for our numbers alone.
"""

import functools
from collections.abc import Callable

import numpy as np
import numpy.typing as npt
import torch
from torch import SymBool, SymFloat, SymInt

from lazyxla._frontend.sizes import expr, on_host
from lazyxla._frontend.sizes.sym_node import SYMBOLIC, Symbolic, from_torch, is_ours, to_torch

Size = SymInt | SymFloat
Number = float | Size
#: Takes PyTorch's own method, or None if it has none, and then that method's arguments.
Method = Callable[..., object]


def _value(number: Number) -> float:
    return on_host.read(from_torch(number))


def _is_from_host(number: float | Symbolic) -> bool:
    return all(symbol.is_from_host for symbol in expr.symbols(from_torch(number)))


def _format(_: Method, number: Size, spec: str) -> str:
    """Without a format, a size from data shows its bound: PyTorch puts sizes into messages that it may never use."""
    return format(_value(number), spec) if spec or _is_from_host(number) else str(number)


def _as_array(_: None, number: Size, dtype: npt.DTypeLike | None = None, copy: bool | None = None) -> object:
    return np.array(_value(number), dtype)


def _round_integer(_: Method, number: SymInt, digits: int | None = None) -> Number:
    """PyTorch's ignores the digits."""
    return number if digits is None or digits >= 0 else round(_value(number), digits)


def _pickle_float(_: Method, number: SymFloat, protocol: int) -> tuple[type, tuple[float]]:
    """PyTorch cannot go on computing with a `SymFloat` that is a constant."""
    return float, (_value(number),)


def _on_floats(name: str, a: object, b: object) -> object:
    if not isinstance(a, int | Number) or not isinstance(b, int | Number):
        return NotImplemented
    return to_torch(expr.apply(name, *[on_host.shortened(from_torch(torch.sym_float(x))) for x in (a, b)]))


def _refuse_zero(divisor: object) -> None:
    """Raises at the division, where the program can catch it, if the host gave the sizes."""
    if not isinstance(divisor, SYMBOLIC):
        return
    value = from_torch(divisor)
    is_open = isinstance(value, expr.Expr) and value.low <= 0 <= value.high
    if is_open and _is_from_host(divisor) and on_host.read(value) == 0:
        raise ZeroDivisionError("division by zero")


def _divide(original: Method, dividend: Size, divisor: object) -> object:
    _refuse_zero(divisor)
    return original(dividend, divisor)


def _divide_reflected(original: Method, divisor: Size, dividend: object) -> object:
    if isinstance(dividend, int | float):
        _refuse_zero(divisor)
    return original(divisor, dividend)


def _floor_divide(dividend: object, divisor: object) -> object:
    """PyTorch's rounds the quotient of floats first, and so makes `1 // 0.1` ten."""
    if isinstance(dividend, int | Number):
        _refuse_zero(divisor)
    if isinstance(dividend, SymInt) and isinstance(divisor, int | SymInt):
        return dividend.__int_floordiv__(divisor)
    if isinstance(dividend, int) and isinstance(divisor, SymInt):
        return divisor.__rint_floordiv__(dividend)
    return _on_floats("floordiv", dividend, divisor)


_SHARED: dict[str, Method] = {
    "__format__": _format,
    "__floordiv__": lambda _, a, b: _floor_divide(a, b),
    "__rfloordiv__": lambda _, b, a: _floor_divide(a, b),
    "__array__": _as_array,
    "__divmod__": lambda _, a, b: (a // b, a % b),
    "__rdivmod__": lambda _, b, a: (a // b, a % b),
    "__truediv__": _divide,
    "__rtruediv__": _divide_reflected,
    "__mod__": _divide,
    "__rmod__": _divide_reflected,
}

#: For each class, the methods that our own numbers have in place of PyTorch's.
_METHODS: dict[type, dict[str, Method]] = {
    SymInt: {**_SHARED, "__round__": _round_integer, "__invert__": lambda _, number: -number - 1},
    SymFloat: {
        **_SHARED,
        # PyTorch's refuse a negative base, as in `(loss - mean) ** 2`.
        "__pow__": lambda _, base, exponent: _on_floats("pow", base, exponent),
        "__rpow__": lambda _, exponent, base: _on_floats("pow", base, exponent),
        "__reduce_ex__": _pickle_float,
    },
    SymBool: {"__format__": _format, "__float__": lambda _, condition: float(bool(condition))},
}


class _ForOurNumbers:
    """A method of our own numbers. All others, and the class itself, keep the original or have none."""

    def __init__(self, name: str, ours: Method, original: Method | None) -> None:
        self._name, self._ours, self._original = name, ours, original

    def __get__(self, number: Size | None, owner: type) -> object:
        if number is not None and is_ours(number):
            return functools.partial(self._ours, self._original, number)
        if self._original is not None:
            return self._original.__get__(number, owner)
        if number is not None and self._name.endswith("divmod__"):  # Operators do not expect an AttributeError.
            return lambda _: NotImplemented
        raise AttributeError(f"{owner.__name__!r} object has no attribute {self._name!r}")


def install() -> None:
    for kind, methods in _METHODS.items():
        for name, ours in methods.items():
            setattr(kind, name, _ForOurNumbers(name, ours, getattr(kind, name, None)))
