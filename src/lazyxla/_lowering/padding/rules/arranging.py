"""Ops that join, repeat and reorder. Those that move elements along a padded dimension follow its real size."""

import jax.numpy as jnp
from jax import Array, lax

from lazyxla._lowering.dtypes import cast
from lazyxla._lowering.padding.call import PaddedCall
from lazyxla._lowering.padding.moving import flattened, sliced, split, taken
from lazyxla._lowering.padding.table import padding_rule
from lazyxla._lowering.padding.values import (
    Dim,
    bound,
    bounds,
    fitted,
    is_dynamic,
    line,
    real,
    require_fixed,
    with_length,
)


@padding_rule("cat")
def cat(call: PaddedCall) -> Array:
    axis, dtype = call["dim"] % call.out.ndim, call.out.dtype
    # An empty vector may join tensors of any rank.
    parts = [x for x in call["tensors"] if x.array.size]
    length = call.out.array.shape[axis]
    leading = next((at for at, x in enumerate(parts) if x.dynamic_axes([axis])), len(parts)) + 1
    joined = lax.concatenate([cast(x.array, dtype) for x in parts[:leading]], axis)
    # Each later part overwrites the padding of the one before, and there is room for its own.
    room = max((x.array.shape[axis] for x in parts[leading:] if x.dynamic_axes([axis])), default=0)
    joined, end = with_length(joined, axis, length + room), sum(real(x.shape[axis]) for x in parts[:leading])
    for x in parts[leading:]:
        joined = lax.dynamic_update_slice_in_dim(joined, cast(x.array, dtype), end, axis, allow_negative_indices=False)
        end += real(x.shape[axis])
    return with_length(joined, axis, length)


@padding_rule("stack", "_stack")
def stack(call: PaddedCall) -> Array:
    """The new dimension never changes, but may share a variable with sizes that the next op needs to be equal."""
    return call.as_results(call.run())[0]


@padding_rule("channel_shuffle")
def shuffle_channels(call: PaddedCall) -> Array:
    require_fixed(call.out.shape[1])
    return call.run()


@padding_rule("flip")
def flip(call: PaddedCall) -> Array:
    x, flipped = call["self"], call.run()
    for axis in x.dynamic_axes(call["dims"]):
        flipped = sliced(flipped, axis, bound(x.shape[axis]) - real(x.shape[axis]), bound(x.shape[axis]))
    return flipped


def _cycled(x: Array, axis: int, size: Dim, length: int, shift: int | Array = 0) -> Array:
    """Goes round the real elements along an axis for `length` steps, with the first of them at `shift`."""
    places = cast(line(length), jnp.int64) - shift
    return taken(x, axis, cast(places % jnp.maximum(real(size), 1), line(length).dtype))


@padding_rule("roll", varying=("shifts",))
def roll(call: PaddedCall) -> Array:
    x = call["self"] if call["dims"] else flattened(call["self"])
    rolled = x.array
    for shift, dim in zip(call["shifts"], call["dims"] or [0]):
        if is_dynamic(shift, x.shape[dim]):
            rolled = _cycled(rolled, dim, x.shape[dim], rolled.shape[dim], real(shift))
        else:
            rolled = jnp.roll(rolled, shift, dim)
    return rolled if call["dims"] else split(rolled, call.out.shape)


@padding_rule("repeat", varying=("repeats",))
def repeat(call: PaddedCall) -> Array:
    x, out = call["self"], call.out
    shape = (1,) * (out.ndim - x.ndim) + x.shape
    tiled = x.array.reshape(bounds(shape))
    for axis, (size, wanted) in enumerate(zip(shape, out.shape)):
        if size not in (1, wanted):  # The result is broadcast along the others.
            tiled = _cycled(tiled, axis, size, bound(wanted))
    return tiled


@padding_rule("pixel_shuffle")
def shuffle_pixels(call: PaddedCall) -> Array:
    x, factor = call.args
    (*batch, channels), (height, width) = call.out.array.shape[:-2], x.array.shape[-2:]
    x = x.fitted([*batch, channels * factor**2, height, width])
    shuffled = call.with_shapes([*batch, channels, height * factor, width * factor]).run(self=x)
    return fitted(shuffled, call.out.array.shape)


@padding_rule("pixel_unshuffle")
def unshuffle_pixels(call: PaddedCall) -> Array:
    x, factor = call.args
    (*batch, channels), (height, width) = x.array.shape[:-2], call.out.array.shape[-2:]
    x = x.fitted([*batch, channels, height * factor, width * factor])
    unshuffled = call.with_shapes([*batch, channels * factor**2, height, width]).run(self=x)
    return fitted(unshuffled, call.out.array.shape)
