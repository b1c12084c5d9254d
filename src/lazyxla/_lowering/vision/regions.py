"""Reads and writes the bins of boxes in a batch of images.

The images become a table with a row of channels for each pixel. A loop takes a few boxes at a time, and an inner loop
one pixel of each bin at a time. So the memory in use does not grow with the number of boxes, or with their areas.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple, TypeVar

import jax
import jax.numpy as jnp
from jax import Array, lax

from lazyxla._lowering.algorithms.subscripts import read_at, reduce_at
from lazyxla._lowering.axes import position_dtype
from lazyxla._lowering.context import Context
from lazyxla._lowering.dtypes import cast, widen
from lazyxla._lowering.rounding import settle
from lazyxla._lowering.vision.bins import Axis, Walk

State = TypeVar("State")

#: How many elements of the result one pass of the loop works on. On the CPU they should stay in the cache.
_ELEMENTS_ON_THE_CPU, _ELEMENTS_ON_AN_ACCELERATOR = 1 << 16, 1 << 24


class RealSizes(NamedTuple):
    """The sizes that a padded call does not find in its arrays."""

    boxes: int | Array
    images: int | Array
    height: int | Array
    width: int | Array


class _Read(NamedTuple):
    """One pixel for each bin of some boxes. Each field has the axes (box, y, x)."""

    row: Array
    weight: Array
    is_used: Array
    #: Its flat position in its image.
    position: Array


@dataclass(frozen=True)
class Regions:
    """Boxes in a batch of images, divided into bins."""

    ctx: Context
    #: Rows of (image, left, top, right, bottom).
    boxes: Array
    scale: Array
    bins: tuple[int, int]
    #: The shape of the images' array.
    shape: Sequence[int]
    real: RealSizes
    walk: Callable[[Axis], Walk]
    #: Each bin has channels of its own.
    is_position_sensitive: bool

    @property
    def _parts(self) -> int:
        return math.prod(self.bins) if self.is_position_sensitive else 1

    @property
    def pooled_shape(self) -> tuple[int, ...]:
        return self.boxes.shape[0], self.shape[1] // self._parts, *self.bins

    def check_images(self) -> None:
        """The CPU does not check, and reads whatever lies outside the batch."""
        image = widen(self.boxes[:, 0])
        bad = (jnp.arange(image.shape[0]) < self.real.boxes) & ~((image > -1) & (image < self.real.images))
        message = f"{self.ctx.name}: a box is in image {{value}}, but the batch has {{size}}"
        self.ctx.check(bad, image, IndexError, message, self.real.images)

    def means(self, images: Array) -> Array:
        """The weighted mean of each bin."""
        table = self._as_table(images)

        def add(total: Array, read: _Read) -> Array:
            return total + jnp.where(read.is_used[..., None], read.weight[..., None] * self._rows(table, read), 0)

        def pool(some: "_Some") -> tuple[Array]:
            return (some.fold(add, jnp.zeros(some.shape, widen(table).dtype)) / some.divisor[..., None],)

        return self._collect(pool, images.dtype)[0]

    def maxima(self, images: Array) -> tuple[Array, ...]:
        """The largest value of each bin and its position, or 0 and -1 for an empty bin. NaN never wins."""
        table, dtype = self._as_table(images), widen(images).dtype

        def keep_larger(best: tuple[Array, Array], read: _Read) -> tuple[Array, Array]:
            is_used, values = read.is_used[..., None], self._rows(table, read)
            # An empty bin keeps its NaN.
            most = jnp.where(is_used & jnp.isnan(best[0]), jnp.finfo(jnp.float32).min, best[0])
            wins = is_used & (values > most)
            return jnp.where(wins, values, most), jnp.where(wins, read.position[..., None], best[1])

        def pool(some: "_Some") -> tuple[Array, Array]:
            start = jnp.full(some.shape, jnp.nan, dtype), jnp.full(some.shape, -1, jnp.int32)
            most, position = some.fold(keep_larger, start)
            return jnp.where(jnp.isnan(most), 0, most), position

        return self._collect(pool, images.dtype, jnp.dtype(jnp.int32))

    def spread(self, grad: Array) -> Array:
        """The gradient of `means`."""
        batch, channels, height, width = self.shape

        def add_some(table: Array, some: "_Some") -> Array:
            share = jnp.moveaxis(widen(some.of(grad)), 1, -1) / some.divisor[..., None]

            def add(table: Array, read: _Read) -> Array:
                rows = jnp.where(read.is_used & some.is_new[..., None], read.row, table.shape[0])
                return reduce_at(table, (rows,), share * read.weight[..., None], "sum")

            return some.fold(add, table)

        zeros = jnp.zeros((batch * height * width * self._parts, channels // self._parts), widen(grad).dtype)
        table = self._fold(add_some, zeros).reshape(batch, height, width, self._parts, channels // self._parts)
        return table.transpose(0, 4, 3, 1, 2).reshape(self.shape)

    def _as_table(self, images: Array) -> Array:
        batch, channels, height, width = self.shape
        parted = images.reshape(batch, channels // self._parts, self._parts, height, width)
        return parted.transpose(0, 3, 4, 2, 1).reshape(batch * height * width * self._parts, channels // self._parts)

    @staticmethod
    def _rows(table: Array, read: _Read) -> Array:
        return widen(read_at(table, (read.row,)))

    def _collect(self, pool: Callable[["_Some"], tuple[Array, ...]], *dtypes: jnp.dtype) -> tuple[Array, ...]:
        def store(results: tuple[Array, ...], some: "_Some") -> tuple[Array, ...]:
            parts = (cast(jnp.moveaxis(part, -1, 1), dtype) for part, dtype in zip(pool(some), dtypes))
            return tuple(lax.dynamic_update_slice_in_dim(x, part, some.first, 0) for x, part in zip(results, parts))

        return self._fold(store, tuple(jnp.zeros(self.pooled_shape, dtype) for dtype in dtypes))

    def _fold(self, visit: Callable[[State, "_Some"], State], state: State) -> State:
        if 0 in (*self.pooled_shape, *self.shape):
            return state
        elements = _ELEMENTS_ON_THE_CPU if self.ctx.platform == "cpu" else _ELEMENTS_ON_AN_ACCELERATOR
        count = jax.core.min_dim(self.boxes.shape[0], max(elements // math.prod(self.pooled_shape[1:]), 1))
        passes = (self.real.boxes + count - 1) // count
        return lax.fori_loop(0, passes, lambda turn, state: visit(state, _Some(self, turn * count, count)), state)


class _Some:
    """The `count` boxes from `wanted` on. At the end of the array they start earlier, so that some come twice."""

    def __init__(self, regions: Regions, wanted: Array, count: int) -> None:
        self._regions, self._count = regions, count
        self.first = jnp.minimum(wanted, regions.boxes.shape[0] - count)
        self.shape = count, *regions.bins, regions.pooled_shape[1]
        numbers = (self.first + jnp.arange(count))[:, None]
        is_real = numbers < regions.real.boxes
        self.is_new = is_real & (numbers >= wanted)
        boxes = jnp.where(is_real, widen(self.of(regions.boxes)), 0)
        left, top, right, bottom = jnp.split(settle(boxes[:, 1:] * cast(regions.scale, boxes.dtype)), 4, 1)
        self._image = jnp.clip(cast(boxes[:, :1], jnp.int32), 0, regions.shape[0] - 1)
        self._down = regions.walk(Axis(top, bottom, regions.bins[0], regions.real.height))
        self._across = regions.walk(Axis(left, right, regions.bins[1], regions.real.width))
        self.divisor = self._down.divisor[:, :, None] * self._across.divisor[:, None, :]

    def of(self, x: Array) -> Array:
        return lax.dynamic_slice_in_dim(x, self.first, self._count)

    def fold(self, visit: Callable[[State, _Read], State], state: State) -> State:
        """Visits the pixels of each bin, row by row."""
        columns = jnp.maximum(self._across.steps, 1)

        def step(turn: Array, state: State) -> State:
            across = self._across.taps(lax.rem(turn, columns))
            for y in self._down.taps(lax.div(turn, columns)):
                for x in across:
                    weight, is_used = (
                        y.weight[:, :, None] * x.weight[:, None],
                        y.is_used[:, :, None] & x.is_used[:, None],
                    )
                    position = y.pixel[:, :, None] * cast(self._regions.real.width, jnp.int32) + x.pixel[:, None]
                    state = visit(state, _Read(self._row(y.pixel, x.pixel), weight, is_used, position))
            return state

        return lax.fori_loop(jnp.int32(0), (self._down.steps * self._across.steps).max(), step, state)

    def _row(self, y: Array, x: Array) -> Array:
        regions = self._regions
        height, width = regions.shape[2:]
        image = cast(self._image, position_dtype(math.prod(regions.shape)))
        pixel = (image * height + y)[:, :, None] * width + x[:, None]
        if not regions.is_position_sensitive:
            return pixel
        parts = math.prod(regions.bins)
        return pixel * parts + jnp.arange(parts, dtype=pixel.dtype).reshape(regions.bins)
