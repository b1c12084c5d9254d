"""The symbolic sizes of an exported program, as JAX's."""

import functools
import math
import operator
import re
from collections.abc import Callable, Collection, Iterator, Mapping
from fractions import Fraction
from typing import Any

import jax
import jax.numpy as jnp
import torch
from jax import Array

from lazyxla import _torch_private
from lazyxla._ir.op import Spec
from lazyxla._lowering.dtypes import cast
from lazyxla._lowering.elementwise import exact_divide_by_scalar

Functions = dict[str, Callable[..., Any]]


def _folding(function: Callable[[Any, Any], Any]) -> Callable[..., Any]:
    return lambda *operands: functools.reduce(function, operands)


def _rounding(function: Callable[[Array], Array]) -> Callable[[Any], Array]:
    return lambda x: cast(function(x), jnp.int64)


# PyTorch's expressions, by the names of their classes.
_ARITHMETIC: Functions = {
    "Add": _folding(operator.add),
    "Mul": _folding(operator.mul),
    "Identity": lambda x: x,
    "Pow": operator.pow,
    "PowByNatural": operator.pow,
    "FloatPow": operator.pow,
    "FloorDiv": operator.floordiv,
    "CleanDiv": operator.floordiv,
    "Mod": operator.mod,
    "PythonMod": operator.mod,
}
_ON_SIZES = _ARITHMETIC | {"Max": _folding(jax.core.max_dim), "Min": _folding(jax.core.min_dim)}
_ON_VALUES: Functions = _ARITHMETIC | {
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
    "ToFloat": lambda x: cast(x, jnp.float64),
    **dict.fromkeys(("IntTrueDiv", "FloatTrueDiv"), lambda x, y: exact_divide_by_scalar(cast(x, jnp.float64), y)),
    "TruncToInt": _rounding(jnp.trunc),
    "FloorToInt": _rounding(jnp.floor),
    "CeilToInt": _rounding(jnp.ceil),
}
_LARGEST_DENOMINATOR = 1 << 12


class DataDependent(Exception):
    """A size is not one of the inputs'."""


def symbolic_sizes(inputs: list[Any]) -> list[Any]:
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
    def __init__(self, ranges: Mapping[Any, Any], inputs: list[Any], needs: Collection[str]) -> None:
        """`ranges` are the program's constraints, and `inputs` its fake inputs. JAX checks `needs` on each call."""
        sizes = symbolic_sizes(inputs)
        symbols = sorted({symbol for size in sizes for symbol in size.node.expr.free_symbols}, key=str)
        constraints = list(needs)
        for symbol in filter(ranges.__contains__, symbols):
            lower, upper = ranges[symbol].lower, ranges[symbol].upper
            # PyTorch traces as if sizes were at least 2, but its programs take 1 as well.
            if lower > 2:
                constraints.append(f"{symbol} >= {lower}")
            if upper.is_Integer:
                constraints.append(f"{symbol} <= {upper}")
        names = ", ".join(map(str, symbols))
        self._symbols = dict(zip(symbols, jax.export.symbolic_shape(names, constraints=constraints))) if symbols else {}
        self._guards = _torch_private.guards_of(sizes[0]) if sizes else []
        #: Sizes that PyTorch rounds from floats, and the fractions that stand for them.
        self._rounded: dict[Any, Any] = {}

    def size(self, size: Any) -> Any:
        return self._size(size.node.expr) if isinstance(size, torch.SymInt) else size

    def spec(self, fake: torch.Tensor) -> Spec:
        return Spec(tuple(map(self.size, fake.shape)), fake.dtype)

    def assumptions(self) -> Iterator[tuple[str, Array]]:
        """What tracing and `size` have taken for granted, and whether each holds for the sizes of a call."""
        for guard in self._guards:
            if guard.free_symbols <= self._symbols.keys():
                yield str(guard), self._value(guard)
        for expression, size in self._rounded.items():
            yield f"{expression} == {size}", self._value(expression) == jnp.asarray(size)

    def _size(self, expression: Any) -> Any:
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

    def _fraction(self, expression: Any) -> tuple[Any, Any]:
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

    def _value(self, expression: Any) -> Any:
        if expression in self._symbols:
            return cast(jnp.asarray(self._symbols[expression]), jnp.int64)
        if expression.is_Atom:
            return (int if expression.is_Integer else bool if expression.is_Boolean else float)(expression)
        return _function(_ON_VALUES, expression)(*map(self._value, expression.args))


def _function(functions: Functions, expression: Any) -> Callable[..., Any]:
    if type(expression).__name__ not in functions:
        raise ValueError(f"JAX has no size such as {expression}")
    return functions[type(expression).__name__]
