"""The three bilinear maps of a convolution: any two of its input, its kernel and its output give the third.

`output` is the forward pass. `input` and `kernel` are its gradients, and `input` is also the transposed convolution.
Channels come last: an input is `[batch, *space, channels]` and a kernel `[*taps, inputs / groups, outputs]`.
A tap is one position within the kernel.
"""

import functools
import itertools
import math
import operator
from collections.abc import Sequence
from dataclasses import dataclass, replace

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, ShapeDtypeStruct, lax

from lazyxla._lowering.axes import Ints, as_rows
from lazyxla._lowering.dtypes import is_inexact

#: The padding before and after each spatial axis.
Edges = Sequence[tuple[int, int]]

#: The most taps, and the most phases of a stride, that are written out one by one.
_MAX_TAPS, _MAX_PHASES = 64, 16
#: XLA:CPU's convolution vectorises over channels, and wants this many. A kernel's gradient has the batch for channels.
_MIN_DEPTH = 4


def _pad(x: Array, edges: Edges) -> Array:
    """Pads the spatial axes with zeros. A negative width crops."""
    return lax.pad(x, np.zeros((), x.dtype), [(0, 0, 0), *((low, high, 0) for low, high in edges), (0, 0, 0)])


def _space(x: Array) -> tuple[int, ...]:
    return x.shape[1:-1]


def _channel_sums(terms: list[Array]) -> Array:
    """The sum of each term over all but its channels, stacked.

    XLA:CPU writes out the operand of a plain sum, but fuses the operands of a joint sum along one axis.
    """
    zeros = [np.zeros((), term.dtype) for term in terms]
    lines = lax.reduce(terms, zeros, lambda a, b: list(map(lax.add, a, b)), (terms[0].ndim - 2,))
    return jnp.stack([as_rows(line).sum(0) for line in lines])


def _filters(kernel: Array) -> Array:
    """The kernel as PyTorch stores it, with a row for each output. XLA cancels the transposes there and back."""
    return lax.collapse(jnp.moveaxis(kernel, (-1, -2), (0, 1)), 1)


@dataclass(frozen=True)
class Correlation:
    """XLA's own convolution, and the gradients that JAX derives from it."""

    taps: Ints
    stride: Ints
    padding: Edges
    dilation: Ints
    groups: int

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


class MatrixCorrelation(Correlation):
    """Sums and matrix products of shifted inputs, for the convolutions that XLA:CPU runs badly.

    XLA:CPU's kernels are good for dense float32 work only. They are very slow on a depthwise convolution and on the
    gradient of a grouped kernel, and they multiply all the zeros between a stride's steps.
    """

    def output(self, x: Array, kernel: Array) -> Array:
        count, (inputs, outputs) = math.prod(self.taps), kernel.shape[-2:]
        shape = (len(x), *self._output_space(x), outputs)
        if self.groups == count == 1 or self._prefers_windows(inputs, shape):
            return jnp.inner(self._windows(x), _filters(kernel)).reshape(shape)
        if count > _MAX_TAPS:
            return super().output(x, kernel)
        if inputs == 1 and self.groups > 1:
            shifted = self._shifted(jnp.repeat(x, outputs // self.groups, -1))
            return functools.reduce(operator.add, map(operator.mul, shifted, kernel.reshape(count, outputs)))
        if count > 1 and x.dtype == jnp.float32:
            return super().output(x, kernel)
        patches = self._patches(x)
        if self.groups == 1:
            y = as_rows(patches) @ as_rows(kernel)
        else:
            grouped = patches.reshape(-1, count, self.groups, inputs)
            y = jnp.einsum("ptgi,tigo->pgo", grouped, kernel.reshape(count, inputs, self.groups, -1))
        return y.reshape(*patches.shape[:-1], outputs)

    def input(self, y: Array, kernel: Array, space: Ints) -> Array:
        inputs = kernel.shape[-2]
        # With so few inputs the windows are small. Summing them back is slow where a stride leaves gaps.
        shallow = self.groups == max(self.stride) == 1 and inputs < _MIN_DEPTH and math.prod(self.taps) <= _MAX_TAPS
        if (shallow or self._prefers_windows(inputs, y.shape)) and is_inexact(y.dtype):
            x = ShapeDtypeStruct((y.shape[0], *space, inputs), y.dtype)
            return jax.linear_transpose(self._windows, x)(as_rows(y) @ _filters(kernel))[0]
        swapped = kernel.reshape(*kernel.shape[:-1], self.groups, -1).swapaxes(-1, -3)
        swapped = swapped.reshape(*self.taps, -1, self.groups * inputs)
        dilated = any(stride > 1 and dilation > 1 for stride, dilation in zip(self.stride, self.dilation))
        if dilated or swapped.shape[-1] < _MIN_DEPTH or math.prod(self.stride) > _MAX_PHASES:
            if is_inexact(y.dtype):
                return super().input(y, kernel, space)
            # JAX does not transpose integer functions. With the zeros written out there is a single phase.
            spread = lax.pad(y, y.dtype.type(0), [(0, 0, stride - 1) for stride in (1, *self.stride, 1)])
            return replace(self, stride=[1] * len(space))._phase(spread, swapped, [0] * len(space), space)
        # Inputs a stride apart meet the same taps, so each such phase is a plain convolution of the output.
        steps = [-(-size // stride) for size, stride in zip(space, self.stride)]

        def interleaved(phase: tuple[int, ...]) -> Array:
            axis = len(phase)
            if axis == len(space):
                return self._phase(y, swapped, phase, steps)
            parts = [interleaved((*phase, offset)) for offset in range(self.stride[axis])]
            return lax.collapse(jnp.stack(parts, axis + 2), axis + 1, axis + 3) if len(parts) > 1 else parts[0]

        return interleaved(())[:, *map(slice, space)]

    def kernel(self, x: Array, y: Array) -> Array:
        count, inputs, outputs = math.prod(self.taps), x.shape[-1] // self.groups, y.shape[-1]
        if (self.groups == count == 1 and outputs <= inputs) or self._prefers_windows(inputs, y.shape):
            filters = as_rows(y).T @ self._windows(x)
            return jnp.moveaxis(filters.reshape(outputs, inputs, *self.taps), (0, 1), (-1, -2))
        if count > _MAX_TAPS:
            return super().kernel(x, y)
        if inputs == 1 and self.groups > 1:
            shifted = self._shifted(jnp.repeat(x, outputs // self.groups, -1))
            result = _channel_sums([part * y for part in shifted])
        elif self.groups > 1:
            grouped = self._patches(x).reshape(-1, count, self.groups, inputs)
            result = jnp.einsum("pgo,ptgi->tigo", y.reshape(-1, self.groups, outputs // self.groups), grouped)
        elif count > 1 and x.dtype == jnp.float32 and len(x) >= _MIN_DEPTH:
            return super().kernel(x, y)
        elif count * inputs < outputs:
            # A product over the rows of both operands is faster with the narrower one on the left.
            result = as_rows(self._patches(x)).T @ as_rows(y)
        else:
            result = (as_rows(y).T @ as_rows(self._patches(x))).T
        return result.reshape(*self.taps, inputs, outputs)

    @property
    def _is_tiling(self) -> bool:
        """Whether the windows lie side by side, as in a patch embedding."""
        return tuple(self.stride) == tuple(self.taps) and max(self.dilation) == 1

    def _prefers_windows(self, inputs: int, output: Ints) -> bool:
        """Whether to bring the input into the kernel's order. The other forms transpose the kernel at each run instead.

        Reordering pays when the windows are smaller than the kernel, or are tiles that the other forms are slow on.
        """
        count = math.prod(self.taps)
        few = math.prod(output[:-1]) < output[-1]
        if self._is_tiling:
            return self.groups == 1 and (few or count > _MAX_TAPS or inputs < _MIN_DEPTH)
        return self.groups == 1 and few and count <= _MAX_TAPS

    def _output_space(self, x: Array) -> list[int]:
        axes = zip(_space(x), self.padding, self.taps, self.dilation, self.stride)
        return [(size + sum(edges) - (taps - 1) * gap - 1) // stride + 1 for size, edges, taps, gap, stride in axes]

    def _windows(self, x: Array) -> Array:
        """A row for each position of the output, in the order of `_filters`."""
        if self._is_tiling:
            split = list(zip(self._output_space(x), self.taps))
            x = _pad(x, self.padding)[:, *(slice(positions * taps) for positions, taps in split)]
            x = x.reshape(len(x), *itertools.chain(*split), x.shape[-1])
            windows = jnp.moveaxis(x, range(2, x.ndim, 2), range(-len(split), 0))
        else:
            # Stacking on the last axis would copy one element at a time.
            windows = jnp.stack(self._shifted(x), -2).swapaxes(-1, -2)
        return windows.reshape(-1, x.shape[-1] * math.prod(self.taps))

    def _shifted(self, x: Array) -> list[Array]:
        """What each tap sees of the input, at every position of the output."""
        x = _pad(x, self.padding)
        axes = [
            [(tap * dilation, size - (taps - 1 - tap) * dilation) for tap in range(taps)]
            for size, taps, dilation in zip(_space(x), self.taps, self.dilation)
        ]
        corners = (zip((0, len(x)), *bounds, (0, x.shape[-1])) for bounds in itertools.product(*axes))
        return [lax.slice(x, start, stop, (1, *self.stride, 1)) for start, stop in corners]

    def _patches(self, x: Array) -> Array:
        return jnp.concatenate(self._shifted(x), -1)

    def _phase(self, y: Array, swapped: Array, phase: Ints, steps: Ints) -> Array:
        """The inputs at `phase + stride * n`, for `n` below `steps`."""
        skipped, first = zip(*(divmod(at + low, s) for at, (low, _), s in zip(phase, self.padding, self.stride)))
        # A step over a single tap changes nothing, but would keep XLA from cancelling the kernel's transposes.
        axes = zip(first, self.stride, self.taps)
        kernel = swapped[*(slice(tap, None, stride if count > 1 else 1) for tap, stride, count in axes)]
        if kernel.size == 0:
            return jnp.zeros((y.shape[0], *steps, kernel.shape[-1]), y.dtype)
        taps = kernel.shape[:-2]
        padding = [
            ((count - 1) * dilation - skip, wanted + skip - size)
            for count, dilation, skip, wanted, size in zip(taps, self.dilation, skipped, steps, _space(y))
        ]
        plain = replace(self, taps=taps, stride=[1] * len(taps), padding=padding)
        return plain.output(y, lax.rev(kernel, range(len(taps))))
