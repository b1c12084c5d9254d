"""The symbolic sizes of an exported program, which PyTorch gives as sympy expressions, as JAX's symbolic sizes."""

import functools
import math
import operator
import re
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from fractions import Fraction
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import torch
from jax import Array
from jax.typing import ArrayLike

from lazyxla import _torch_private
from lazyxla._export.numbers import ON_ARRAYS
from lazyxla._ir.op import Spec
from lazyxla._lowering.dtypes import cast

Value = TypeVar("Value")


def _folding(function: Callable[[Value, Value], Value]) -> Callable[..., Value]:
    return lambda *operands: functools.reduce(function, operands)


# PyTorch's expressions, by the names of their classes.
_ARITHMETIC: dict[str, Callable[..., Any]] = {
    "Pow": operator.pow,
    "PowByNatural": operator.pow,
    "FloatPow": operator.pow,
    "FloorDiv": operator.floordiv,
    "CleanDiv": operator.floordiv,
    "Mod": operator.mod,
    "PythonMod": operator.mod,
    "Add": _folding(operator.add),
    "Mul": _folding(operator.mul),
    "Identity": lambda x: x,
}
_ON_SIZES: dict[str, Callable[..., int]] = _ARITHMETIC | {
    "Max": _folding(jax.core.max_dim),
    "Min": _folding(jax.core.min_dim),
}
_ON_VALUES: dict[str, Callable[..., Array]] = _ARITHMETIC | {
    "Max": _folding(jnp.maximum),
    "Min": _folding(jnp.minimum),
    "And": _folding(jnp.logical_and),
    "Or": _folding(jnp.logical_or),
    "Not": jnp.logical_not,
    "Equality": jnp.equal,
    "Unequality": jnp.not_equal,
    "LessThan": jnp.less_equal,
    "StrictLessThan": jnp.less,
    "GreaterThan": jnp.greater_equal,
    "StrictGreaterThan": jnp.greater,
    "ToFloat": ON_ARRAYS[torch.sym_float],
    **dict.fromkeys(("IntTrueDiv", "FloatTrueDiv"), ON_ARRAYS[operator.truediv]),
    "TruncToInt": ON_ARRAYS[math.trunc],
    "FloorToInt": ON_ARRAYS[math.floor],
    "CeilToInt": ON_ARRAYS[math.ceil],
}
_LARGEST_DENOMINATOR = 1 << 12


class DataDependent(Exception):
    """A size depends on the values of the inputs, as that of `x[x > 0]` does, and not only on their sizes."""


def symbolic_sizes(inputs: Iterable[object]) -> list[torch.SymInt]:
    """The sizes of these fake inputs that are not fixed."""
    sizes = (size for x in inputs for size in (x.shape if isinstance(x, torch.Tensor) else [x]))
    return [size for size in sizes if isinstance(size, torch.SymInt) and size.node.expr.free_symbols]


def unproven_bound(message: str) -> str | None:
    """The bound on sizes that JAX's error says it needs and cannot prove, such as `(a - 1) * (b - 1) >= 0`."""
    if divisor := re.search(r"Possible division by 0 in division by (.+)", message):
        return f"{divisor[1]} >= 1"
    # A large number is a threshold at which a lowering changes its form, and no need of the program's.
    found = re.search(r"comparison '([^']+)' >= '(?!\d{3,}')([^']+)' is inconclusive", message)
    return " >= ".join(found.groups()) if found else None


class Dims:
    """Translates the sizes of one program. Its `ranges` and the `extra_bounds` become checks that JAX makes."""

    def __init__(self, ranges: Mapping[Any, Any], fake_inputs: Iterable[object], extra_bounds: Collection[str]) -> None:
        sizes = symbolic_sizes(fake_inputs)
        symbols = sorted({symbol for size in sizes for symbol in size.node.expr.free_symbols}, key=str)
        constraints = list(extra_bounds)
        for symbol in filter(ranges.__contains__, symbols):
            lower, upper = ranges[symbol].lower, ranges[symbol].upper
            # PyTorch traces as if sizes were at least 2, but its programs take 1 as well.
            if lower > 2:
                constraints.append(f"{symbol} >= {lower}")
            if upper.is_Integer:
                constraints.append(f"{symbol} <= {upper}")
        names = ", ".join(map(str, symbols))
        translated: Iterable[Any] = jax.export.symbolic_shape(names, constraints=constraints) if symbols else ()
        self._symbols: dict[object, int] = dict(zip(symbols, translated))
        self._guards = _torch_private.guards_of(sizes[0]) if sizes else []
        #: Sizes that PyTorch rounds from floats, and the fractions that stand for them.
        self._rounded: dict[object, int] = {}

    def size(self, size: int | torch.SymInt) -> int:
        """An integer, or a symbolic size that acts like one. Raises `DataDependent`."""
        return self._size(size.node.expr) if isinstance(size, torch.SymInt) else size

    def spec(self, fake: torch.Tensor) -> Spec:
        return Spec(tuple(map(self.size, fake.shape)), fake.dtype)

    def assumptions(self) -> Iterator[tuple[str, ArrayLike]]:
        """What tracing and `size` have taken for granted, and whether each holds for the sizes of a call."""
        for guard in self._guards:
            if guard.free_symbols <= self._symbols.keys():
                yield str(guard), self._value(guard)
        for expression, size in self._rounded.items():
            yield f"{expression} == {size}", self._value(expression) == jnp.asarray(size)

    def _size(self, expression: Any) -> int:
        kind = type(expression).__name__
        if expression.is_Integer:
            return int(expression)
        if expression in self._symbols:
            return self._symbols[expression]
        if expression.is_Symbol:
            raise DataDependent("its result's size depends on the data")
        if kind in ("TruncToInt", "FloorToInt", "CeilToInt"):
            above, below = self._fraction(expression.args[0])
            self._rounded[expression] = (above + below - 1 if kind == "CeilToInt" else above) // below
            return self._rounded[expression]
        return _function(_ON_SIZES, expression)(*map(self._size, expression.args))

    def _fraction(self, expression: Any) -> tuple[int, int]:
        """A float as a numerator and a denominator, since JAX's sizes have only integer arithmetic."""
        kind = type(expression).__name__
        if expression.is_number:
            return Fraction(float(expression)).limit_denominator(_LARGEST_DENOMINATOR).as_integer_ratio()
        if kind not in ("ToFloat", "Add", "Mul", "IntTrueDiv", "FloatTrueDiv"):
            return self._size(expression), 1
        above, below = zip(*map(self._fraction, expression.args))
        if kind.endswith("Div"):
            return above[0] * below[1], below[0] * above[1]
        common = math.prod(below)
        return sum(a * (common // b) for a, b in zip(above, below)) if kind == "Add" else math.prod(above), common

    def _value(self, expression: Any) -> ArrayLike:
        """The expression as the program computes it at each call."""
        if expression in self._symbols:
            return cast(jnp.asarray(self._symbols[expression]), jnp.int64)
        if expression.is_Integer:
            return int(expression)
        if expression.is_Atom:
            return bool(expression) if expression.is_Boolean else float(expression)
        return _function(_ON_VALUES, expression)(*map(self._value, expression.args))


def _function(functions: dict[str, Callable[..., Value]], expression: object) -> Callable[..., Value]:
    if type(expression).__name__ not in functions:
        raise ValueError(f"JAX has no size such as {expression}")
    return functions[type(expression).__name__]
