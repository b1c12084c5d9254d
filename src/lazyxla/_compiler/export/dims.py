"""The symbolic sizes of an exported program, as JAX's."""

import functools
import math
import operator
from collections.abc import Callable, Mapping
from typing import Any

import jax
import torch

from lazyxla._graph.node import Spec

_FUNCTIONS: dict[str, Callable[..., Any]] = {
    "Add": lambda *terms: sum(terms),
    "Mul": lambda *factors: math.prod(factors),
    "Pow": operator.pow,
    "PowByNatural": operator.pow,
    "FloorDiv": operator.floordiv,
    "CleanDiv": operator.floordiv,
    "Mod": operator.mod,
    "PythonMod": operator.mod,
    "Max": lambda *sizes: functools.reduce(jax.core.max_dim, sizes),
    "Min": lambda *sizes: functools.reduce(jax.core.min_dim, sizes),
}


class DataDependent(Exception):
    """A size is not one of the inputs'."""


class Dims:
    def __init__(self, ranges: Mapping[Any, Any], inputs: list[Any]) -> None:
        """`ranges` are the program's constraints, and `inputs` its fake inputs."""
        sizes = [size for x in inputs for size in (x.shape if isinstance(x, torch.Tensor) else [x])]
        symbols = sorted(
            {s for size in sizes if isinstance(size, torch.SymInt) for s in size.node.expr.free_symbols}, key=str
        )
        constraints = []
        for symbol in filter(ranges.__contains__, symbols):
            lower, upper = ranges[symbol].lower, ranges[symbol].upper
            # PyTorch traces as if sizes were at least 2, but its programs take 1 as well.
            constraints += [f"{symbol} >= {lower}"] * bool(lower > 2) + [f"{symbol} <= {upper}"] * bool(
                upper.is_Integer
            )
        names = ", ".join(map(str, symbols))
        self._symbols = dict(zip(symbols, jax.export.symbolic_shape(names, constraints=constraints))) if symbols else {}

    def size(self, size: Any) -> Any:
        return self._evaluate(size.node.expr) if isinstance(size, torch.SymInt) else size

    def spec(self, fake: torch.Tensor) -> Spec:
        return Spec(tuple(map(self.size, fake.shape)), fake.dtype)

    def _evaluate(self, expression: Any) -> Any:
        if expression.is_Integer:
            return int(expression)
        if expression in self._symbols:
            return self._symbols[expression]
        if expression.is_Symbol:
            raise DataDependent("its result's size depends on the data")
        if type(expression).__name__ not in _FUNCTIONS:
            raise ValueError(f"JAX has no size such as {expression}")
        return _FUNCTIONS[type(expression).__name__](*map(self._evaluate, expression.args))
