"""A convolution with a large kernel, as a loop over convolutions with parts of that kernel."""

from collections.abc import Callable
from dataclasses import dataclass, replace

import jax.numpy as jnp
from jax import Array, lax

from lazyxla._lowering.algorithms import sliding
from lazyxla._lowering.algorithms.correlation import Correlation
from lazyxla._lowering.algorithms.sliding import Slides
from lazyxla._lowering.axes import Ints
from lazyxla._lowering.context import Context
from lazyxla._lowering.dtypes import opmath


def can_split(ctx: Context) -> bool:
    """A loop over parts suits only the CPU. With the batch divided among devices, each turn would have a collective."""
    return ctx.platform == "cpu" and not ctx.options.is_partitioned


@dataclass(frozen=True)
class SplitCorrelation:
    """The maps of `whole`, from parts of the kernel along its first axis that has several taps.

    Each part is a convolution of the same class, without padding, and may split itself again.
    """

    whole: Correlation
    #: How many times too large the kernel is. It must be more than 1.
    excess: float

    def output(self, x: Array, kernel: Array) -> Array:
        slides = self.whole.slides(x.shape[1:-1])
        image = sliding.padded(x, slides)

        def add(y: Array, first: Array | int, part: Correlation) -> Array:
            return y + part.output(self._seen(image, first, part, slides), self._weights(kernel, first, part))

        return self._loop(add, (len(x), *(slide.windows for slide in slides), kernel.shape[-1]), x)

    def input(self, y: Array, kernel: Array, space: Ints) -> Array:
        slides, axis = self.whole.slides(space, y.shape[1:-1]), self._axis

        def add(image: Array, first: Array | int, part: Correlation) -> Array:
            seen = self._seen(image, first, part, slides)
            seen += part.input(y, self._weights(kernel, first, part), seen.shape[1:-1])
            return lax.dynamic_update_slice_in_dim(image, seen, first * slides[axis].dilation, axis + 1)

        shape = len(y), *(slide.extent for slide in slides), kernel.shape[-2] * self.whole.groups
        return sliding.unpadded(self._loop(add, shape, y), slides)

    def kernel(self, x: Array, y: Array) -> Array:
        slides = self.whole.slides(x.shape[1:-1], y.shape[1:-1])
        image = sliding.padded(x, slides)

        def write(kernel: Array, first: Array | int, part: Correlation) -> Array:
            weights = part.kernel(self._seen(image, first, part, slides), y)
            return lax.dynamic_update_slice_in_dim(kernel, weights, first, self._axis)

        return self._loop(write, (*self.whole.taps, x.shape[-1] // self.whole.groups, y.shape[-1]), x)

    @property
    def _axis(self) -> int:
        return next(axis for axis, count in enumerate(self.whole.taps) if count > 1)

    def _loop(self, step: Callable[[Array, Array | int, Correlation], Array], shape: Ints, operand: Array) -> Array:
        """Takes zeros through `step` for each part, which it gets with the number of its first tap."""
        count = self.whole.taps[self._axis]
        most = max(int(count / self.excess), 1)
        # A remainder is one more kernel to compile.
        size = min(range(most, most // 2, -1), key=lambda size: count % size > 0)
        turns, rest = divmod(count, size)
        zeros = jnp.zeros(shape, opmath(operand.dtype))
        result = lax.fori_loop(0, turns, lambda turn, result: step(result, turn * size, self._part(size)), zeros)
        return step(result, count - rest, self._part(rest)) if rest else result

    def _part(self, size: int) -> Correlation:
        taps = [size if axis == self._axis else count for axis, count in enumerate(self.whole.taps)]
        return replace(self.whole, taps=taps, padding=[(0, 0)] * len(taps))

    def _seen(self, image: Array, first: Array | int, part: Correlation, slides: Slides) -> Array:
        slide = slides[self._axis]._replace(taps=part.taps[self._axis])
        return lax.dynamic_slice_in_dim(image, first * slide.dilation, slide.extent, self._axis + 1)

    def _weights(self, kernel: Array, first: Array | int, part: Correlation) -> Array:
        return lax.dynamic_slice_in_dim(kernel, first, part.taps[self._axis], self._axis)
