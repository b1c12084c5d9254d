"""Moves the elements of padded arrays by amounts that are known only when the program runs."""

import math
from collections.abc import Sequence

import jax.numpy as jnp
from jax import Array, lax

from lazyxla._lowering.algorithms.subscripts import on_axis, read_at
from lazyxla._lowering.axes import pad_axis
from lazyxla._lowering.dtypes import cast
from lazyxla._lowering.padding.values import (
    Dim,
    Padded,
    bounds,
    is_dynamic,
    line,
    product,
    real,
    with_length,
)


def taken(x: Array, axis: int, places: Array) -> Array:
    """The slices at `places` along an axis. The places of the padding may be out of range."""
    return read_at(x, on_axis(axis % x.ndim, jnp.clip(places, 0, x.shape[axis] - 1)))


def sliced(x: Array, axis: int, start: int | Array, length: int) -> Array:
    """`length` slices from `start`, which lies in the array. Those past its end are padding."""
    if isinstance(start, int):
        return with_length(pad_axis(x, axis, -start, 0) if start else x, axis, length)
    return lax.dynamic_slice_in_dim(pad_axis(x, axis, 0, length), start, length, axis, allow_negative_indices=False)


def pasted(x: Array, part: Padded, starts: Sequence[int | Array], is_skipped: Array | None = None) -> Array:
    """`x` with the real elements of `part` from `starts` on. They must fit, but their padding need not."""
    new, is_written = part.array, part.is_real()
    corner = [cast(start, jnp.int64) for start in starts]
    for axis in part.dynamic_axes():
        span = min(new.shape[axis], x.shape[axis])
        new, is_written = with_length(new, axis, span), with_length(is_written, axis, span)
        if isinstance(starts[axis], Array) or starts[axis]:
            # XLA would move an update that sticks out. So it starts earlier, and its elements are shifted to make up.
            shift = jnp.maximum(corner[axis] + span - x.shape[axis], 0)
            new, is_written = _shifted(new, axis, shift), _shifted(is_written, axis, shift)
            corner[axis] -= shift
    if is_skipped is not None:
        is_written &= ~is_skipped
    if part.dynamic_axes() or is_skipped is not None:
        new = jnp.where(is_written, new, lax.dynamic_slice(x, corner, new.shape, allow_negative_indices=False))
    return lax.dynamic_update_slice(x, new, corner, allow_negative_indices=False)


def _shifted(x: Array, axis: int, by: Array) -> Array:
    length = x.shape[axis]
    return lax.dynamic_slice_in_dim(
        pad_axis(x, axis, length, 0), length - by, length, axis, allow_negative_indices=False
    )


def in_buffer(places: Array, shape: Sequence[Dim]) -> Array:
    """Turns flat positions among the real elements of an array into flat positions in its buffer."""
    if not is_dynamic(*shape[1:]):
        return places
    return _in_other_rows(places, list(map(real, shape)), bounds(shape))


def among_real(places: Array, shape: Sequence[Dim], buffer_shape: Sequence[int]) -> Array:
    """The inverse of `in_buffer`."""
    if not is_dynamic(*shape[1:]):
        return places
    return _in_other_rows(places, buffer_shape, list(map(real, shape)))


def _in_other_rows(places: Array, old: Sequence[int | Array], new: Sequence[int | Array]) -> Array:
    moved, unit = jnp.zeros_like(places), jnp.ones((), places.dtype)
    for before, after in zip(old[:0:-1], new[:0:-1]):
        before = jnp.maximum(cast(before, places.dtype), 1)
        moved += lax.rem(places, before) * unit
        places, unit = lax.div(places, before), unit * cast(after, unit.dtype)
    return moved + places * unit


def merged(x: Array, sizes: Sequence[Dim]) -> Array:
    """Makes one axis of the last axes, which have these real sizes, with all the padding at its end."""
    length = math.prod(bounds(sizes))
    rows = x.reshape(*x.shape[: x.ndim - len(sizes)], length)
    return taken(rows, -1, in_buffer(line(length), sizes)) if length and is_dynamic(*sizes[1:]) else rows


def split(rows: Array, sizes: Sequence[Dim]) -> Array:
    """The inverse of `merged`. The last axis of `rows` may have any bound."""
    length = math.prod(bounds(sizes))
    if length and is_dynamic(*sizes[1:]):
        rows = taken(rows, -1, among_real(line(length), sizes, bounds(sizes)))
    return with_length(rows, -1, length).reshape(*rows.shape[:-1], *bounds(sizes))


def flattened(x: Padded) -> Padded:
    """The real elements in one row, with all the padding behind them."""
    return Padded(merged(x.array, x.shape), (product(x.shape),))
