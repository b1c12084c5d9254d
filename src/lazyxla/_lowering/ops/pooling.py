"""Maximum and average pooling over sliding, adaptive and fractional windows, and unpooling."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, ShapeDtypeStruct, lax
from jax.typing import ArrayLike, DTypeLike

from lazyxla._lowering.algorithms import sliding
from lazyxla._lowering.algorithms.sliding import Slide, Slides
from lazyxla._lowering.algorithms.taps import Table, Taps, TracedTaps, apply_per_axis, broadcast_along, slice_or_take
from lazyxla._lowering.axes import Ints, as_rows, channels_last, is_symbolic, per_axis, position_dtype, surely_at_most
from lazyxla._lowering.channel_order import channels_first
from lazyxla._lowering.context import Context
from lazyxla._lowering.dtypes import cast, is_float, opmath, widen
from lazyxla._lowering.fusion import unfused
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


def _sliding(
    rank: int, x: Shaped, y: Shaped, size: Ints, stride: Ints, padding: Ints, dilation: Ints = (1,)
) -> list[Slide]:
    options = (per_axis(values, rank) for values in (size, stride or size, padding, dilation))
    return [Slide(*axis) for axis in zip(x.shape[-rank:], y.shape[-rank:], *options)]


def _counts(slide: Slide, include_padding: bool) -> Table:
    """How many elements each window covers."""
    margin, xp = slide.padding if include_padding else 0, jnp if is_symbolic(slide.inputs) else np
    start = xp.arange(slide.windows) * slide.stride - slide.padding
    return xp.minimum(start + slide.taps, slide.inputs + margin) - xp.maximum(start, -margin)


def _reduce_window(operands: Operands, identity: object, combine: Callable[..., Operands], windows: Slides) -> Operands:
    slides = [*[Slide(1, 1)] * (jax.tree.leaves(operands)[0].ndim - len(windows)), *windows]
    # This padding gives exactly PyTorch's number of windows, whichever way that number was rounded.
    widths = [(s.padding, s.extent - s.inputs - s.padding, 0) for s in slides]
    if is_symbolic(*(window.inputs for window in windows)):
        # With no element to spare, JAX can tell that the number of windows is PyTorch's.
        operands = jax.tree.map(lambda x, fill: lax.pad(x, fill, widths), operands, identity)
        widths = [(0, 0, 0)] * len(widths)
    edges = [(before, max(after, 0)) for before, after, _ in widths]
    size, stride, dilation = zip(*((s.taps, s.stride, s.dilation) for s in slides))
    return lax.reduce_window(operands, identity, combine, size, stride, edges, window_dilation=dilation)


def _is_unrolled(ctx: Context, x: Shaped, windows: Slides) -> bool:
    """Whether to write out each tap, in a loop along the channels. XLA:CPU does not vectorise a window reduction."""
    return ctx.platform == "cpu" and not is_symbolic(*x.shape) and sliding.tap_count(windows) <= _MAX_UNROLLED_WINDOW


def _as_image(x: Array, rank: int) -> Array:
    """`x` with a batch, and with its channels last."""
    return channels_last(x if x.ndim > rank + 1 else x[None])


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


def _divisors(windows: Slides, count_include_pad: bool, divisor: int | None, dtype: DTypeLike) -> Array:
    return _volumes([np.array([divisor])] if divisor else [_counts(w, count_include_pad) for w in windows], dtype)


def _divided(x: Array, divisors: Array) -> Array:
    return lax.div(x, jnp.broadcast_to(divisors, x.shape))


def _window_sums(x: Array, windows: Slides) -> Array:
    return _reduce_window(x, np.zeros((), x.dtype), lax.add, windows)


def _averages_unrolled(ctx: Context, x: Shaped, windows: Slides) -> bool:
    return _is_unrolled(ctx, x, windows) and x.shape[-len(windows) - 1] >= sliding.FEW_CHANNELS


@_pooling("avg_pool{}d")
def avg_pool(rank: int, ctx: Context, x: Array, *options: Any) -> Array:
    size, stride, padding, _ceil_mode, count_include_pad, divisor = options
    windows = _sliding(rank, x, ctx.out, size, stride, padding)
    divisors = _divisors(windows, count_include_pad, divisor, opmath(x.dtype))
    if not _averages_unrolled(ctx, x, windows):
        return _divided(_window_sums(widen(x), windows), divisors)

    def means(image: Array) -> Array:
        sums = sliding.total(sliding.seen_by(tap, image, windows) for tap in sliding.all_taps(windows))
        return _divided(sums, divisors[..., None])

    y = unfused(ctx, means, sliding.padded(widen(_as_image(x, rank)), windows))
    return channels_first(ctx, y, x.dtype).reshape(ctx.out.shape)


@_pooling("avg_pool{}d_backward", like=("self",))
def avg_pool_backward(rank: int, ctx: Context, grad: Array, x: ShapeDtypeStruct, *options: Any) -> Array:
    size, stride, padding, _ceil_mode, count_include_pad, divisor = options
    windows = _sliding(rank, x, grad, size, stride, padding)
    divisors = _divisors(windows, count_include_pad, divisor, opmath(grad.dtype))
    if not _averages_unrolled(ctx, x, windows):
        spread = jax.linear_transpose(lambda x: _window_sums(x, windows), ShapeDtypeStruct(x.shape, divisors.dtype))
        return spread(_divided(widen(grad), divisors))[0]
    shares = _divided(widen(_as_image(grad, rank)), divisors[..., None])
    grad_x = unfused(ctx, lambda shares: sliding.added_by_tap(lambda _: shares, windows), shares, x.size)
    return channels_first(ctx, grad_x, x.dtype).reshape(x.shape)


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
    if not _is_unrolled(ctx, x, windows):
        return _reduce_window(candidates, _least(x.dtype), _greater, windows)
    image = widen(_as_image(x, rank))
    image = sliding.padded(image, windows, _least(image.dtype)[0])
    maxima = unfused(ctx, lambda image: _unrolled_maxima(image, windows), image)
    values, indices = (
        jnp.moveaxis(cast(part, out.dtype), -1, 1).reshape(out.shape) for part, out in zip(maxima, ctx.outs)
    )
    return values, indices


def _unrolled_maxima(image: Array, windows: Slides) -> Located:
    """The maxima of an image that is padded with the least value. As in `_greater`, but taps come in their order."""
    shape = (len(image), *(window.windows for window in windows), image.shape[-1])
    corner = position = jnp.zeros(shape, jnp.int32)
    for axis, window in enumerate(windows, 1):
        start = lax.broadcasted_iota(jnp.int32, shape, axis) * window.stride - window.padding
        corner = corner * window.inputs + start
        # The padding never wins, so a window of least values keeps its first real position.
        position = position * window.inputs + jnp.where(start < 0, start % window.dilation, start)
    maximum = jnp.full(shape, _least(image.dtype)[0])
    for tap in sliding.all_taps(windows):
        offset = 0
        for at, window in zip(tap, windows):
            offset = offset * window.inputs + at * window.dilation
        value = sliding.seen_by(tap, image, windows)
        wins = (value > maximum) | (value != value)
        maximum, position = lax.select(wins, value, maximum), lax.select(wins, corner + offset, position)
    return maximum, position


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
    dtype = position_dtype(x.size)
    # The cast comes first, so that XLA cancels it against the forward pass's cast to int64.
    grad, indices = channels_last(widen(grad), axis), channels_last(rest[-1].astype(dtype), axis)
    batch, space, channels = x.shape[:axis], x.shape[-rank:], x.shape[axis]
    # One flat index for each element: building pairs of plane and position costs more than the scatter does.
    starts = jnp.arange(math.prod(batch), dtype=dtype).reshape(*batch, *[1] * (rank + 1)) * math.prod(space)
    flat = (starts + indices) * channels + jnp.arange(channels, dtype=dtype)
    result = jnp.zeros(x.size, grad.dtype).at[flat.ravel()].add(grad.ravel(), wrap_negative_indices=False)
    return channels_first(ctx, result.reshape(*batch, *space, channels), x.dtype, axis)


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
