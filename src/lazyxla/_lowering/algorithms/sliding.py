"""Sliding windows over an image `[batch, *space, channels]`: taking them apart, and adding them back together.

A tap is one position within a window. XLA:CPU vectorises the innermost loop of a kernel only, and only if no index in
that loop needs a division. So the channels stay an axis of their own, and callers merge them with the taps outside the
kernel, behind `fusion.unfused`.
"""

import functools
import itertools
import math
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike

from lazyxla._lowering.axes import position_dtype
from lazyxla._lowering.context import Context
from lazyxla._lowering.fusion import unfused

#: The most terms that one kernel writes out. LLVM stops vectorising at about twice as many.
MAX_TERMS = 64
#: With fewer channels than this no loop along them is vectorised, so any order of a window is as good.
FEW_CHANNELS = 4
#: What an element counts as for `unfused`. Fused with a reshape, a loop over windows divides for each element.
COST = 64


class Slide(NamedTuple):
    """The windows along one axis. Tap `t` of window `w` is the input `w * stride + t * dilation - padding`."""

    inputs: int
    windows: int
    taps: int = 1
    stride: int = 1
    padding: int = 0
    dilation: int = 1

    @property
    def span(self) -> int:
        """From a window's first input to its last."""
        return (self.taps - 1) * self.dilation + 1

    @property
    def extent(self) -> int:
        """From the first window's first input to the last window's last."""
        return (self.windows - 1) * self.stride + self.span

    @property
    def phases(self) -> int:
        """How many neighbouring taps never meet the same input."""
        return self.stride if self.dilation == 1 else 1

    def mirrored(self) -> "Slide":
        """For a stride of 1: the windows that each input lies in, as a window of its own. Its taps are in reverse."""
        return Slide(self.windows, self.inputs, self.taps, 1, self.span - 1 - self.padding, self.dilation)


Slides = Sequence[Slide]


def tap_count(slides: Slides) -> int:
    return math.prod(slide.taps for slide in slides)


def all_taps(slides: Slides) -> Iterable[tuple[int, ...]]:
    return itertools.product(*(range(slide.taps) for slide in slides))


def total(terms: Iterable[Array]) -> Array:
    return functools.reduce(lax.add, terms)


def pad(x: Array, fill: ArrayLike, widths: Sequence[tuple[int, int, int]]) -> Array:
    """`lax.pad`, on the bits of bfloat16. XLA:CPU would widen each element, and round it again."""
    if x.dtype != jnp.bfloat16:
        return lax.pad(x, fill, widths)
    return lax.bitcast_convert_type(lax.pad(_bits(x), _bits(fill), widths), x.dtype)


def _bits(x: ArrayLike) -> Array:
    return lax.bitcast_convert_type(x, jnp.uint16)


def pad_space(x: Array, widths: Iterable[tuple[int, int, int]], fill: ArrayLike = 0) -> Array:
    """`lax.pad` of all axes but the batch and the channels."""
    return pad(x, np.array(fill, x.dtype), [(0, 0, 0), *widths, (0, 0, 0)])


def padded(x: Array, slides: Slides, fill: ArrayLike = 0) -> Array:
    """`x`, padded or cropped to the extent of its windows."""
    return pad_space(x, [(s.padding, s.extent - s.inputs - s.padding, 0) for s in slides], fill)


def unpadded(image: Array, slides: Slides) -> Array:
    """The transpose of `padded`. The image may reach past the last window."""
    return pad_space(image, [(-s.padding, s.inputs + s.padding - size, 0) for s, size in zip(slides, image.shape[1:])])


def seen_by(tap: Sequence[int], image: Array, slides: Slides) -> Array:
    """One tap of every window of a padded image."""
    start = [at * slide.dilation for at, slide in zip(tap, slides)]
    stop = [first + (slide.windows - 1) * slide.stride + 1 for first, slide in zip(start, slides)]
    steps = (1, *(slide.stride for slide in slides), 1)
    return lax.slice(image, (0, *start, 0), (image.shape[0], *stop, image.shape[-1]), steps)


def windows(ctx: Context, x: Array, slides: Slides, taps_last: bool = False) -> Array:
    """A row for each window. It has the channels of each tap in turn, or else the taps of each channel."""
    parts = _gathered(ctx, x, slides, lambda parts: jnp.moveaxis(parts, -1, len(slides) + 1) if taps_last else parts)
    return parts.reshape(-1, tap_count(slides) * x.shape[-1])


def columns(ctx: Context, x: Array, slides: Slides) -> Array:
    """A column for each window, with the taps of each channel. The batch varies fastest, and the loop runs along it."""
    places, taps = range(1, len(slides) + 1), range(len(slides) + 1, 2 * len(slides) + 1)
    parts = _gathered(ctx, x.swapaxes(0, -1), slides, lambda parts: jnp.moveaxis(parts, taps, places))
    return parts.reshape(x.shape[-1] * tap_count(slides), -1)


def _gathered(ctx: Context, x: Array, slides: Slides, arrange: Callable[[Array], Array]) -> Array:
    """`arrange` of the windows, which it gets as `[batch, *windows, *taps, channels]`."""
    rank, batch, channels = len(slides), len(x), x.shape[-1]
    if tap_count(slides) == 1:
        return seen_by([0] * rank, padded(x, slides), slides)

    def gather(image: Array) -> Array:
        if image.dtype == jnp.bfloat16:
            return lax.bitcast_convert_type(gather(_bits(image)), image.dtype)
        if all(slide.phases == slide.stride == slide.taps for slide in slides):
            tiles = image.reshape(batch, *itertools.chain(*((s.windows, s.taps) for s in slides)), channels)
            return arrange(jnp.moveaxis(tiles, range(2, 2 * rank + 1, 2), range(rank + 1, 2 * rank + 1)))
        pixels = image.reshape(batch, -1, channels).at[:, _pixel_indices(slides)]
        return arrange(pixels.get(mode="promise_in_bounds", wrap_negative_indices=False))

    size = batch * math.prod(slide.windows * slide.taps for slide in slides) * channels
    return unfused(ctx, gather, padded(x, slides), COST * size)


def _pixel_indices(slides: Slides) -> Array:
    """For each window and tap, its place among the pixels of the padded image."""
    shape = [*(slide.windows for slide in slides), *(slide.taps for slide in slides)]
    along = functools.partial(lax.broadcasted_iota, position_dtype(math.prod(s.extent for s in slides)), shape)
    index = jnp.zeros_like(along(0))
    for axis, slide in enumerate(slides):
        index = index * slide.extent + along(axis) * slide.stride + along(len(slides) + axis) * slide.dilation
    return index


def added_by_tap(term: Callable[[tuple[int, ...]], Array], slides: Slides) -> Array:
    """For each input, the sum over the taps that see it. `term` gives a tap's values, in the shape of the windows."""

    def widths(at: int, slide: Slide) -> tuple[int, int, int]:
        before = at * slide.dilation - slide.padding
        return before, slide.inputs - before - (slide.windows - 1) * slide.stride - 1, slide.stride - 1

    return total(pad_space(term(tap), map(widths, tap, slides)) for tap in all_taps(slides))


def added_windows(ctx: Context, rows: Array, slides: Slides, taps_last: bool = False) -> Array:
    """The transpose of `windows`: for each input, the sum of its places in the rows."""
    taps, channels = [slide.taps for slide in slides], rows.shape[1] // tap_count(slides)
    places = -1, *(slide.windows for slide in slides)
    by_tap = tap_count(slides) == 1 or all(slide.phases == 1 for slide in slides)

    def add(rows: Array) -> Array:
        if taps_last:
            parts = jnp.moveaxis(rows.reshape(*places, channels, *taps), len(places), -1)
        else:
            parts = rows.reshape(*places, *taps, channels)
        return added_by_tap(lambda tap: parts[..., *tap, :], slides) if by_tap else _added_blocks(parts, slides)

    blocks = add(rows) if tap_count(slides) == 1 else unfused(ctx, add, rows, COST * rows.size)
    if by_tap:
        return blocks
    image = blocks.reshape(len(blocks), *map(math.prod, zip(blocks.shape[1:-1:2], blocks.shape[2:-1:2])), channels)
    return unpadded(image, slides)


def added_columns(ctx: Context, columns: Array, slides: Slides) -> Array:
    """For each input, the sum of its places in the columns: `[channels, *space, batch]`."""
    shape = len(columns) // tap_count(slides), *(s.taps for s in slides), *(s.windows for s in slides), -1

    def add(columns: Array) -> Array:
        parts = columns.reshape(shape)
        return added_by_tap(lambda tap: parts[:, *tap], slides)

    return unfused(ctx, add, columns, COST * columns.size)


def block_count(slides: Slides) -> int:
    """How many terms `added_windows` writes out."""
    return math.prod(-(-slide.taps // slide.phases) for slide in slides)


def _added_blocks(parts: Array, slides: Slides) -> Array:
    """The padded image, with each axis split into blocks and the phases within them.

    Taps that never meet are added as one block, which spares the kernel a test for each tap that a stride skips.
    """
    rank = len(slides)
    parts = jnp.moveaxis(parts, range(rank + 1, 2 * rank + 1), range(2, 2 * rank + 1, 2))

    def block(firsts: Sequence[int]) -> Array:
        index, widths = [slice(None)], []
        for first, slide in zip(firsts, slides):
            before, step = first * slide.dilation // slide.phases, slide.stride // slide.phases
            after = -(-slide.extent // slide.phases) - before - (slide.windows - 1) * step - 1
            index += [slice(None), slice(first, first + slide.phases)]
            widths += [(before, after, step - 1), (0, max(first + slide.phases - slide.taps, 0), 0)]
        return pad_space(parts[*index], widths)

    return total(map(block, itertools.product(*(range(0, slide.taps, slide.phases) for slide in slides))))
