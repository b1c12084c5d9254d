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
        space = "DHW"[-len(self.taps) :]
        return lax.conv_general_dilated(
            x,
            kernel,
            self.stride,
            self.padding,
            rhs_dilation=self.dilation,
            dimension_numbers=(f"N{space}C", f"{space}IO", f"N{space}C"),
            feature_group_count=self.groups,
        )

    def input(self, y: Array, kernel: Array, space: Ints) -> Array:
        x = ShapeDtypeStruct((y.shape[0], *space, kernel.shape[-2] * self.groups), y.dtype)
        return jax.linear_transpose(lambda x: Correlation.output(self, x, kernel), x)(y)[0]

    def kernel(self, x: Array, y: Array) -> Array:
        kernel = ShapeDtypeStruct((*self.taps, x.shape[-1] // self.groups, y.shape[-1]), y.dtype)
        return jax.linear_transpose(lambda kernel: Correlation.output(self, x, kernel), kernel)(y)[0]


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
