"""Pooling. Past its real size an image must look as if it had ended."""

import functools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from lazyxla._lowering.algorithms.taps import TracedTaps, apply_per_axis, broadcast_along
from lazyxla._lowering.axes import per_axis
from lazyxla._lowering.dtypes import cast, widen
from lazyxla._lowering.ops import (
    pooling,
)
from lazyxla._lowering.padding.call import PaddedCall
from lazyxla._lowering.padding.moving import among_real, in_buffer
from lazyxla._lowering.padding.table import padding_rule
from lazyxla._lowering.padding.values import (
    Dim,
    Padded,
    bound,
    bounds,
    count,
    fitted,
    is_dynamic,
    line,
    lowest,
    real,
    require_fixed,
)
from lazyxla._lowering.registry import Unsupported

_RANKS = (2, 3)


def _in_each_rank(*names: str) -> list[str]:
    return [name.format(rank) for name in names for rank in _RANKS]


def _rank(call: PaddedCall) -> int:
    return next(rank for rank in _RANKS if f"{rank}d" in call.name)


#: A window that changes is most often the whole of a sequence, as in `max_pool1d(x, x.shape[-1])`.
_WINDOW = ("kernel_size", "stride")


class _Sliding(NamedTuple):
    """The window along one pooled axis, which is negative."""

    axis: int
    size: Dim
    stride: Dim
    padding: int
    dilation: int


def _sliding(call: PaddedCall) -> list[_Sliding]:
    rank = _rank(call)
    options = call["kernel_size"], call["stride"] or call["kernel_size"], call["padding"], call.get("dilation") or (1,)
    return list(map(_Sliding, range(-rank, 0), *(per_axis(values, rank) for values in options)))


def _has_fixed_window(call: PaddedCall) -> bool:
    return not is_dynamic(*call["kernel_size"], *call["stride"])


def _pooled_shape(call: PaddedCall, pooled: Padded) -> list[int]:
    """A shape with a window for each place in the input's buffer that could have one."""
    x, shape = call["self"], list(pooled.array.shape)
    for axis, size, stride, padding, dilation in _sliding(call):
        if is_dynamic(x.shape[axis]):
            slack = x.array.shape[axis] + 2 * padding - dilation * (bound(size) - 1) - 1
            shape[axis] = (slack + (bound(stride) - 1 if call["ceil_mode"] else 0)) // bound(stride) + 1
    return shape


def _spans(call: PaddedCall, pooled: Padded) -> list[TracedTaps]:
    """The real elements of each window along each axis, for windows whose size is known only at run time."""
    spans = []
    for axis, size, stride, padding, dilation in _sliding(call):
        if dilation != 1:
            raise Unsupported("a dilated window cannot change")
        inputs, start = call["self"].shape[axis], line(pooled.array.shape[axis]) * real(stride) - padding
        widest = size if isinstance(size, int) else bound(inputs)
        stop = jnp.minimum(start + real(size), real(inputs))
        spans.append(TracedTaps.bounded_spans(bound(inputs), jnp.maximum(start, 0), stop, widest))
    return spans


def _with_real_places(call: PaddedCall, values: Array, places: Array) -> tuple[Array, ...]:
    x, rank = call["self"], _rank(call)
    return call.as_results(values, among_real(places, x.shape[-rank:], x.array.shape[-rank:]))


@padding_rule(*_in_each_rank("max_pool{}d_with_indices"), varying=_WINDOW)
def max_pool(call: PaddedCall) -> tuple[Array, ...]:
    x = call["self"]
    if not _has_fixed_window(call):
        return _with_real_places(call, *pooling.maxima_of_windows(x.array, _spans(call, call.out)))
    shape, x = _pooled_shape(call, call.out), x.masked(lowest(x.dtype), range(-_rank(call), 0))
    return _with_real_places(call, *call.with_shapes(shape, shape).run(self=x))


@padding_rule(*_in_each_rank("max_pool{}d_with_indices_backward"), varying=_WINDOW)
@padding_rule(*_in_each_rank("adaptive_max_pool{}d_backward"))
@padding_rule(*_in_each_rank("fractional_max_pool{}d_backward"), varying=("output_size",))
def max_pool_backward(call: PaddedCall) -> Array:
    places = in_buffer(cast(call["indices"].masked(0).array, jnp.int32), call.out.shape[-_rank(call) :])
    return call.masked(0, "grad_output").run(indices=places, kernel_size=None, stride=None)


def _window_volumes(call: PaddedCall, shape: Sequence[int]) -> Array | int:
    """What each window's sum is divided by."""
    volume: Array | int = 1
    for axis, size, stride, padding, _ in _sliding(call):
        margin, start = padding if call["count_include_pad"] else 0, line(shape[axis]) * real(stride) - padding
        stop = jnp.minimum(start + real(size), real(call["self"].shape[axis]) + margin)
        volume = jnp.multiply(volume, broadcast_along(jnp.maximum(stop - jnp.maximum(start, -margin), 1), axis))
    return call["divisor_override"] or volume


def _divided(x: Array, divisor: Array | int) -> Array:
    return lax.div(x, jnp.broadcast_to(cast(divisor, x.dtype), x.shape))


@padding_rule(*_in_each_rank("avg_pool{}d"), varying=_WINDOW)
def avg_pool(call: PaddedCall) -> Array:
    if not _has_fixed_window(call):
        sums = apply_per_axis(widen(call["self"].array), _spans(call, call.out))
    elif _pools_padding(call):
        call = call.masked(0, along=range(-_rank(call), 0))
        sums = call.with_shapes(_pooled_shape(call, call.out)).run(divisor_override=1)
    else:
        return call.run()
    return fitted(_divided(sums, _window_volumes(call, sums.shape)), call.out.array.shape)


@padding_rule(*_in_each_rank("avg_pool{}d_backward"), varying=_WINDOW)
def avg_pool_backward(call: PaddedCall) -> Array:
    if _has_fixed_window(call) and not _pools_padding(call):
        return call.run()
    grad = call["grad_output"].masked(0)
    shares = _divided(widen(grad.array), _window_volumes(call, grad.array.shape))
    if not _has_fixed_window(call):
        return apply_per_axis(shares, [span.transposed() for span in _spans(call, grad)])
    return call.run(grad_output=fitted(shares, _pooled_shape(call, grad)), divisor_override=1)


def _adaptive(inputs: Dim, outputs: Dim) -> TracedTaps:
    edges, parts = cast(line(bound(outputs) + 1), jnp.int64) * real(inputs), jnp.maximum(real(outputs), 1)
    start, stop = edges[:-1] // parts, jnp.minimum(-(-edges[1:] // parts), real(inputs))
    # A padded output reads no input, and a real one at most this many.
    widest = bound(inputs) if is_dynamic(outputs) else min(bound(inputs) // bound(outputs) + 2, bound(inputs))
    return TracedTaps.bounded_spans(bound(inputs), start, stop, widest)


def _adaptive_windows(rank: int, x: Padded, pooled: Padded) -> tuple[list[TracedTaps], Array]:
    """The windows along each axis, and the number of elements in each window."""
    windows = list(map(_adaptive, x.shape[-rank:], pooled.shape[-rank:]))
    lengths = (broadcast_along(window.used.sum(1), axis) for axis, window in enumerate(windows, -rank))
    return windows, jnp.maximum(functools.reduce(jnp.multiply, lengths), 1)


def _pools_padding(call: PaddedCall) -> bool:
    return any(is_dynamic(*x.shape[-_rank(call) :]) for x in (*call.tensors(), call.out))


@padding_rule(*_in_each_rank("_adaptive_avg_pool{}d"), varying=("output_size",))
def adaptive_avg_pool(call: PaddedCall) -> Array:
    if not _pools_padding(call):
        return call.run()
    windows, volumes = _adaptive_windows(_rank(call), call["self"], call.out)
    return _divided(apply_per_axis(widen(call["self"].array), windows), volumes)


@padding_rule(*_in_each_rank("_adaptive_avg_pool{}d_backward"))
def adaptive_avg_pool_backward(call: PaddedCall) -> Array:
    if not _pools_padding(call):
        return call.run()
    windows, volumes = _adaptive_windows(_rank(call), call.out, call["grad_output"])
    shares = _divided(widen(call["grad_output"].masked(0).array), volumes)
    return apply_per_axis(shares, [window.transposed() for window in windows])


@padding_rule(*_in_each_rank("adaptive_max_pool{}d"), varying=("output_size",))
def adaptive_max_pool(call: PaddedCall) -> Any:
    if not _pools_padding(call):
        return call.run()
    windows, _ = _adaptive_windows(_rank(call), call["self"], call.out)
    return _with_real_places(call, *pooling.maxima_of_windows(call["self"].array, windows))


@padding_rule(*_in_each_rank("fractional_max_pool{}d"))
def fractional_max_pool(call: PaddedCall) -> Any:
    x, samples, rank = call["self"], call["random_samples"], _rank(call)
    require_fixed(*x.shape[-rank:])
    if samples.shape[:2] != (1, *x.shape[:-rank])[-2:]:
        raise Unsupported("it has samples for more planes than the input has")
    return call.masked(0, "random_samples").run()


@padding_rule(*_in_each_rank("max_unpool{}d"), varying=("output_size",))
def max_unpool(call: PaddedCall) -> Array:
    rank, indices = _rank(call), call["indices"]
    space = call.out.shape[-rank:]
    pooling.check_unpooling(rank, call.ctx, indices.masked(0).array, count(space))
    places = Padded(in_buffer(indices.array, space), indices.shape).masked(math.prod(bounds(space)))
    return pooling.unpooled(rank, call.ctx, call["self"].array, places.array)
