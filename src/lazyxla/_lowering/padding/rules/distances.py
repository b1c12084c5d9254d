"""Distances between rows. Zeros in the padded columns add nothing to any of them."""

import jax.numpy as jnp
from jax import Array

from lazyxla._lowering.algorithms.subscripts import read_or_zero
from lazyxla._lowering.dtypes import cast
from lazyxla._lowering.ops import distances
from lazyxla._lowering.padding.call import PaddedCall
from lazyxla._lowering.padding.moving import merged, split
from lazyxla._lowering.padding.table import padding_rule
from lazyxla._lowering.padding.values import Padded, bounds, line, real

#: The `compute_mode` that never uses a matrix product.
_NO_PRODUCT = 2


@padding_rule("_euclidean_dist", "_cdist_forward")
def cdist(call: PaddedCall) -> Array:
    if call.get("p") == 2 and not call["compute_mode"]:
        # PyTorch takes `_euclidean_dist` for many rows, so there are few, whatever their bound.
        call = call.with_args(compute_mode=_NO_PRODUCT)
    return call.masked(0, along=[-1]).run()


@padding_rule("_cdist_backward")
def cdist_backward(call: PaddedCall) -> Array:
    shape = (*call.args[0].shape[:-2], *call["x1"].shape[-2:])
    if shape == call.out.shape:
        return call.masked(0).run()
    # Some of PyTorch's kernels merge the dimensions of the batch.
    return split(merged(call.masked(0).with_shapes(bounds(shape)).run(), shape), call.out.shape)


def _places_of_pairs(x: Padded, nowhere: int) -> Array:
    """For each two rows, the place of their distance in the list of all, if the first is before the second."""
    first, second = (cast(line(len(x.array), axis, 2), jnp.int64) for axis in (0, 1))
    rows = real(x.shape[0])
    return jnp.where((first < second) & (second < rows), distances.place_of_pair(first, second, rows), nowhere)


@padding_rule("_pdist_forward")
def pdist(call: PaddedCall) -> Array:
    x, result = call["self"].masked(0), jnp.zeros_like(call.out.array)
    between = distances.cdist(call.ctx, x.array, x.array, call["p"], _NO_PRODUCT)
    return result.at[_places_of_pairs(x, len(result))].set(between, mode="drop")


@padding_rule("_pdist_backward")
def pdist_backward(call: PaddedCall) -> Array:
    grad, x = call.args[0], call["self"].masked(0)  # The name of the first differs between releases of torch.

    def symmetric(pairs: Padded) -> Array:
        upper = read_or_zero(pairs.array, _places_of_pairs(x, len(pairs.array)))
        return upper + upper.T

    return distances.cdist_backward(call.ctx, symmetric(grad), x.array, x.array, call["p"], symmetric(call["pdist"]))
