"""The engine's own ops on buffers that are padded to a bound, whose real sizes are scalars in the graph."""

import functools
import math
import operator
from collections.abc import Callable, Sequence
from typing import Any

import jax.numpy as jnp
from jax import Array, lax

from lazyxla._lowering.algorithms.subscripts import strided_positions
from lazyxla._lowering.axes import Ints, from_order, positions
from lazyxla._lowering.context import Context
from lazyxla._lowering.dtypes import cast
from lazyxla._lowering.registry import lowering

#: A real size, which the program computes unless it is fixed.
Size = int | Array
#: For each dimension its real size, or None if it has no padding or its padding does not matter.
Sizes = Sequence[Size | None]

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


def _is_real(shape: Ints, sizes: Sizes) -> Array:
    """A mask of the positions that are not padding, which broadcasts to `shape`."""
    real = jnp.ones((1,) * len(shape), bool)
    for dim, (bound, size) in enumerate(zip(shape, sizes)):
        if size is not None:
            line = [bound if axis == dim else 1 for axis in range(len(shape))]
            real &= positions(line, dim) < size
    return real


@lowering("xla::fit")
def fit(ctx: Context, x: Array) -> Array:
    """Cuts each dimension to the result's size, or pads it with zeros."""
    return lax.pad(x, jnp.zeros((), x.dtype), [(0, new - old, 0) for new, old in zip(ctx.out.shape, x.shape)])


def _rows(run: int, shape: Ints, strides: Sequence[Size], offset: Size, segments: Sequence[Sequence[Size]]) -> Array:
    """For each `run` of contiguous elements in a view, its row in the padded storage.

    `segments` has the real and the padded length of each stretch of the storage, the innermost first.
    """
    rest = strided_positions(shape, strides, jnp.asarray(offset, jnp.int64))
    padded = jnp.zeros_like(rest)
    unit: Size = 1
    for length, bound in segments[:-1]:
        length = jnp.maximum(length, 1)
        padded, rest, unit = padded + lax.rem(rest, length) * unit, lax.div(rest, length), unit * bound
    return (padded + rest * unit) // run


@lowering("xla::gather_view")
def gather_view(ctx: Context, base: Array, base_order: Ints, order: Ints, run: int, *place: Any) -> Array:
    """Reads any strided view of a padded storage. `place` holds the other arguments of `_rows`."""
    rows = base.transpose(base_order).reshape(-1, run)
    part = jnp.take(rows, _rows(run, *place), axis=0, mode="clip")
    return from_order(part, ctx.out.shape, order)


@lowering("xla::scatter_view")
def scatter_view(
    ctx: Context, base: Array, new: Array, sizes: Sizes, base_order: Ints, order: Ints, run: int, *place: Any
) -> Array:
    """Writes through any strided view of a padded storage, leaving out the view's own padding."""
    rows, shape = base.transpose(base_order).reshape(-1, run), place[0]
    targets = jnp.where(_is_real(shape, sizes), _rows(run, *place), len(rows))
    rows = rows.at[targets.reshape(-1)].set(new.transpose(order).reshape(math.prod(shape), run), mode="drop")
    return from_order(rows, base.shape, base_order)


@lowering("xla::merge")
def merge(ctx: Context, new: Array, old: Array, sizes: Sizes) -> Array:
    return jnp.where(_is_real(new.shape, sizes), new, old)
