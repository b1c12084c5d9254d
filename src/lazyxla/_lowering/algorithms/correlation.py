"""The three bilinear maps of a convolution: any two of its input, its kernel and its output give the third.

`output` is the forward pass. `input` and `kernel` are its gradients, and `input` is also the transposed convolution.
Channels come last: an input is `[batch, *space, channels]` and a kernel `[*taps, inputs / groups, outputs]`.
A tap is one position within the kernel.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, ShapeDtypeStruct, lax

from lazyxla._lowering.algorithms.sliding import Slide, Slides
from lazyxla._lowering.axes import Ints

#: The padding before and after each spatial axis.
Edges = Sequence[tuple[int, int]]


def as_kernel(weight: Array) -> Array:
    """PyTorch's weight `[outputs, inputs / groups, *taps]` as a kernel."""
    return jnp.moveaxis(weight, (0, 1), (-1, -2))


def as_weight(kernel: Array) -> Array:
    """A kernel in the order that PyTorch stores. XLA cancels the transposes there and back."""
    return jnp.moveaxis(kernel, (-1, -2), (0, 1))


def _pad(x: Array, edges: Edges) -> Array:
    """Pads the spatial axes with zeros. A negative width crops."""
    return lax.pad(x, np.zeros((), x.dtype), [(0, 0, 0), *((low, high, 0) for low, high in edges), (0, 0, 0)])


def _space(x: Array) -> tuple[int, ...]:
    return x.shape[1:-1]


@dataclass(frozen=True)
class Correlation:
    """XLA's own convolution, and the gradients that JAX derives from it."""

    taps: Ints
    stride: Ints
    padding: Edges
    dilation: Ints
    groups: int

    def slides(self, space: Ints, output_space: Ints | None = None) -> Slides:
        """The windows along each axis of an input of these sizes."""
        slides = []
        for axis, (size, (low, high)) in enumerate(zip(space, self.padding)):
            slide = Slide(size, 1, self.taps[axis], self.stride[axis], low, self.dilation[axis])
            windows = output_space[axis] if output_space else (size + low + high - slide.span) // slide.stride + 1
            slides.append(slide._replace(windows=windows))
        return slides

    def output(self, x: Array, kernel: Array) -> Array:
        return self._convolved(x, kernel, self.stride, self.padding, None, self.dilation)

    def input(self, y: Array, kernel: Array, space: Ints) -> Array:
        x = ShapeDtypeStruct((y.shape[0], *space, kernel.shape[-2] * self.groups), y.dtype)
        return jax.linear_transpose(lambda x: Correlation.output(self, x, kernel), x)(y)[0]

    def kernel(self, x: Array, y: Array) -> Array:
        kernel = ShapeDtypeStruct((*self.taps, x.shape[-1] // self.groups, y.shape[-1]), y.dtype)
        return jax.linear_transpose(lambda kernel: Correlation.output(self, x, kernel), kernel)(y)[0]

    def _convolved(self, x: Array, kernel: Array, stride: Ints, edges: Edges, spread: Ints | None, gaps: Ints) -> Array:
        """`spread` is the distance between the elements of `x`, and `gaps` that between the taps."""
        space = "DHW"[-len(self.taps) :]
        axes = f"N{space}C", f"{space}IO", f"N{space}C"
        return lax.conv_general_dilated(x, kernel, stride, edges, spread, gaps, axes, self.groups)


class ChannelsLastCorrelation(Correlation):
    """XLA's own convolution, with the operands of each gradient moved into the order of a forward pass.

    XLA:CPU's library takes no other order. XLA moves the axes itself, but not inside a call or a loop, where it
    compiles a plain loop that can be a hundred times slower.
    """

    def input(self, y: Array, kernel: Array, space: Ints) -> Array:
        slides = self.slides(space, _space(y))
        edges = [(s.span - 1 - s.padding, s.span - 1 + s.inputs + s.padding - s.extent) for s in slides]
        by_group = lax.rev(kernel, range(len(space))).reshape(*kernel.shape[:-1], self.groups, -1)
        swapped = lax.collapse(by_group.swapaxes(-1, -3), kernel.ndim - 1)
        return self._convolved(y, swapped, [1] * len(space), edges, self.stride, self.dilation)

    def kernel(self, x: Array, y: Array) -> Array:
        edges = [(s.padding, s.extent - s.inputs - s.padding) for s in self.slides(_space(x), _space(y))]
        swapped = lax.collapse(x.reshape(*x.shape[:-1], self.groups, -1).swapaxes(0, -1), x.ndim - 1)
        taps = self._convolved(swapped, jnp.moveaxis(y, 0, -2), self.dilation, edges, None, self.stride)
        return jnp.moveaxis(taps, 0, -2)


class SymbolicCorrelation(Correlation):
    """For symbolic spatial sizes. JAX's gradients need a fixed padding, so the input is padded or cropped apart."""

    def input(self, y: Array, kernel: Array, space: Ints) -> Array:
        edges = self._edges(space, y)
        padded = self._unpadded().input(y, kernel, [size + low + high for size, (low, high) in zip(space, edges)])
        return _pad(padded, [(-low, -high) for low, high in edges])

    def kernel(self, x: Array, y: Array) -> Array:
        return self._unpadded().kernel(_pad(x, self._edges(_space(x), y)), y)

    def _unpadded(self) -> Correlation:
        return Correlation(self.taps, self.stride, [(0, 0)] * len(self.taps), self.dilation, self.groups)

    def _edges(self, space: Ints, y: Array) -> Edges:
        """The padding that leaves no element to spare."""
        axes = zip(space, _space(y), self.taps, self.stride, self.dilation, self.padding)
        return [
            (low, (out - 1) * step + (taps - 1) * gap + 1 - size - low) for size, out, taps, step, gap, (low, _) in axes
        ]
