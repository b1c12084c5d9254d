"""Copying sliding windows out of an array, and adding them back: `unfold` and `fold`."""

import functools
from typing import TypeVar

import jax.numpy as jnp
from jax import Array, lax

from lazyxla._lowering.algorithms.subscripts import on_axis, reduce_at
from lazyxla._lowering.axes import Ints, pad_axis, positions
from lazyxla._lowering.context import Context
from lazyxla._lowering.dtypes import widen
from lazyxla._lowering.registry import lowering

Length = TypeVar("Length", int, Array)


def window_count(size: Length, kernel: int, dilation: int, padding: int, stride: int) -> Length:
    return (size + 2 * padding - dilation * (kernel - 1) - 1) // stride + 1


@lowering("im2col")
def im2col(ctx: Context, x: Array, kernel: Ints, dilation: Ints, padding: Ints, stride: Ints) -> Array:
    for axis in (-2, -1):
        count = window_count(x.shape[axis], kernel[axis], dilation[axis], padding[axis], stride[axis])
        span = (count - 1) * stride[axis] + 1
        x = pad_axis(x, axis, padding[axis], padding[axis])
        starts = range(0, kernel[axis] * dilation[axis], dilation[axis])
        x = jnp.stack([lax.slice_in_dim(x, start, start + span, stride[axis], axis) for start in starts], -3)
    return x.reshape(ctx.out.shape)


@lowering("col2im")
def col2im(ctx: Context, x: Array, size: Ints, kernel: Ints, dilation: Ints, padding: Ints, stride: Ints) -> Array:
    counts = list(map(window_count, size, kernel, dilation, padding, stride))
    x = widen(x).reshape(-1, *kernel, *counts)
    for axis in (-1, -2):
        slack = size[axis] - (counts[axis] - 1) * stride[axis] - 1
        starts = (tap * dilation[axis] - padding[axis] for tap in range(kernel[axis]))
        taps = zip(jnp.unstack(x, axis=-3), starts)
        x = functools.reduce(jnp.add, (pad_axis(tap, axis, at, slack - at, stride[axis] - 1) for tap, at in taps))
    return x.reshape(ctx.out.shape)


@lowering("unfold_backward")
def unfold_backward(ctx: Context, grad: Array, sizes: Ints, dim: int, size: int, step: int) -> Array:
    if not sizes:
        return widen(grad).sum()
    axis = dim % len(sizes)
    grad = jnp.moveaxis(grad, -1, axis + 1)
    windows = grad.shape[axis : axis + 2]
    at = on_axis(axis, positions(windows, 0).astype(jnp.int64) * step + positions(windows, 1))
    return reduce_at(jnp.zeros(sizes, grad.dtype), at, grad, "sum")
