"""Finding values in a sequence."""

import jax.numpy as jnp
from jax import Array

from lazyxla._lowering.algorithms.ordering import argsort, bisect
from lazyxla._lowering.algorithms.subscripts import checked_index, identity_of, read_along
from lazyxla._lowering.axes import surely_at_most
from lazyxla._lowering.context import Context
from lazyxla._lowering.elementwise import promoted
from lazyxla._lowering.registry import lowering

#: Up to this many candidates, comparing with each is faster than sorting and searching them.
_FEW_CANDIDATES = 128


@lowering("searchsorted.Tensor", "searchsorted.Scalar")
def searchsorted(
    ctx: Context, sequence: Array, values: Array, out_int32: bool, right: bool, side: str | None, sorter: Array | None
) -> Array:
    sequence, values = promoted(ctx, sequence, values)
    if sorter is not None and sorter.size:
        sequence = read_along(sequence, checked_index(ctx, sorter, sequence.shape[-1], RuntimeError), -1)
    return bisect(sequence, values, right or side == "right")


@lowering("bucketize.Tensor", "bucketize.Scalar")
def bucketize(ctx: Context, values: Array, boundaries: Array, out_int32: bool, right: bool) -> Array:
    return searchsorted(ctx, boundaries, values, out_int32, right, None, None)


@lowering("isin.Tensor_Tensor", "isin.Tensor_Scalar", "isin.Scalar_Tensor")
def isin(ctx: Context, values: Array, candidates: Array, assume_unique: bool, invert: bool) -> Array:
    values, candidates = promoted(ctx, values, candidates)
    candidates = candidates.ravel()
    if surely_at_most(candidates.size, _FEW_CANDIDATES):
        return (values[..., None] == candidates).any(-1) != invert
    # NaN sorts last, but the search would take NaN for a small number.
    ascending = candidates[argsort(ctx, candidates, 0)]
    place = bisect(jnp.where(jnp.isnan(ascending), identity_of("amin", values.dtype), ascending), values, right=False)
    return (ascending.at[place].get(mode="clip") == values) != invert
