"""Counting values into bins. The last bin includes its right edge."""

import functools
import math
from collections.abc import Sequence

import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from lazyxla._lowering.algorithms.ordering import bisect
from lazyxla._lowering.algorithms.subscripts import reduce_at
from lazyxla._lowering.axes import position_dtype
from lazyxla._lowering.context import Context
from lazyxla._lowering.dtypes import cast, widen
from lazyxla._lowering.elementwise import exact_divide_by_scalar
from lazyxla._lowering.ops.reductions import amax, amin
from lazyxla._lowering.registry import lowering

#: The low and the high end of each dimension in turn, or None to take them from the data.
Range = Sequence[ArrayLike] | None


def _outer_edges(ctx: Context, low: Array, high: Array, margin: float) -> tuple[Array, Array]:
    """Checks a range, and moves its ends apart by `margin` each if they meet."""
    ends = jnp.stack([low, high])
    ctx.check(~jnp.isfinite(ends), ends, RuntimeError, f"{ctx.name}: the range ends at {{value}}, which is not finite")
    return jnp.where(low == high, low - margin, low), jnp.where(low == high, high + margin, high)


def _bin_or_outside(x: Array, place: Array, low: Array, high: Array, bins: int) -> Array:
    """The bin of each element, or one past the last for an element out of range."""
    return jnp.where((x >= low) & (x <= high), jnp.minimum(place, bins - 1), bins)


@lowering("histc", checked=("min", "max"))
def histc(ctx: Context, x: Array, bins: int, low: Array, high: Array, weight: Array | int = 1) -> Array:
    """`weight` is for an input that is padded."""
    counts = jnp.zeros(bins, position_dtype(x.size))
    if x.size == 0:
        return counts
    given, found = (low, high), (amin(ctx, x), amax(ctx, x))
    low, high = (jnp.where(low == high, cast(data, x.dtype), cast(end, x.dtype)) for end, data in zip(given, found))
    low, high = _outer_edges(ctx, low, high, margin=1)
    place = jnp.where(low == high, bins // 2, exact_divide_by_scalar((x - low) * bins, high - low).astype(jnp.int32))
    return reduce_at(counts, (_bin_or_outside(x, place, low, high, bins),), weight, "sum")


def _even_edges(ctx: Context, x: Array, bins: int, ends: Range) -> Array:
    if ends is None:
        ends = (amin(ctx, x), amax(ctx, x)) if x.size else (0, 1)
    low, high = (
        widen(cast(end, x.dtype)) for end in _outer_edges(ctx, jnp.asarray(ends[0]), jnp.asarray(ends[1]), 0.5)
    )
    # Like `torch.linspace`, this steps inwards from both ends.
    step, count = exact_divide_by_scalar(high - low, bins), jnp.arange(bins + 1, dtype=low.dtype)
    return jnp.where(count < (bins + 1) // 2, low + step * count, high - step * (bins - count)).astype(x.dtype)


@lowering("_histogramdd_bin_edges", static=("range",))
def bin_edges(
    ctx: Context, x: Array, bins: Sequence[int], ends: Range, weight: Array | None, density: bool
) -> list[Array]:
    return [
        _even_edges(ctx, x[..., axis], count, ends and ends[2 * axis : 2 * axis + 2]) for axis, count in enumerate(bins)
    ]


@lowering("_histogramdd_from_bin_tensors")
def histogramdd(ctx: Context, x: Array, edges: Sequence[Array], weight: Array | None, density: bool) -> Array:
    points = x.reshape(math.prod(x.shape[:-1]), len(edges))
    at = tuple(
        _bin_or_outside(column, bisect(edge, column, right=True) - 1, edge[0], edge[-1], edge.size - 1)
        for column, edge in zip(points.T, edges)
    )
    weight = jnp.ones((), position_dtype(len(points))) if weight is None else weight.ravel()
    totals = reduce_at(jnp.zeros(ctx.out.shape, weight.dtype), at, weight, "sum")
    if not density:
        return totals
    totals = widen(cast(totals, x.dtype))
    return functools.reduce(jnp.divide, jnp.ix_(*map(jnp.diff, edges)), totals / totals.sum())


@lowering("_histogramdd_from_bin_cts", static=("range",))
def histogramdd_even(
    ctx: Context, x: Array, bins: Sequence[int], ends: Range, weight: Array | None, density: bool
) -> Array:
    return histogramdd(ctx, x, bin_edges(ctx, x, bins, ends, weight, density), weight, density)


@lowering("histogram.bins_tensor")
def histogram(ctx: Context, x: Array, edges: Array, weight: Array | None, density: bool) -> tuple[Array, Array]:
    return histogramdd(ctx, x[..., None], [edges], weight, density), edges


@lowering("histogram.bin_ct", static=("range",))
def histogram_even(
    ctx: Context, x: Array, bins: int, ends: Range, weight: Array | None, density: bool
) -> tuple[Array, Array]:
    return histogram(ctx, x, _even_edges(ctx, x, bins, ends), weight, density)
