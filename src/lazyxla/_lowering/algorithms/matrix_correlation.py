"""Convolutions as matrix products of windows, for those that XLA:CPU runs badly.

XLA:CPU's own kernels are good for float32 with many channels on both sides. They have no bfloat16, spend most of a
narrow layer's time on copying windows, and multiply all the zeros between a stride's steps.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace

import jax.numpy as jnp
from jax import Array, lax

from lazyxla._lowering.algorithms import sliding
from lazyxla._lowering.algorithms.correlation import ChannelsLastCorrelation, Correlation, as_kernel, as_weight
from lazyxla._lowering.algorithms.products import product, threaded_einsum, wide_einsum
from lazyxla._lowering.algorithms.sliding import FEW_CHANNELS, MAX_TERMS, Slide, Slides
from lazyxla._lowering.algorithms.split_correlation import SplitCorrelation, can_split
from lazyxla._lowering.axes import Ints, as_rows
from lazyxla._lowering.context import Context
from lazyxla._lowering.dtypes import opmath, widen
from lazyxla._lowering.fusion import unfused

#: XLA:CPU's convolution copies windows in vectors of input channels, and uses each copy once for each output channel.
_LIBRARY_INPUTS, _LIBRARY_OUTPUTS = 16, 32
#: It wants the weights transposed, in a loop that misses the cache at each element of more pairs of channels.
_LIBRARY_PAIRS = 128 * 128
#: How many elements of windows stay in the processor's cache, and the most that are ever written out at once.
_CACHED_WINDOWS, _MAX_WINDOWS = 1 << 21, 1 << 25
#: YNNPACK takes a product with this many terms, and a result no wider than this, on one thread and out of the cache.
_LONG_SUM, _NARROW = 8192, 64
#: A long sum is made of parts of at most this many terms.
_PART = 512


@dataclass(frozen=True)
class _Plan:
    """How a convolution becomes one product, between the windows of its input and those of its output.

    A 3x3 kernel can take rows of three pixels, and give three results that are then added along the columns. That
    writes six values for each of the image, where whole windows write nine.
    """

    slides: Slides
    #: The channels of the input and of the output, over all groups.
    channels: tuple[int, int]
    #: How many leading axes have their taps on the side of the output.
    added: int
    #: Windows are in the order of PyTorch's weights, which then need no transpose.
    taps_last: bool

    @property
    def of_input(self) -> Slides:
        return [Slide(s.inputs, s.inputs) if axis < self.added else s for axis, s in enumerate(self.slides)]

    @property
    def of_output(self) -> Slides:
        return [
            s.mirrored() if axis < self.added else Slide(s.windows, s.windows) for axis, s in enumerate(self.slides)
        ]

    @property
    def written(self) -> int:
        """The elements of one image's windows, on each side that has several taps."""
        return sum(
            math.prod(slide.windows * slide.taps for slide in slides) * channels
            for slides, channels in zip((self.of_input, self.of_output), self.channels)
            if sliding.tap_count(slides) > 1
        )

    def filters(self, ctx: Context, kernel: Array) -> Array:
        """The kernel as a matrix from the input's windows to the output's."""

        def reordered(weight: Array) -> Array:
            taps_first = jnp.moveaxis(lax.rev(weight, range(2, self.added + 2)), 1, -1)
            return jnp.moveaxis(taps_first, 0, self.added)

        weight = as_weight(kernel)
        filters = weight if self.taps_last else unfused(ctx, reordered, weight, sliding.COST * weight.size)
        return as_rows(filters, filters.ndim - self.added - 1)


@dataclass(frozen=True)
class MatrixCorrelation(ChannelsLastCorrelation):
    """Operands may be bfloat16. The results are in the dtype that PyTorch accumulates in."""

    ctx: Context

    def output(self, x: Array, kernel: Array) -> Array:
        inputs, outputs = kernel.shape[-2:]
        plan = self._plan(self.slides(x.shape[1:-1]), inputs, outputs)
        if self._suits_library(x, inputs, outputs):
            return super().output(x, kernel)
        if (excess := self._excess(plan, len(x))) > 1:
            return self._without_windows(excess).output(widen(x), widen(kernel))
        filters = plan.filters(self.ctx, kernel)
        return self._in_turns(lambda x: self._output(plan, x, filters), plan, x)

    def _output(self, plan: _Plan, x: Array, filters: Array) -> Array:
        rows = sliding.windows(self.ctx, x, plan.of_input, plan.taps_last)
        if self.groups == 1:
            y = product(self.ctx, "ri,oi->ro", rows, filters)
        else:
            y = as_rows(wide_einsum("rgi,goi->rgo", self._by_group(rows, 1), self._by_group(filters, 0)), 2)
        return sliding.added_windows(self.ctx, y, plan.of_output)

    def input(self, y: Array, kernel: Array, space: Ints) -> Array:
        inputs, outputs = kernel.shape[-2:]
        plan = self._plan(self.slides(space, y.shape[1:-1]), inputs, outputs)
        if max(self.stride) == 1 and self._suits_library(y, outputs // self.groups, inputs):
            return super().input(y, kernel, space)
        excess = max(self._excess(plan, len(y)), sliding.block_count(plan.of_input) / MAX_TERMS)
        if excess > 1 and self.ctx.platform == "cpu":
            return self._without_windows(excess).input(widen(y), widen(kernel), space)
        filters = plan.filters(self.ctx, kernel)
        return self._in_turns(lambda y: self._input(plan, y, filters), plan, y)

    def _input(self, plan: _Plan, y: Array, filters: Array) -> Array:
        rows = sliding.windows(self.ctx, y, plan.of_output)
        if self.groups == 1:
            x = product(self.ctx, "ro,oi->ri", rows, filters)
        else:
            x = as_rows(wide_einsum("rgo,goi->rgi", self._by_group(rows, 1), self._by_group(filters, 0)), 2)
        return sliding.added_windows(self.ctx, x, plan.of_input, plan.taps_last)

    def kernel(self, x: Array, y: Array) -> Array:
        inputs, outputs = x.shape[-1] // self.groups, y.shape[-1]
        slides = self.slides(x.shape[1:-1], y.shape[1:-1])
        # The padding of the output's windows would meet real inputs, and make NaN of an infinite one.
        plan = replace(self._plan(slides, inputs, outputs), added=0)
        # XLA's own is slow on the gradient of a grouped kernel.
        needs_windows = not can_split(self.ctx) and self.groups > 1 and sliding.tap_count(slides) <= MAX_TERMS
        if (excess := self._excess(plan, len(x))) > 1 and not needs_windows:
            return self._without_windows(excess).kernel(widen(x), widen(y))
        if (images := self._images_a_turn(plan, len(x))) == len(x):
            filters = self._filters(plan, x, y)
        else:
            zeros = jnp.zeros((outputs, inputs * sliding.tap_count(slides)), opmath(x.dtype))
            turns = [each.reshape(-1, images, *each.shape[1:]) for each in (x, y)]
            filters, _ = lax.scan(lambda total, turn: (total + self._filters(plan, *turn), None), zeros, turns)
        if plan.taps_last:
            return as_kernel(filters.reshape(outputs, inputs, *self.taps))
        return jnp.moveaxis(filters.reshape(outputs, *self.taps, inputs), 0, -1)

    def _filters(self, plan: _Plan, x: Array, y: Array) -> Array:
        rows, y = sliding.windows(self.ctx, x, plan.slides, plan.taps_last), as_rows(y)
        if self.groups > 1:
            return as_rows(wide_einsum("rgo,rgi->goi", self._by_group(y, 1), self._by_group(rows, 1)))
        if y.shape[1] <= rows.shape[1] or len(rows) < y.shape[1]:
            return self._summed_over_rows(y, rows)
        # Without the barrier XLA would swap the operands.
        return lax.optimization_barrier(self._summed_over_rows(rows, y)).T

    def _plan(self, slides: Slides, inputs: int, outputs: int) -> _Plan:
        channels = inputs * self.groups, outputs
        if self.groups > 1 or inputs < FEW_CHANNELS or sliding.tap_count(slides) == 1:
            return _Plan(slides, channels, 0, taps_last=True)

        def written(added: int) -> int:
            before, after = sliding.tap_count(slides[added:]), sliding.tap_count(slides[:added])
            return before * inputs * (before > 1) + after * outputs * (after > 1)

        def can_add(added: int) -> bool:
            return {*self.stride[:added]} <= {1} and sliding.tap_count(slides[:added]) <= MAX_TERMS

        return _Plan(slides, channels, min(filter(can_add, range(len(slides) + 1)), key=written), taps_last=False)

    def _suits_library(self, x: Array, inputs: int, outputs: int) -> bool:
        """Whether XLA's own convolution is the better way from `x`, with these channels for each result."""
        if math.prod(self.taps) == 1 or self.ctx.platform != "cpu" or x.dtype != jnp.float32:
            return False
        if self.groups > 1:
            return min(inputs, outputs) >= FEW_CHANNELS
        return inputs >= _LIBRARY_INPUTS and outputs >= _LIBRARY_OUTPUTS and inputs * outputs <= _LIBRARY_PAIRS

    def _copied(self, plan: _Plan) -> int:
        """The elements of one image's windows, or 0 if they are no more than the image has."""
        image = math.prod(slide.inputs for slide in plan.slides) * plan.channels[0]
        return plan.written if plan.written > image and self.ctx.platform == "cpu" else 0

    def _images_a_turn(self, plan: _Plan, batch: int) -> int:
        """How many images to take at once. A loop over a batch that is divided among devices would gather it."""
        copied = self._copied(plan)
        if self.ctx.options.is_partitioned or batch * copied <= 2 * _CACHED_WINDOWS:
            return batch
        return next(n for n in range(max(_CACHED_WINDOWS // copied, 1), 0, -1) if batch % n == 0)

    def _excess(self, plan: _Plan, batch: int) -> float:
        """The windows of one turn, as a multiple of the most that may be written out."""
        return self._images_a_turn(plan, batch) * self._copied(plan) / _MAX_WINDOWS

    def _without_windows(self, excess: float) -> SplitCorrelation | Correlation:
        """The form for a convolution whose windows are `excess` times too large."""
        if can_split(self.ctx):
            return SplitCorrelation(self, excess)
        return ChannelsLastCorrelation(self.taps, self.stride, self.padding, self.dilation, self.groups)

    def _in_turns(self, function: Callable[[Array], Array], plan: _Plan, x: Array) -> Array:
        images = self._images_a_turn(plan, len(x))
        if images == len(x):
            return function(x)
        return lax.collapse(lax.map(function, x.reshape(-1, images, *x.shape[1:])), 0, 2)

    def _by_group(self, x: Array, axis: int) -> Array:
        return x.reshape(*x.shape[:axis], self.groups, -1, *x.shape[axis + 1 :])

    def _summed_over_rows(self, a: Array, b: Array) -> Array:
        """`a.T @ b`, for an `a` that is the narrower."""
        if len(a) < _LONG_SUM or a.shape[1] > _NARROW:
            return product(self.ctx, "ir,rj->ij", a.T, b)
        if a.dtype == jnp.bfloat16 and (part := math.gcd(len(a), _PART)) >= _NARROW:
            a, b = (x.reshape(-1, part, x.shape[1]) for x in (a, b))
            return threaded_einsum(self.ctx, "pir,prj->pij", a.mT, b).sum(0)
        # With its left operand transposed the product goes to Eigen, which divides a long sum among threads.
        return wide_einsum("ri,rj->ij", a, b)
