"""Ops on runs of consecutive elements. A padded run starts past the end of the data, and so has no elements."""

import jax.numpy as jnp
from jax import Array

from lazyxla._lowering.ops import segments
from lazyxla._lowering.padding.call import PaddedCall
from lazyxla._lowering.padding.table import padding_rule
from lazyxla._lowering.padding.values import Padded, bound, line, real, with_length


@padding_rule("lazyxla::repeat_interleave", varying=("output_size",))
def repeat_interleave(call: PaddedCall) -> Array:
    return call.masked(0).run_knowing(real_size=real(call["output_size"]))


def _with_offsets(call: PaddedCall, results: Padded, is_checked: bool) -> PaddedCall:
    """The call in terms of offsets, of which there is one more than `results` has room for segments."""
    data, lengths, offsets = call["data"], call["lengths"], call["offsets"]
    axis = (offsets or lengths).ndim - 1
    size, room = data.shape[axis], results.array.shape[axis] + 1
    if offsets is None:
        # A padded row of lengths must add up to the size too.
        lengths = lengths.masked(0, [axis]).repeating_first(range(axis))
        starts = segments.offsets_of(call.ctx, lengths.array, real(size) if is_checked else None)
    else:
        starts = offsets.array
    is_real = line(room) <= real(results.shape[axis])
    return call.with_args(lengths=None, offsets=jnp.where(is_real, with_length(starts, axis, room), bound(size)))


@padding_rule("lazyxla::segment_reduce")
def segment_reduce(call: PaddedCall) -> Array:
    return _with_offsets(call, call.out, is_checked=not call["unsafe"]).run()


@padding_rule("_segment_reduce_backward")
def segment_reduce_backward(call: PaddedCall) -> Array:
    # Real elements past the last offset fall into the first padded segment, whose gradient must be zero.
    return _with_offsets(call, call["grad"], is_checked=False).masked(0, "grad", "output").masked(1, "data").run()
