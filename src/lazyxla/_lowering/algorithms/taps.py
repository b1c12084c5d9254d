"""Linear maps along one axis in which each output reads a few inputs, its taps, as pooling and resampling do."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

#: A NumPy constant, or an array that the program computes because a size is symbolic.
Table = np.ndarray | Array

#: Up to this many taps are written out one by one, which XLA fuses into one loop. More are reduced.
_MAX_UNROLLED = 8


def broadcast_along(values: Table, axis: int) -> Table:
    """`values` with trailing dimensions of 1, so that its last dimension broadcasts along the negative `axis`."""
    return values.reshape(*values.shape, *[1] * (-axis - 1))


def slice_or_take(x: Array, index: Table, axis: int) -> Array:
    """`jnp.take`, as a slice if the positions are evenly spaced. A vector of positions must be a constant."""
    if index.ndim == 1:
        step = int(index[1] - index[0]) if len(index) > 1 else 1
        if step > 0 and (np.diff(index) == step).all():
            return lax.slice_in_dim(x, int(index[0]), int(index[-1]) + 1, step, axis % x.ndim)
    return jnp.take(x, index.astype(np.int32), axis, mode="clip")


@dataclass(frozen=True)
class Taps:
    """A constant sparse matrix: output `i` is the sum of `weight[i, k] * input[index[i, k]]` where `used[i, k]`.

    A dense product would spread a NaN or an infinity over every output.
    """

    inputs: int
    index: Table
    weight: Table
    used: Table

    @classmethod
    def spans(cls, inputs: int, start: Table, stop: Table) -> "Taps":
        """Taps that add up the inputs from each `start` to its `stop`. Unused taps repeat the span's last position."""
        index = start[:, None] + np.arange(int((stop - start).max()))
        return cls(inputs, np.minimum(index, stop[:, None] - 1), np.ones(index.shape), index < stop[:, None])

    def transposed(self) -> "Taps":
        """The map for the gradient, which is then a gather too and needs no scatter."""
        rows, columns = np.nonzero(self.used)[0], self.index[self.used]
        order = np.argsort(columns, kind="stable")
        counts = np.bincount(columns, minlength=self.inputs)
        used = np.arange(max(counts.max(), 1)) < counts[:, None]
        index, weight = np.zeros(used.shape, np.int64), np.ones(used.shape, self.weight.dtype)
        index[used], weight[used] = rows[order], self.weight[self.used][order]
        return Taps(len(self.index), index, weight, used)

    def apply(self, x: Array, axis: int) -> Array:
        """Maps the negative `axis` of `x`."""

        def terms(tap: int | slice) -> Array:
            result = slice_or_take(x, self.index[:, tap], axis)
            if (self.weight != 1).any():
                result *= broadcast_along(self.weight[:, tap].astype(x.dtype), axis)
            return result if self.used[:, tap].all() else jnp.where(broadcast_along(self.used[:, tap], axis), result, 0)

        (outputs, width), flat = self.index.shape, self.index.ravel()
        plain = self.used.all() and (self.weight == 1).all()
        if plain and width == 1 and np.array_equal(flat, np.arange(self.inputs).repeat(outputs // self.inputs)):
            return jnp.repeat(x, outputs // self.inputs, axis)
        if width <= _MAX_UNROLLED:
            return sum(map(terms, range(1, width)), terms(0))
        if plain and np.array_equal(flat, np.arange(self.inputs)):
            return x.reshape(*x.shape[:axis], outputs, width, *x.shape[axis:][1:]).sum(axis)
        return terms(slice(None)).sum(axis)


def apply_per_axis(x: Array, taps: Sequence[Taps]) -> Array:
    """Maps each of the trailing axes of `x` by its own taps. The last axis comes first, as in PyTorch."""
    for axis in range(-1, -len(taps) - 1, -1):
        x = taps[axis].apply(x, axis)
    return x


@dataclass(frozen=True)
class TracedTaps(Taps):
    """Taps along an axis whose size is symbolic, so that the program works out their positions and weights itself."""

    is_transposed: bool = False

    @classmethod
    def bounded_spans(cls, inputs: int, start: Table, stop: Table, width: int) -> "TracedTaps":
        """As `Taps.spans`, where no span is longer than `width`."""
        index = start[:, None] + jnp.arange(width)
        return cls(inputs, jnp.minimum(index, stop[:, None] - 1), jnp.ones(index.shape), index < stop[:, None])

    def identity_if(self, condition: Table) -> "TracedTaps":
        """These taps, or taps that copy the input if `condition` holds when the program runs."""
        own, first = jnp.arange(self.index.shape[0])[:, None], jnp.arange(self.index.shape[1]) == 0
        index, weight = jnp.where(condition, own, self.index), jnp.where(condition, 1, self.weight)
        return TracedTaps(self.inputs, index, weight, jnp.where(condition, first, self.used))

    def transposed(self) -> "TracedTaps":
        return replace(self, is_transposed=not self.is_transposed)

    def apply(self, x: Array, axis: int) -> Array:
        if self.is_transposed:
            zeros = jnp.zeros((*x.shape[:axis], self.inputs, *x.shape[axis:][1:]), x.dtype)
            return jax.vjp(lambda x: self.transposed().apply(x, axis), zeros)[1](x)[0]
        terms = jnp.take(x, self.index, axis, mode="clip") * broadcast_along(self.weight.astype(x.dtype), axis)
        return jnp.where(broadcast_along(self.used, axis), terms, 0).sum(axis, x.dtype)
