"""The engine's own ops on buffers that are padded to a bound, whose real sizes are scalars in the graph."""

import functools
import operator
from collections.abc import Callable, Sequence

import jax.numpy as jnp
from jax import Array, lax

from lazyxla._lowering.context import Context
from lazyxla._lowering.dtypes import cast
from lazyxla._lowering.registry import lowering

#: A real size, which the program computes unless it is fixed.
Size = int | Array

#: The functions of a formula, beside those of `operator` and `jax.numpy`.
_FUNCTIONS: dict[str, Callable[..., Array]] = {
    "sum": lambda *terms: functools.reduce(operator.add, terms),
    "product": lambda *factors: functools.reduce(operator.mul, factors),
    "max": jnp.maximum,
    "min": jnp.minimum,
    "ite": jnp.where,
    "not": jnp.logical_not,
    "float": lambda x: cast(x, jnp.float64),
    "is_integer": lambda x: x == jnp.floor(x),
    "round_to": jnp.round,
    "floor": lambda x: cast(jnp.floor(x), jnp.int64),
    "ceil": lambda x: cast(jnp.ceil(x), jnp.int64),
    "trunc": lambda x: cast(jnp.trunc(x), jnp.int64),
    "round": lambda x: cast(jnp.round(x), jnp.int64),
}


def _evaluate(formula: object, inputs: Sequence[Array]) -> Size:
    """A formula is an integer, or a list of a function's name and its operands, such as `["sum", ["input", 0], 1]`."""
    match formula:
        case ["input", int(index)]:
            return inputs[index]
        case [str(name), *operands]:
            function = _FUNCTIONS.get(name) or getattr(operator, name, None) or getattr(jnp, name)
            return function(*(_evaluate(operand, inputs) for operand in operands))
    assert isinstance(formula, int)
    return formula


@lowering("xla::size")
def size(ctx: Context, formula: object, inputs: Sequence[Array]) -> Size:
    return _evaluate(formula, inputs)


@lowering("xla::require")
def require(ctx: Context, holds: Array, value: Array, error: type[Exception], message: str) -> None:
    ctx.check(~holds, value, error, message)


@lowering("xla::fit")
def fit(ctx: Context, x: Array) -> Array:
    """Cuts each dimension to the result's size, or pads it with zeros."""
    return lax.pad(x, jnp.zeros((), x.dtype), [(0, new - old, 0) for new, old in zip(ctx.out.shape, x.shape)])
