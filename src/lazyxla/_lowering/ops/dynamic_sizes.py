"""The engine's own ops on buffers that are padded to a bound, whose real sizes are scalars in the graph."""

import functools
import math
import operator
from collections.abc import Callable, Sequence
from typing import Any

import jax.numpy as jnp
from jax import Array, lax

from lazyxla._lowering.context import Context
from lazyxla._lowering.dtypes import cast
from lazyxla._lowering.fusion import unfused
from lazyxla._lowering.registry import lowering

#: A size is a Python integer or a 0-d array.
Size = Any

_FUNCTIONS: dict[str, Callable[..., Any]] = {
    "sum": lambda *terms: functools.reduce(operator.add, terms),
    "product": lambda *factors: functools.reduce(operator.mul, factors),
    "max": jnp.maximum,
    "min": jnp.minimum,
    "ite": jnp.where,
    "not": jnp.logical_not,
    "float": lambda x: cast(x, jnp.float64),
    "is_integer": lambda x: x == jnp.floor(x),
    "round_to": jnp.round,
    **{
        name: lambda x, name=name: cast(getattr(jnp, name)(x), jnp.int64)
        for name in ("floor", "ceil", "trunc", "round")
    },
}


def _evaluate(formula: Any, inputs: Sequence[Array]) -> Any:
    if not isinstance(formula, list):
        return formula
    name, *operands = formula
    if name == "input":
        return inputs[operands[0]]
    function = _FUNCTIONS.get(name) or getattr(operator, name, None) or getattr(jnp, name)
    return function(*(_evaluate(operand, inputs) for operand in operands))


@lowering("xla::size")
def size(ctx: Context, formula: Any, inputs: Sequence[Array]) -> Array:
    return _evaluate(formula, inputs)


@lowering("xla::require")
def require(ctx: Context, holds: Array, value: Array, error: type[Exception], message: str) -> None:
    ctx.check(~holds, value, error, message)


def _is_real(shape: Sequence[int], sizes: Sequence[Size | None]) -> Array:
    """Which positions are not padding. None stands for a dimension that has no padding, or whose padding may stay."""
    real = jnp.ones((1,) * len(shape), bool)
    for dim, (bound, size) in enumerate(zip(shape, sizes)):
        if size is not None:
            line = [bound if axis == dim else 1 for axis in range(len(shape))]
            real &= lax.broadcasted_iota(jnp.int32 if bound < 2**31 else jnp.int64, line, dim) < size
    return real


@lowering("xla::mask")
def mask(ctx: Context, x: Array, sizes: Sequence[Size | None], fill: Any) -> Array:
    return unfused(ctx, lambda x: jnp.where(_is_real(x.shape, sizes), x, cast(fill, x.dtype)), x)


@lowering("xla::fit")
def fit(ctx: Context, x: Array) -> Array:
    """Cuts each dimension to the result's size, or pads it with zeros."""
    return lax.pad(x, jnp.zeros((), x.dtype), [(0, new - old, 0) for new, old in zip(ctx.out.shape, x.shape)])


@lowering("xla::bound_index")
def bound_index(
    ctx: Context,
    index: Array,
    sizes: Sequence[Size | None],
    limit: Size,
    wraps: bool,
    fill: int,
    error: type[Exception],
    name: str,
) -> Array:
    """Checks the real indices against the real size of a dimension, and puts `fill` in the padding."""
    index, real = cast(index, jnp.int64), _is_real(index.shape, sizes)
    outside = (index >= limit) | (index < (-limit if wraps else 0))
    ctx.check(real & outside, index, error, f"{name}: index {{value}} is out of bounds for its dimension")
    return jnp.where(real & ~outside, jnp.where(index < 0, index + limit, index), fill)


def _rows(shape: Sequence[int], strides: Sequence[Size], offset: Size, segments: Sequence[Any], run: int) -> Array:
    """For each run of a view, its row in the padded storage. `segments` has (real, padded) lengths, innermost first."""
    terms = (lax.broadcasted_iota(jnp.int64, shape, dim) * stride for dim, stride in enumerate(strides))
    rest = sum(terms, jnp.asarray(offset, jnp.int64))
    padded, unit = jnp.zeros_like(rest), 1
    for length, bound in segments[:-1]:
        length = jnp.maximum(length, 1)
        padded, rest, unit = padded + lax.rem(rest, length) * unit, lax.div(rest, length), unit * bound
    return (padded + rest * unit) // run


@lowering("xla::gather_view")
def gather_view(ctx: Context, base: Array, base_order: Any, order: Any, run: int, shape: Any, *place: Any) -> Array:
    """Reads any strided view of a padded storage, `run` contiguous elements at a time."""
    rows = base.transpose(base_order).reshape(-1, run)
    part = jnp.take(rows, _rows(shape, *place, run), axis=0, mode="clip")  # type: ignore[call-arg]
    return part.reshape([ctx.out.shape[dim] for dim in order]).transpose(_inverse(order))


@lowering("xla::scatter_view")
def scatter_view(
    ctx: Context, base: Array, new: Array, sizes: Any, base_order: Any, order: Any, run: int, shape: Any, *place: Any
) -> Array:
    ordered = base.transpose(base_order)
    rows = ordered.reshape(-1, run)
    real = _is_real(shape, sizes)
    targets = jnp.where(real, _rows(shape, *place, run), len(rows))  # type: ignore[call-arg]
    rows = rows.at[targets.reshape(-1)].set(new.transpose(order).reshape(math.prod(shape), run), mode="drop")
    return rows.reshape(ordered.shape).transpose(_inverse(base_order))


@lowering("xla::merge")
def merge(ctx: Context, new: Array, old: Array, sizes: Sequence[Size | None]) -> Array:
    return jnp.where(_is_real(new.shape, sizes), new, old)


def _inverse(order: Sequence[int]) -> list[int]:
    return sorted(range(len(order)), key=order.__getitem__)
