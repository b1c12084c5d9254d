"""Convolutions in which each output channel reads one input channel, as loops along the channels."""

import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass

import jax.numpy as jnp
from jax import Array, lax

from lazyxla._lowering.algorithms import sliding
from lazyxla._lowering.algorithms.correlation import Correlation
from lazyxla._lowering.algorithms.sliding import Slide, Slides
from lazyxla._lowering.algorithms.split_correlation import SplitCorrelation, can_split
from lazyxla._lowering.axes import Ints, as_rows, positions
from lazyxla._lowering.context import Context
from lazyxla._lowering.fusion import unfused

#: By the number of spatial axes: how many windows along each a kernel's gradient would like to add up in one loop.
_BLOCK_SIZES = {1: range(16, 33), 2: range(3, 5), 3: range(3, 5)}
#: A kernel that must be split suits these loops if each input lies in more windows than this.
_LEAST_OVERLAP = 16
#: The most taps in one part of such a kernel.
_TAPS_A_PART = 32
#: With longer strides, an input lies in so few windows that writing their shares out beats testing every tap.
_MOST_PHASES = 8


@dataclass(frozen=True)
class DepthwiseCorrelation(Correlation):
    """XLA:CPU's own kernels take such a convolution one channel at a time.

    Each sum is a kernel of its own. Fused with its neighbours, it would compute its input again for each tap, and read
    the weights through their transpose.
    """

    ctx: Context

    @staticmethod
    def suits(ctx: Context, maps: Correlation, weight: Ints) -> bool:
        """For a convolution with PyTorch's shape of the weight."""
        outputs, inputs, *taps = weight
        if maps.groups == 1 or inputs > 1:
            return False
        if math.prod(taps) <= sliding.MAX_TERMS:
            return True
        # A product is faster if it uses each window for several outputs, or if the windows hardly overlap.
        overlap = math.prod(taps) / math.prod(maps.stride)
        return can_split(ctx) and outputs < sliding.FEW_CHANNELS * maps.groups and overlap > _LEAST_OVERLAP

    def output(self, x: Array, kernel: Array) -> Array:
        if parts := self._parts():
            return parts.output(x, kernel)
        return self._weighted_sum(self._repeated(x, kernel.shape[-1]), kernel, self.slides(x.shape[1:-1]))

    def input(self, y: Array, kernel: Array, space: Ints) -> Array:
        if parts := self._parts():
            return parts.input(y, kernel, space)
        slides = self.slides(space, y.shape[1:-1])
        if max(self.stride) == 1:
            x = self._weighted_sum(y, kernel, [slide.mirrored() for slide in slides], is_mirrored=True)
        elif math.prod(slide.phases for slide in slides) > _MOST_PHASES:
            shares = y.reshape(-1, 1, y.shape[-1]) * as_rows(kernel)
            x = sliding.added_windows(self.ctx, as_rows(shares, 2), slides)
        else:
            x = unfused(
                self.ctx,
                lambda y: sliding.added_by_tap(lambda tap: y * kernel[tap][0], slides),
                y,
                y.size * sliding.tap_count(slides),
            )
        return x if x.shape[-1] == self.groups else x.reshape(*x.shape[:-1], self.groups, -1).sum(-1, x.dtype)

    def kernel(self, x: Array, y: Array) -> Array:
        if parts := self._parts():
            return parts.kernel(x, y)
        slides = self.slides(x.shape[1:-1], y.shape[1:-1])
        image, blocks = _padded(self._repeated(x, y.shape[-1]), slides), _block_sizes(slides)
        work = y.size * sliding.tap_count(slides)
        if math.prod(blocks) > sliding.MAX_TERMS:
            sums = _sums_by_tap(image, y, slides)
        else:
            y = sliding.pad_space(y, [(0, -slide.windows % size, 0) for slide, size in zip(slides, blocks)])
            partial = unfused(self.ctx, lambda y: sliding.total(_block_terms(image, y, slides, blocks)), y, work)
            sums = partial.sum((0, *range(1, partial.ndim - 1, 2)), partial.dtype)
        return sums.reshape(*self.taps, 1, -1)

    def _parts(self) -> SplitCorrelation | None:
        count = math.prod(self.taps)
        return SplitCorrelation(self, count / _TAPS_A_PART) if count > sliding.MAX_TERMS else None

    def _repeated(self, x: Array, outputs: int) -> Array:
        return x if outputs == self.groups else jnp.repeat(x, outputs // self.groups, -1)

    def _weighted_sum(self, x: Array, kernel: Array, slides: Slides, is_mirrored: bool = False) -> Array:
        def weighted_sum(image: Array) -> Array:
            def term(tap: tuple[int, ...]) -> Array:
                place = [count - 1 - at for at, count in zip(tap, self.taps)] if is_mirrored else tap
                seen = sliding.seen_by(place, image, slides)
                weights = lax.slice(kernel, (*tap, 0, 0), (*(at + 1 for at in tap), 1, kernel.shape[-1]))
                return lax.mul(seen, weights)

            return sliding.total(map(term, sliding.all_taps(slides)))

        return unfused(self.ctx, weighted_sum, _padded(x, slides), x.size * sliding.tap_count(slides))


def _block_sizes(slides: Slides) -> list[int]:
    """A block must be no shorter than a window, and had best leave no remainder."""

    def block_size(slide: Slide) -> int:
        least, liked = -(-slide.span // slide.stride), _BLOCK_SIZES[len(slides)]
        sizes = range(max(least, liked.start), max(least + 2, liked.stop))
        return slide.windows if slide.windows <= sizes[-1] else min(sizes, key=lambda n: (-slide.windows % n, -n))

    return list(map(block_size, slides))


def _padded(x: Array, slides: Slides) -> Array:
    """`x`, padded to whole blocks of windows. The forward pass pads alike, so that both read one array."""
    whole = [s._replace(windows=s.windows + -s.windows % size) for s, size in zip(slides, _block_sizes(slides))]
    return sliding.padded(x, [s._replace(taps=max(s.span, s.stride), dilation=1) for s in whole])


def _block_start(place: int, slide: Slide, size: int, length: int) -> int:
    """Where to begin the blocks of inputs, so that each holds its window at `place` and the last ends in the image.

    The places take turns among such starts, because XLA writes out a slice that more than 15 terms share.
    """
    starts = max(slide.span - slide.stride, 0) + 1
    return max(place * slide.stride + slide.span - length, place * starts // size if length > slide.span else 0)


def _block_terms(image: Array, y: Array, slides: Slides, blocks: Ints) -> Iterator[Array]:
    """For each place within a block of windows, its share of the kernel's gradient: `[batch, *(block, tap), channels]`.

    XLA:CPU does not vectorise a sum over a long axis of products that it must slice first. So one loop adds up blocks,
    whose windows at any one place do not overlap and are a mere reshape, and a library adds up the blocks.
    """
    counts = [-(-slide.windows // size) for slide, size in zip(slides, blocks)]
    lengths = [slide.span if count == 1 else size * slide.stride for slide, size, count in zip(slides, blocks, counts)]
    batch, channels = len(y), y.shape[-1]
    y = y.reshape(batch, *itertools.chain(*zip(counts, blocks)), channels)

    def within_blocks(x: Array, start: Ints, stop: Ints, step: Ints) -> Array:
        def spread(outer: Ints, inner: Ints, first: int, last: int) -> tuple[int, ...]:
            return first, *itertools.chain(*zip(outer, inner)), last

        zeros, ones = [0] * len(counts), [1] * len(counts)
        return lax.slice(x, spread(zeros, start, 0, 0), spread(counts, stop, batch, channels), spread(ones, step, 1, 1))

    for place in itertools.product(*map(range, blocks)):
        firsts = [at * slide.stride for at, slide in zip(place, slides)]
        start = list(map(_block_start, place, slides, blocks, lengths))
        stop = [at + count * length for at, count, length in zip(start, counts, lengths)]
        seen = lax.slice(image, (0, *start, 0), (batch, *stop, channels))
        seen = seen.reshape(batch, *itertools.chain(*zip(counts, lengths)), channels)
        offsets = [first - at for first, at in zip(firsts, start)]
        ends = [offset + slide.span for offset, slide in zip(offsets, slides)]
        seen = within_blocks(seen, offsets, ends, [slide.dilation for slide in slides])
        term = lax.mul(seen, within_blocks(y, place, [at + 1 for at in place], [1] * len(place)))
        for axis, (at, slide, size, count) in enumerate(zip(place, slides, blocks, counts)):
            if (count - 1) * size + at >= slide.windows:
                # The last block has no such window, and zero times an infinite input would not be zero.
                term = lax.select(positions(term.shape, 2 * axis + 1) < count - 1, term, jnp.zeros_like(term))
        yield term


def _sums_by_tap(image: Array, y: Array, slides: Slides) -> Array:
    """XLA:CPU writes out the operand of a plain sum, but fuses the operands of a joint sum along one axis."""
    terms = [sliding.seen_by(tap, image, slides) * y for tap in sliding.all_taps(slides)]
    zeros = [y.dtype.type(0)] * len(terms)
    lines = lax.reduce(terms, zeros, lambda a, b: list(map(lax.add, a, b)), (y.ndim - 2,))
    return jnp.stack(lines, -2).sum(range(y.ndim - 2), y.dtype)
