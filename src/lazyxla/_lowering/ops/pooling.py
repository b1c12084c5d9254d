"""Maximum and average pooling over sliding, adaptive and fractional windows, and unpooling."""

import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, ShapeDtypeStruct, lax
from jax.core import max_dim
from jax.typing import ArrayLike, DTypeLike

from lazyxla._lowering.algorithms.taps import Table, Taps, TracedTaps, apply_per_axis, broadcast_along, slice_or_take
from lazyxla._lowering.axes import Ints, as_rows, channels_last, is_symbolic, per_axis, position_dtype, surely_at_most
from lazyxla._lowering.context import Context
from lazyxla._lowering.dtypes import is_float, widen
from lazyxla._lowering.registry import Function, Unsupported, lowering

#: Values, and their positions in the flattened spatial dimensions of the input.
Located = tuple[Array, Array]
Shaped = Array | ShapeDtypeStruct
Operands = TypeVar("Operands", Array, Located)

#: The position of the padding, which loses every tie.
_NOWHERE = np.iinfo(np.int32).max
_MAX_UNROLLED_WINDOW = 27


def _pooling(*names: str, like: tuple[str, ...] = ()) -> Callable[[Function], Function]:
    """Registers a lowering under each name with 2 and 3 for `{}`. The lowering gets that rank before its context."""

    def register(function: Function) -> Function:
        for rank in (2, 3):
            lowering(*(name.format(rank) for name in names), like=like)(functools.partial(function, rank))
        return function

    return register


@dataclass(frozen=True)
class _Sliding:
    """A sliding window along one axis."""

    inputs: int
    outputs: int
    size: int
    stride: int
    padding: int
    dilation: int

    @property
    def extent(self) -> int:
        return (self.outputs - 1) * self.stride + (self.size - 1) * self.dilation + 1

    @property
    def edges(self) -> tuple[int, int]:
        """The padding that gives exactly `outputs` windows, whichever way their number was rounded."""
        return self.padding, max_dim(self.extent - self.inputs - self.padding, 0)

    def counts(self, include_padding: bool) -> Table:
        """How many elements each window covers."""
        margin, xp = self.padding if include_padding else 0, jnp if is_symbolic(self.inputs) else np
        start = xp.arange(self.outputs) * self.stride - self.padding
        return xp.minimum(start + self.size, self.inputs + margin) - xp.maximum(start, -margin)


def _sliding(
    rank: int, x: Shaped, y: Shaped, size: Ints, stride: Ints, padding: Ints, dilation: Ints = (1,)
) -> list[_Sliding]:
    options = (per_axis(values, rank) for values in (size, stride or size, padding, dilation))
    return [_Sliding(*axis) for axis in zip(x.shape[-rank:], y.shape[-rank:], *options)]


def _reduce_window(
    operands: Operands, identity: object, combine: Callable[..., Operands], windows: list[_Sliding]
) -> Operands:
    leading = [_Sliding(1, 1, 1, 1, 0, 1)] * (jax.tree.leaves(operands)[0].ndim - len(windows))
    size, stride, edges, dilation = zip(*((w.size, w.stride, w.edges, w.dilation) for w in leading + windows))
    if is_symbolic(*(window.inputs for window in windows)):
        # With no element to spare, JAX can tell that the number of windows is PyTorch's.
        widths = [(w.padding, w.extent - w.inputs - w.padding, 0) for w in leading + windows]
        operands = jax.tree.map(lambda x, fill: lax.pad(x, fill, widths), operands, identity)
        edges = ((0, 0),) * len(widths)
    return lax.reduce_window(operands, identity, combine, size, stride, edges, window_dilation=dilation)


def _shifted(x: Array, fill: ArrayLike, windows: list[_Sliding]) -> list[Array]:
    """The same element of every window, for each element of a window. Channels come last."""
    batch = x.ndim - len(windows) - 1
    parts = [lax.pad(x, fill, [*[(0, 0, 0)] * batch, *((*window.edges, 0) for window in windows), (0, 0, 0)])]
    for axis, window in enumerate(windows, batch):
        starts = np.arange(window.outputs) * window.stride
        parts = [
            slice_or_take(part, starts + tap * window.dilation, axis) for part in parts for tap in range(window.size)
        ]
    return parts


def _adaptive(rank: int, x: Shaped, y: Shaped) -> list[Taps]:
    def spans(inputs: int, outputs: int) -> Taps:
        if is_symbolic(inputs, outputs):
            scaled, count = jnp.arange(outputs + 1) * inputs, jnp.asarray(outputs)
            width = inputs // outputs + 2
            return TracedTaps.bounded_spans(inputs, scaled[:-1] // count, -(-scaled[1:] // count), width)
        edges = np.arange(outputs + 1) * inputs
        return Taps.spans(inputs, edges[:-1] // outputs, -(-edges[1:] // outputs))

    return list(map(spans, x.shape[-rank:], y.shape[-rank:]))


def _volumes(counts: Sequence[Table], dtype: DTypeLike) -> Array:
    """The number of elements in each window, from their numbers along each axis."""
    # A count that is the same for all windows stays one number.
    factors = (n[:1] if isinstance(n, np.ndarray) and (n == n[0]).all() else n for n in counts)
    return jnp.asarray(math.prod(broadcast_along(n, axis) for axis, n in enumerate(factors, -len(counts))), dtype)


# Averages


def _average(total: Array, windows: list[_Sliding], count_include_pad: bool, divisor: int | None) -> Array:
    counts = [np.array([divisor])] if divisor else [window.counts(count_include_pad) for window in windows]
    return lax.div(total, jnp.broadcast_to(_volumes(counts, total.dtype), total.shape))


def _window_sums(x: Array, windows: list[_Sliding]) -> Array:
    return _reduce_window(x, np.zeros((), x.dtype), lax.add, windows)


@_pooling("avg_pool{}d")
def avg_pool(rank: int, ctx: Context, x: Array, *options: Any) -> Array:
    size, stride, padding, _ceil_mode, count_include_pad, divisor = options
    windows = _sliding(rank, x, ctx.out, size, stride, padding)
    return _average(_window_sums(widen(x), windows), windows, count_include_pad, divisor)


@_pooling("avg_pool{}d_backward", like=("self",))
def avg_pool_backward(rank: int, ctx: Context, grad: Array, x: ShapeDtypeStruct, *options: Any) -> Array:
    size, stride, padding, _ceil_mode, count_include_pad, divisor = options
    windows = _sliding(rank, x, grad, size, stride, padding)
    shares = _average(widen(grad), windows, count_include_pad, divisor)
    spread = jax.linear_transpose(lambda x: _window_sums(x, windows), ShapeDtypeStruct(x.shape, shares.dtype))
    return spread(shares)[0]


@_pooling("_adaptive_avg_pool{}d")
def adaptive_avg_pool(rank: int, ctx: Context, x: Array, output_size: Ints) -> Array:
    windows = _adaptive(rank, x, ctx.out)
    total = apply_per_axis(widen(x), windows)
    return total / _volumes([window.used.sum(1) for window in windows], total.dtype)


@_pooling("_adaptive_avg_pool{}d_backward", like=("self",))
def adaptive_avg_pool_backward(rank: int, ctx: Context, grad: Array, x: ShapeDtypeStruct) -> Array:
    if grad.size == 0:
        return jnp.zeros_like(x)
    grad, windows = widen(grad), _adaptive(rank, x, grad)
    shares = grad / _volumes([window.used.sum(1) for window in windows], grad.dtype)
    return apply_per_axis(shares, [window.transposed() for window in windows])


# Maxima


def _with_positions(rank: int, x: Array) -> Located:
    space = x.shape[-rank:]
    if surely_at_most(_NOWHERE, math.prod(space)):
        raise Unsupported("positions are tracked in 32 bits")
    return x, jnp.broadcast_to(jnp.arange(math.prod(space), dtype=jnp.int32).reshape(space), x.shape)


def _least(dtype: DTypeLike) -> tuple[ArrayLike, ArrayLike]:
    """The value and position that lose to every other in `_greater`."""
    return np.array(-np.inf if is_float(dtype) else jnp.iinfo(dtype).min, dtype), np.int32(_NOWHERE)


def _greater(one: Located, other: Located) -> Located:
    """PyTorch keeps the first of equal maxima, and the last NaN."""
    (a, i), (b, j) = one, other
    wins = (b > a) | ((b == a) & (j < i)) | (jnp.isnan(b) & (~jnp.isnan(a) | (j > i)))
    return lax.select(wins, b, a), lax.select(wins, j, i)


def _maximum(candidates: Located, axis: int) -> Located:
    values = candidates[0]
    return lax.reduce(candidates, _least(values.dtype), _greater, (axis % values.ndim,))


@_pooling("max_pool{}d_with_indices")
def max_pool(
    rank: int, ctx: Context, x: Array, size: Ints, stride: Ints, padding: Ints, dilation: Ints, ceil_mode: bool
) -> Located:
    windows = _sliding(rank, x, ctx.out, size, stride, padding, dilation)
    candidates = _with_positions(rank, x)
    if ctx.platform != "cpu" or math.prod(window.size for window in windows) > _MAX_UNROLLED_WINDOW:
        return _reduce_window(candidates, _least(x.dtype), _greater, windows)
    # XLA:CPU does not vectorise a window reduction of two operands.
    axis, fills = -rank - 1, _least(x.dtype)
    parts = (_shifted(channels_last(part, axis), fill, windows) for part, fill in zip(candidates, fills))
    values, positions = functools.reduce(_greater, zip(*parts))
    return jnp.moveaxis(values, -1, axis), jnp.moveaxis(positions, -1, axis)


@_pooling("adaptive_max_pool{}d")
def adaptive_max_pool(rank: int, ctx: Context, x: Array, output_size: Ints) -> Located:
    return maxima_of_windows(x, _adaptive(rank, x, ctx.out))


def maxima_of_windows(x: Array, windows: Sequence[Taps]) -> Located:
    """The maxima over these windows along the last axes, and their positions."""
    values, positions = _with_positions(len(windows), x)
    for axis, window in enumerate(windows, -len(windows)):
        candidates = slice_or_take(values, window.index, axis), slice_or_take(positions, window.index, axis)
        values, positions = _maximum(candidates, axis)
    return values, positions


def _fractional_starts(samples: Array, inputs: int, outputs: int, size: int) -> Array:
    """Where each plane's windows begin along one axis. Each step is rounded to the samples' type, as on the CPU."""
    info = jnp.finfo(samples.dtype)

    def rounded(value: Array) -> Array:
        return lax.reduce_precision(value, info.nexp, info.nmant)

    step = widen(np.array(inputs - size, samples.dtype) / np.array(max(outputs - 1, 1), samples.dtype))
    offsets = rounded(jnp.arange(outputs, dtype=step.dtype)) + widen(samples)[:, None]
    starts = rounded(rounded(offsets) * step).astype(jnp.int32)
    return jnp.where(np.arange(outputs) < outputs - 1, starts - starts[:, :1], inputs - size)


@_pooling("fractional_max_pool{}d")
def fractional_max_pool(rank: int, ctx: Context, x: Array, size: Ints, output_size: Ints, samples: Array) -> Located:
    values, positions = _with_positions(rank, x.reshape(-1, *x.shape[-rank:]))
    samples = samples.reshape(-1, rank)[: values.shape[0]]
    if rank == 2:  # Width comes first in two dimensions, and last in three.
        samples = samples[:, ::-1]
    for axis in range(-rank, 0):
        starts = _fractional_starts(samples[:, axis], x.shape[axis], ctx.out.shape[axis], size[axis])
        index = starts[..., None] + jnp.arange(size[axis], dtype=jnp.int32)
        windows = jax.vmap(functools.partial(jnp.take, axis=axis, mode="clip"))
        values, positions = _maximum((windows(values, index), windows(positions, index)), axis)
    return values.reshape(ctx.out.shape), positions.reshape(ctx.out.shape)


@_pooling(
    "max_pool{}d_with_indices_backward",
    "adaptive_max_pool{}d_backward",
    "fractional_max_pool{}d_backward",
    like=("self",),
)
def max_pool_backward(rank: int, ctx: Context, grad: Array, x: ShapeDtypeStruct, *rest: Any) -> Array:
    """The schemas differ, but each ends in the positions of the maxima, and needs none of its other options."""
    axis = -rank - 1
    grad, indices = channels_last(widen(grad), axis), channels_last(rest[-1], axis)
    batch, space, channels = x.shape[:axis], x.shape[-rank:], x.shape[axis]
    # One flat index for each element: building pairs of plane and position costs more than the scatter does.
    dtype = position_dtype(x.size)
    starts = jnp.arange(math.prod(batch), dtype=dtype).reshape(*batch, *[1] * (rank + 1)) * math.prod(space)
    flat = (starts + indices.astype(dtype)) * channels + jnp.arange(channels, dtype=dtype)
    result = jnp.zeros(x.size, grad.dtype).at[flat.ravel()].add(grad.ravel(), wrap_negative_indices=False)
    return jnp.moveaxis(result.reshape(*batch, *space, channels), -1, axis)


@_pooling("max_unpool{}d")
def max_unpool(rank: int, ctx: Context, x: Array, indices: Array, *sizes: Ints) -> Array:
    check_unpooling(rank, ctx, indices, math.prod(ctx.out.shape[-rank:]))
    return unpooled(rank, ctx, x, indices)


def check_unpooling(rank: int, ctx: Context, indices: Array, volume: int | Array) -> None:
    message = f"max_unpool{rank}d: found an invalid max index: {{value}} (output planes have {{size}} elements)"
    ctx.check((indices < 0) | (indices >= volume), indices, RuntimeError, message, volume)


def unpooled(rank: int, ctx: Context, x: Array, indices: Array) -> Array:
    """The elements of each plane at their indices among zeros. An index past the end is skipped."""
    volume = math.prod(ctx.out.shape[-rank:])

    def unpool(values: Array, at: Array) -> Array:
        # Overlapping windows repeat an index. The last one wins, which a plain scatter does not promise.
        source = jnp.full(volume, -1).at[at].max(jnp.arange(at.size))
        return jnp.where(source < 0, 0, values[source])

    return jax.vmap(unpool)(as_rows(x, rank), as_rows(indices, rank)).reshape(ctx.out.shape)
