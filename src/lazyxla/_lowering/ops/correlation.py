"""The three bilinear maps of a convolution, between its input, its kernel and its output.

Channels come last: an input is `[batch, *space, channels]` and a kernel `[*taps, inputs / groups, outputs]`.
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

from lazyxla._lowering.dtypes import is_inexact

Ints = Sequence[int]
Edges = Sequence[tuple[int, int]]

#: The most taps, and the most phases of a stride, that are written out one by one.
_MAX_TAPS, _MAX_PHASES = 64, 16
#: XLA:CPU's convolution vectorises over channels, and wants this many. In a kernel's gradient they are the batch.
_MIN_DEPTH = 4


def _pad(x: Array, edges: Edges) -> Array:
    """Pads the spatial axes with zeros. A negative width crops."""
    return lax.pad(x, np.zeros((), x.dtype), [(0, 0, 0), *((low, high, 0) for low, high in edges), (0, 0, 0)])


def _space(x: Array) -> tuple[int, ...]:
    return x.shape[1:-1]


def _rows(x: Array) -> Array:
    return x.reshape(-1, x.shape[-1])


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
        x = ShapeDtypeStruct((len(y), *space, kernel.shape[-2] * self.groups), y.dtype)
        return jax.linear_transpose(lambda x: Correlation.output(self, x, kernel), x)(y)[0]

    def kernel(self, x: Array, y: Array) -> Array:
        kernel = ShapeDtypeStruct((*self.taps, x.shape[-1] // self.groups, y.shape[-1]), y.dtype)
        return jax.linear_transpose(lambda kernel: Correlation.output(self, x, kernel), kernel)(y)[0]


class MatrixCorrelation(Correlation):
    """Sums and matrix products of shifted inputs, for the convolutions that XLA:CPU runs badly.

    Its kernels are good for dense float32 work only. They take tens to hundreds of times too long on a depthwise
    convolution or on the gradient of a grouped kernel, and they multiply all the zeros between a stride's steps.
    """

    def output(self, x: Array, kernel: Array) -> Array:
        count, (inputs, outputs) = math.prod(self.taps), kernel.shape[-2:]
        if count > _MAX_TAPS:
            return super().output(x, kernel)
        if inputs == 1 and self.groups > 1:
            shifted = self._shifted(jnp.repeat(x, outputs // self.groups, -1))
            return functools.reduce(operator.add, map(operator.mul, shifted, kernel.reshape(count, outputs)))
        if count > 1 and x.dtype == jnp.float32:
            return super().output(x, kernel)
        patches = self._patches(x)
        if self.groups == 1:
            y = _rows(patches) @ _rows(kernel)
        else:
            grouped = patches.reshape(-1, count, self.groups, inputs)
            y = jnp.einsum("ptgi,tigo->pgo", grouped, kernel.reshape(count, inputs, self.groups, -1))
        return y.reshape(*patches.shape[:-1], outputs)

    def input(self, y: Array, kernel: Array, space: Ints) -> Array:
        """Inputs a stride apart meet the same taps, so each such phase is a plain convolution of the output."""
        swapped = kernel.reshape(*kernel.shape[:-1], self.groups, -1).swapaxes(-1, -3)
        swapped = swapped.reshape(*self.taps, -1, self.groups * kernel.shape[-2])
        dilated = any(stride > 1 and dilation > 1 for stride, dilation in zip(self.stride, self.dilation))
        if dilated or swapped.shape[-1] < _MIN_DEPTH or math.prod(self.stride) > _MAX_PHASES:
            if is_inexact(y.dtype):
                return super().input(y, kernel, space)
            # JAX does not transpose integer functions. With the zeros written out there is a single phase.
            spread = lax.pad(y, y.dtype.type(0), [(0, 0, stride - 1) for stride in (1, *self.stride, 1)])
            return replace(self, stride=[1] * len(space))._phase(spread, swapped, [0] * len(space), space)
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
        if count > _MAX_TAPS:
            return super().kernel(x, y)
        if inputs == 1 and self.groups > 1:
            shifted = self._shifted(jnp.repeat(x, outputs // self.groups, -1))
            result = jnp.stack([(part * y).sum(tuple(range(y.ndim - 1))) for part in shifted])
        elif self.groups > 1:
            grouped = self._patches(x).reshape(-1, count, self.groups, inputs)
            result = jnp.einsum("pgo,ptgi->tigo", y.reshape(-1, self.groups, outputs // self.groups), grouped)
        elif count > 1 and x.dtype == jnp.float32 and len(x) >= _MIN_DEPTH:
            return super().kernel(x, y)
        else:
            result = (_rows(y).T @ _rows(self._patches(x))).T
        return result.reshape(*self.taps, inputs, outputs)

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
        kernel = swapped[*(slice(tap, None, stride) for tap, stride in zip(first, self.stride))]
        if kernel.size == 0:
            return jnp.zeros((len(y), *steps, kernel.shape[-1]), y.dtype)
        taps = kernel.shape[:-2]
        padding = [
            ((count - 1) * dilation - skip, wanted + skip - size)
            for count, dilation, skip, wanted, size in zip(taps, self.dilation, skipped, steps, _space(y))
        ]
        plain = replace(self, taps=taps, stride=[1] * len(taps), padding=padding)
        return plain.output(y, lax.rev(kernel, range(len(taps))))
