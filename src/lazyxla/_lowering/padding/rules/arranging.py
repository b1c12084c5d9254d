"""Ops that join, pad, repeat and reorder. Those that move elements along a padded dimension follow its real size."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from lazyxla._lowering.algorithms.subscripts import on_axis, reduce_at
from lazyxla._lowering.dtypes import cast, widen
from lazyxla._lowering.padding.call import PaddedCall
from lazyxla._lowering.padding.moving import flattened, pasted, sliced, taken, unflattened
from lazyxla._lowering.padding.table import padding_rule
from lazyxla._lowering.padding.values import (
    Dim,
    Padded,
    Shape,
    bound,
    bounds,
    fitted,
    is_dynamic,
    line,
    real,
    require_fixed,
    with_length,
)
from lazyxla._lowering.registry import Unsupported

Integer = int | Array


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


@padding_rule("stack", "_stack", "channel_shuffle")
def stack(call: PaddedCall) -> Array:
    if call.name == "channel_shuffle":
        require_fixed(call.out.shape[1])
    return call.run()


@padding_rule("flip")
def flip(call: PaddedCall) -> Array:
    x, flipped = call["self"], call.run()
    for axis in x.dynamic_axes(call["dims"]):
        flipped = sliced(flipped, axis, bound(x.shape[axis]) - real(x.shape[axis]), bound(x.shape[axis]))
    return flipped


def _cycled(x: Array, axis: int, size: Dim, length: int, shift: Integer = 0) -> Array:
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
    return rolled if call["dims"] else unflattened(rolled, call.out.shape)


@padding_rule("repeat", varying=("repeats",))
def repeat(call: PaddedCall) -> Array:
    x, out = call["self"], call.out
    shape = (1,) * (out.ndim - x.ndim) + x.shape
    tiled = x.array.reshape(bounds(shape))
    for axis, (size, wanted) in enumerate(zip(shape, out.shape)):
        if size not in (1, wanted):  # The result is broadcast along the others.
            tiled = _cycled(tiled, axis, size, bound(wanted))
    return tiled


def _widths(call: PaddedCall) -> list[tuple[int, Dim, Dim]]:
    """Each axis that is padded, and the widths before and after it."""
    widths = call["pad" if "pad" in call else "padding"]
    return [(-1 - index, *pair) for index, pair in enumerate(zip(widths[::2], widths[1::2]))]


@padding_rule("constant_pad_nd", varying=("pad",))
def constant_pad(call: PaddedCall) -> Array:
    x, out, value = call["self"], call.out, cast(call["value"].array, call.out.dtype)
    result = x.array
    for axis, before, after in _widths(call):
        if (before, after) == (0, 0):
            continue
        length = out.array.shape[axis]
        if not result.shape[axis]:
            return value
        if isinstance(before, int):
            edges = [
                (before, length - before - size, 0) if at == axis % x.ndim else (0, 0, 0)
                for at, size in enumerate(result.shape)
            ]
            result = lax.pad(result, value, edges)
        else:
            result = taken(result, axis, line(length) - before.value)
        places = line(length, axis, x.ndim) - real(before)
        result = jnp.where((places >= 0) & (places < real(x.shape[axis])), result, value)
    return result


def _extended(call: PaddedCall, shape: Shape, lengths: tuple[int, ...], x: Array) -> Array:
    """`x`, of real sizes `shape`, reflected or replicated to buffers of these lengths."""
    for axis, before, _ in _widths(call):
        places, last = line(lengths[axis]) - real(before), real(shape[axis]) - 1
        mirrored = last - jnp.abs(last - jnp.abs(places))
        x = taken(x, axis, mirrored if call.name.startswith("reflection") else jnp.clip(places, 0, last))
    return x


_EXTENSIONS = [f"{family}_pad{rank}d" for family in ("reflection", "replication") for rank in (1, 2, 3)]


@padding_rule(*_EXTENSIONS, varying=("padding",))
def extend(call: PaddedCall) -> Array:
    return _extended(call, call["self"].shape, call.out.array.shape, call["self"].array)


@padding_rule(*(f"{name}_backward" for name in _EXTENSIONS), varying=("padding",))
def extend_backward(call: PaddedCall) -> Array:
    grad = widen(call["grad_output"].masked(0).array)
    forward: Callable[[Array], Array] = functools.partial(_extended, call, call.out.shape, grad.shape)
    return jax.vjp(forward, jnp.zeros(call.out.array.shape, grad.dtype))[1](grad)[0]


def _target(call: PaddedCall) -> tuple[Array, Padded]:
    """What a view's scatter or its gradient writes into, and what it writes."""
    if call.name.endswith("_backward"):
        return jnp.zeros_like(call.out.array), call["grad_output"]
    return call["self"].array, call["src"]


def _from_the_start(place: Padded | Array | None, size: Dim) -> Array:
    place = cast(place.array if isinstance(place, Padded) else 0 if place is None else place, jnp.int64)
    return jnp.clip(jnp.where(place < 0, place + real(size), place), 0, real(size))


@padding_rule("slice_scatter", "slice_backward", varying=("input_sizes",))
def slice_scatter(call: PaddedCall) -> Array:
    (whole, part), axis = _target(call), call["dim"] % call.out.ndim
    if not part.array.size:
        return whole
    start, new = _from_the_start(call["start"], call.out.shape[axis]), cast(part.array, whole.dtype)
    if call["step"] == 1:
        along = tuple(size if at == axis else bound(size) for at, size in enumerate(part.shape))
        return pasted(whole, Padded(new, along), [start if at == axis else 0 for at in range(whole.ndim)])
    index, rest = divmod(line(whole.shape[axis], axis, whole.ndim) - start, call["step"])
    is_written = (rest == 0) & (index >= 0) & (index < real(part.shape[axis]))
    return jnp.where(is_written, taken(new, axis, index.reshape(-1)), whole)


@padding_rule("select_scatter", "select_backward", varying=("input_sizes",))
def select_scatter(call: PaddedCall) -> Array:
    return call.run(index=_from_the_start(call["index"], call.out.shape[call["dim"]]))


@padding_rule("diagonal_scatter", "diagonal_backward", "diag_embed", varying=("input_sizes",))
def diagonal_scatter(call: PaddedCall) -> Array:
    name = {"diagonal_scatter": "src", "diagonal_backward": "grad_output", "diag_embed": "self"}[call.name]
    rows, columns = (call.out.array.shape[call[dim]] for dim in ("dim1", "dim2"))
    length = min(rows + min(call["offset"], 0), columns - max(call["offset"], 0))
    if length <= 0:
        raise Unsupported("the diagonal is empty")
    return call.run(**{name: with_length(call[name].array, -1, length)})


@padding_rule("unfold_backward", varying=("input_sizes", "size"))
def unfold_backward(call: PaddedCall) -> Array:
    axis = call["dim"] % call.out.ndim
    grad = jnp.moveaxis(call["grad_in"].masked(0, [axis, -1]).array, -1, axis + 1)
    places = cast(line(grad.shape[axis], 0, 2), jnp.int64) * call["step"] + line(grad.shape[axis + 1], 1, 2)
    return reduce_at(jnp.zeros(call.out.array.shape, grad.dtype), on_axis(axis, places), grad, "sum")


@padding_rule("pixel_shuffle", "pixel_unshuffle")
def shuffle_pixels(call: PaddedCall) -> Any:
    x, factor = call.args
    require_fixed(x.shape[-3])
    *leading, height, width = call.out.array.shape
    if call.name == "pixel_unshuffle":
        return call.run(self=x.fitted([*x.array.shape[:-2], height * factor, width * factor]))
    natural = (*leading, x.array.shape[-2] * factor, x.array.shape[-1] * factor)
    return fitted(call.with_shapes(natural).run(), call.out.array.shape)
