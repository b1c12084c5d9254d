"""Sampling an image or a volume at the points of a grid, and making such grids."""

import enum
import functools
import itertools
import math
import operator
from collections.abc import Sequence
from dataclasses import dataclass

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from lazyxla._lowering.algorithms.interpolation import cubic_weights
from lazyxla._lowering.algorithms.taps import Table
from lazyxla._lowering.axes import position_dtype
from lazyxla._lowering.context import Context
from lazyxla._lowering.dtypes import cast, widen
from lazyxla._lowering.registry import lowering

_Interpolation = enum.IntEnum("_Interpolation", ["LINEAR", "NEAREST", "CUBIC"], start=0)
_Padding = enum.IntEnum("_Padding", ["ZEROS", "BORDER", "REFLECTION"], start=0)
#: A position whose neighbours are both outside the input.
_OUTSIDE = -2
#: The real size of each spatial dimension, if those may be padded.
RealSpace = Sequence[int | Array]


@dataclass(frozen=True)
class _Axis:
    """One axis of the input. Its branches are written out so that their derivatives are PyTorch's at the edges."""

    #: An array if the size is symbolic or padded.
    size: int | Array
    padding: int
    align_corners: bool
    #: Images and volumes have their own kernels, which differ over points that are not finite.
    planar: bool

    def taps(self, coordinate: Array, interpolation: int) -> list[tuple[Array, Table]]:
        """The positions that a coordinate between -1 and 1 reads, and their weights."""
        if self.align_corners:
            point = (coordinate + 1) * ((self.size - 1) / 2)
        else:
            point = (coordinate + 1) * (self.size / 2) - 0.5
        if interpolation == _Interpolation.CUBIC:
            whole = jnp.floor(point)
            return [(self._inside(whole + tap), weight) for tap, weight in enumerate(cubic_weights(point - whole), -1)]
        point = self._inside(point)
        if not self.planar:
            point = jnp.where(jnp.isfinite(point), point, _OUTSIDE)
        if interpolation == _Interpolation.NEAREST:
            return [(jnp.round(point), jnp.ones_like(point))]
        whole = jnp.floor(point)
        return [(whole, 1 - (point - whole)), (whole + 1, point - whole)]

    def _inside(self, point: Array) -> Array:
        if self.padding == _Padding.ZEROS:
            return point
        if self.padding == _Padding.REFLECTION:
            point = self._reflected(point)
        last = self.size - 1
        point = jnp.where(jnp.isnan(point), 0 if self.planar else last, point)
        return jnp.where(point <= 0, 0, jnp.where(point >= last, last, point))

    def _reflected(self, point: Array) -> Array:
        low, span = (0.0, self.size - 1) if self.align_corners else (-0.5, self.size)
        offset = jnp.fmod(jnp.where(point < low, low - point, point - low), 2 * span)
        return jnp.where(span == 0, 0, jnp.where(offset <= span, offset, 2 * span - offset) + low)


def _sample(
    x: Array, grid: Array, interpolation: int, padding: int, align_corners: bool, real_space: RealSpace
) -> Array:
    batch, channels, *space = x.shape
    pixels = jnp.moveaxis(x, 1, -1).reshape(batch, math.prod(space), channels)
    limits = real_space or space
    axes = [
        _Axis(size if isinstance(size, int) else cast(size, grid.dtype), padding, align_corners, planar=len(space) == 2)
        for size in limits
    ]

    def term(corner: Sequence[tuple[Array, Table]]) -> Array:
        inside, row = jnp.array(True), jnp.zeros((), position_dtype(pixels.shape[1]))
        for size, limit, (position, _) in zip(space, limits, corner):
            inside &= (position >= 0) & (position < limit)
            row = row * size + jnp.where(inside, position, 0).astype(row.dtype)
        values = jax.vmap(functools.partial(jnp.take, axis=0, mode="clip"))(pixels, row)
        weight = functools.reduce(operator.mul, (weight for _, weight in corner))
        return jnp.where(inside[..., None], values, 0) * weight[..., None]

    taps = [axis.taps(grid[..., -1 - index], interpolation) for index, axis in enumerate(axes)]
    return jnp.moveaxis(functools.reduce(operator.add, map(term, itertools.product(*taps))), -1, 1)


@lowering("grid_sampler_2d", "grid_sampler_3d")
def grid_sampler(
    ctx: Context,
    x: Array,
    grid: Array,
    interpolation: int,
    padding: int,
    align_corners: bool,
    real_space: RealSpace = (),
) -> Array:
    return _sample(widen(x), widen(grid), interpolation, padding, align_corners, real_space)


@lowering("grid_sampler_2d_backward", "grid_sampler_3d_backward")
def grid_sampler_backward(
    ctx: Context,
    grad: Array,
    x: Array,
    grid: Array,
    interpolation: int,
    padding: int,
    align_corners: bool,
    *_: object,
    real_space: RealSpace = (),
) -> tuple[Array | None, Array]:
    if x.ndim == 5:  # Unlike the forward kernel, this one never brings a NaN inside.
        grad = jnp.where(jnp.isnan(grid).any(-1)[:, None], 0, grad)
    sample = functools.partial(
        _sample, interpolation=interpolation, padding=padding, align_corners=align_corners, real_space=real_space
    )
    pull_back = jax.vjp(sample, widen(x), widen(grid))[1]
    grad_x, grad_grid = pull_back(widen(grad))
    return None if ctx.outs[0] is None else grad_x, grad_grid


def _centres(length: int, count: int | Array, align_corners: bool) -> Table:
    """The coordinates of `count` pixels, followed by padding up to `length`."""
    evenly = (
        2 * jnp.arange(length) / jnp.maximum(count - 1, 1) - 1
        if isinstance(count, Array)
        else np.linspace(-1, 1, count)
    )
    return evenly * ((count > 1) if align_corners else (count - 1) / count)


@lowering("affine_grid_generator")
def affine_grid_generator(
    ctx: Context, theta: Array, size: Sequence[int], align_corners: bool, real_space: RealSpace = ()
) -> Array:
    matrix, space = widen(theta), size[2:]
    columns = jnp.moveaxis(matrix, -1, 0).reshape(len(space) + 1, theta.shape[0], *[1] * len(space), len(space))
    grid = columns[-1]
    for trailing, (column, length, count) in enumerate(zip(columns, space[::-1], (real_space or space)[::-1]), 1):
        line = _centres(length, count, align_corners)
        grid += column * lax.expand_dims(widen(line.astype(theta.dtype)), range(1, trailing + 1))
    return grid
