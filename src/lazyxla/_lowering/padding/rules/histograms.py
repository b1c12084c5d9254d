"""Histograms, in which the padding has no weight, and holds copies of a real value so as not to widen the range."""

from typing import Any

import jax.numpy as jnp
from jax import Array

from lazyxla._ir.nested import flatten
from lazyxla._lowering.axes import position_dtype
from lazyxla._lowering.padding.call import PaddedCall
from lazyxla._lowering.padding.table import padding_rule
from lazyxla._lowering.padding.values import Padded, bounds, require_fixed


def _within_range(x: Padded) -> Padded:
    # The zeros are for a tensor that turns out to have no real elements.
    return x.masked(0).repeating_first()


@padding_rule("histc")
def histc(call: PaddedCall) -> Array:
    x = call["self"]
    return call.with_args(self=_within_range(x)).run_knowing(weight=x.is_real())


@padding_rule("histogram", "_histogramdd_bin_edges", "_histogramdd_from_bin_tensors", "_histogramdd_from_bin_cts")
def histogram(call: PaddedCall) -> Any:
    x, weight = call["self"], call["weight"]
    points = x.shape if call.name == "histogram" else x.shape[:-1]
    require_fixed(*x.shape[len(points) :], *(size for out in flatten(call.outs) for size in out.shape))
    weight = weight or Padded(jnp.ones(bounds(points), position_dtype(x.array.size)), points)
    return call.run(self=_within_range(x), weight=weight.masked(0))
