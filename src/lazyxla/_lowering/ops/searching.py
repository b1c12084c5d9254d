"""Finding values in a sequence."""

import jax.numpy as jnp
from jax import Array, lax

from lazyxla._lowering.axes import is_symbolic, position_dtype, surely_at_most
from lazyxla._lowering.context import Context
from lazyxla._lowering.dtypes import cast, result_type
from lazyxla._lowering.ordering import argsort
from lazyxla._lowering.registry import lowering
from lazyxla._lowering.subscripts import identity, in_bounds, read_along

#: Up to this many candidates, comparing with each is faster than sorting and searching them.
_FEW = 128


def bisect(sequence: Array, values: Array, right: bool) -> Array:
    """The CPU's binary search, probe for probe, so that NaN and unsorted sequences give its answers too."""
    size = sequence.shape[-1]
    if size == 0:
        return jnp.zeros(values.shape, jnp.int32)
    wanted = values.reshape(*sequence.shape[:-1], -1)

    def halve(_: int, bounds: tuple[Array, Array]) -> tuple[Array, Array]:
        start, end = bounds
        middle = start + ((end - start) >> 1)
        probe = read_along(sequence, jnp.minimum(middle, size - 1), -1)
        before = (probe > wanted if right else probe >= wanted) | (start == end)
        return jnp.where(before, start, middle + 1), jnp.where(before, middle, end)

    start = jnp.zeros(wanted.shape, position_dtype(size))
    probes = 64 - lax.clz(cast(size, jnp.int64)) if is_symbolic(size) else size.bit_length()
    return lax.fori_loop(0, probes, halve, (start, start + size))[0].reshape(values.shape)


def _promoted(ctx: Context, *operands: Array) -> list[Array]:
    dtype = result_type(*operands, default_float=ctx.default_float)
    return [cast(x, dtype) for x in operands]


@lowering("searchsorted.Tensor", "searchsorted.Scalar")
def searchsorted(
    ctx: Context, sequence: Array, values: Array, out_int32: bool, right: bool, side: str | None, sorter: Array | None
) -> Array:
    sequence, values = _promoted(ctx, sequence, values)
    if sorter is not None and sorter.size:
        sequence = read_along(sequence, in_bounds(ctx, sorter, sequence.shape[-1], RuntimeError), -1)
    return bisect(sequence, values, right or side == "right")


@lowering("bucketize.Tensor", "bucketize.Scalar")
def bucketize(ctx: Context, values: Array, boundaries: Array, out_int32: bool, right: bool) -> Array:
    return searchsorted(ctx, boundaries, values, out_int32, right, None, None)


@lowering("isin.Tensor_Tensor", "isin.Tensor_Scalar", "isin.Scalar_Tensor")
def isin(ctx: Context, values: Array, candidates: Array, assume_unique: bool, invert: bool) -> Array:
    values, candidates = _promoted(ctx, values, candidates)
    candidates = candidates.ravel()
    if surely_at_most(candidates.size, _FEW):
        return (values[..., None] == candidates).any(-1) != invert
    # NaN sorts last, where the search would take it for a small number.
    ascending = candidates[argsort(ctx, candidates, 0)]
    place = bisect(jnp.where(jnp.isnan(ascending), identity("amin", values.dtype), ascending), values, right=False)
    return (ascending.at[place].get(mode="clip") == values) != invert
