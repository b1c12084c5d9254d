"""The engine's own ops, which read and write a storage through a view."""

import math

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from lazyxla._ir.window import Window, storage_order
from lazyxla._lowering.algorithms.subscripts import strided_positions
from lazyxla._lowering.axes import Ints, from_order, pad_axis
from lazyxla._lowering.context import Context
from lazyxla._lowering.dtypes import cast, is_complex
from lazyxla._lowering.registry import lowering


@lowering("xla::zeros")
def zeros(ctx: Context) -> Array:
    return jnp.zeros_like(ctx.out)


@lowering("xla::convert")
def convert(ctx: Context, x: Array) -> Array:
    """The body does nothing, because every lowering's result is broadcast and cast to the op's type."""
    return x


@lowering("xla::gradient_of")
def gradient_of(ctx: Context, seed: Array, loss: Array) -> Array:
    """The gradient that a backward pass starts from. The loss is an input so that its failed checks spread."""
    return seed


@lowering("xla::resolve")
def resolve(ctx: Context, x: Array, conjugate: bool, negate: bool) -> Array:
    x = jnp.conj(x) if conjugate else x
    return -x if negate else x


@lowering("xla::reinterpret")
def reinterpret(ctx: Context, base: Array, stride: Ints) -> Array:
    """The storage as one row of the result's dtype, cut or filled with zeros to the result's length."""
    row, dtype, (length,) = _to_row(base, stride), ctx.out.dtype, ctx.out.shape
    if row.dtype == dtype:
        return _with_length(row, length)
    if is_complex(row.dtype):
        row = jnp.stack([row.real, row.imag], -1).reshape(-1)
    if not is_complex(dtype):
        return _bitcast(row, dtype, length)
    pairs = _bitcast(row, jnp.finfo(dtype).dtype, 2 * length).reshape(length, 2)
    return lax.complex(pairs[:, 0], pairs[:, 1])


@lowering("xla::view")
def view(ctx: Context, base: Array, stride: Ints, window: Window, offset: Array) -> Array:
    if window.extents is None:
        return _to_row(base, stride).at[_positions(window, offset)].get(mode="promise_in_bounds")
    if cuts := _cuts_of_own_axes(base, stride, window, offset):
        for axis, start, size in cuts:
            base = lax.dynamic_slice_in_dim(base, start, size, axis, allow_negative_indices=False)
        return _from_row(base.transpose(storage_order(tuple(stride))), window.distinct, window.stride)
    # The storage is not flattened first, because XLA's partitioner would lose its sharding.
    part = base.transpose(storage_order(tuple(stride)))
    if not window.is_whole:
        part = lax.dynamic_slice(
            part.reshape(window.extents), _starts(window, offset), _spans(window), allow_negative_indices=False
        )
        part = lax.slice(part, [0] * part.ndim, part.shape, window.steps)
    return _from_row(part, window.distinct, window.stride)


@lowering("xla::update_view", skips_itself=True)
def update_view(ctx: Context, base: Array, stride: Ints, window: Window, offset: Array, new: Array) -> Array:
    if ctx.stop is not None:
        old = jnp.broadcast_to(view(ctx, base, stride, window, offset), new.shape)
        new = lax.select(ctx.stop, old, new)
    row = _to_row(base, stride)
    new = lax.slice(new, [0] * new.ndim, window.distinct)
    if window.extents is None:
        row = row.at[_positions(window, offset)].set(new, mode="promise_in_bounds")
        return _from_row(row, base.shape, stride)
    part = _to_row(new, window.stride).reshape(window.sizes)
    if not window.is_whole:
        whole, starts = row.reshape(window.extents), _starts(window, offset)
        if any(step > 1 for step in window.steps):
            gaps = [(0, 0, step - 1) for step in window.steps]
            written = lax.pad(jnp.ones(part.shape, bool), False, gaps)
            old = lax.dynamic_slice(whole, starts, _spans(window), allow_negative_indices=False)
            part = jnp.where(written, lax.pad(part, jnp.zeros((), part.dtype), gaps), old)
        part = lax.dynamic_update_slice(whole, part, starts, allow_negative_indices=False)
    return _from_row(part, base.shape, stride)


def _cuts_of_own_axes(base: Array, stride: Ints, window: Window, offset: Array) -> list[tuple[int, Array, int]]:
    """The axis, start and size of each slice of `base`, if the window is no more than such slices, and else nothing.

    The window's own extents merge neighbouring axes. Between two transposes, that reshape keeps them from cancelling.
    """
    assert window.extents is not None
    axes = {(size, distance): axis for axis, (size, distance) in enumerate(zip(base.shape, stride))}
    cuts = []
    for at, (extent, size, start) in enumerate(zip(window.extents, window.sizes, _starts(window, offset))):
        if size == extent:
            continue
        axis = axes.get((extent, math.prod(window.extents[at + 1 :])))
        if axis is None or window.steps[at] > 1:
            return []
        cuts.append((axis, start, size))
    return cuts


def _to_row(x: Array, stride: Ints) -> Array:
    """The elements of `x` in the order of its storage."""
    return x.transpose(storage_order(tuple(stride))).reshape(-1)


def _from_row(row: Array, shape: Ints, stride: Ints) -> Array:
    return from_order(row, shape, storage_order(tuple(stride)))


def _spans(window: Window) -> list[int]:
    return [(size - 1) * step + 1 for size, step in zip(window.sizes, window.steps)]


def _starts(window: Window, offset: Array) -> list[Array]:
    assert window.extents is not None
    offset = cast(offset, jnp.int64)
    return [
        jnp.zeros_like(offset) if span == extent else offset // math.prod(window.extents[axis + 1 :]) % extent
        for axis, (extent, span) in enumerate(zip(window.extents, _spans(window)))
    ]


def _positions(window: Window, offset: Array) -> Array:
    return strided_positions(tuple(window.distinct), window.stride, cast(offset, jnp.int64))


def _with_length(row: Array, length: int) -> Array:
    return pad_axis(row, 0, 0, length - row.size)


def _bitcast(row: Array, dtype: np.dtype, length: int) -> Array:
    if dtype == jnp.bool_:
        return _bitcast(row, np.dtype(np.uint8), length) != 0
    if row.dtype == jnp.bool_:
        row = row.astype(jnp.uint8)
    if row.dtype.itemsize >= dtype.itemsize:
        return _with_length(lax.bitcast_convert_type(row, dtype).reshape(-1), length)
    group = dtype.itemsize // row.dtype.itemsize
    return lax.bitcast_convert_type(_with_length(row, length * group).reshape(length, group), dtype)
