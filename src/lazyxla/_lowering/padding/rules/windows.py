"""Convolution, pooling and interpolation. Past its real size an image must look as if it had ended."""

import functools
from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
from jax import Array, lax

from lazyxla._lowering.algorithms.interpolation import MODES
from lazyxla._lowering.algorithms.taps import TracedTaps, apply_per_axis, broadcast_along
from lazyxla._lowering.axes import per_axis
from lazyxla._lowering.dtypes import cast, widen
from lazyxla._lowering.ops import pooling, resampling
from lazyxla._lowering.padding.call import PaddedCall
from lazyxla._lowering.padding.moving import among_real, in_buffer
from lazyxla._lowering.padding.table import padding_rule
from lazyxla._lowering.padding.values import Dim, Padded, bound, fitted, is_dynamic, line, lowest, real, require_fixed

_RANKS = (2, 3)


def _in_each_rank(*names: str) -> list[str]:
    return [name.format(rank) for name in names for rank in _RANKS]


def _rank(call: PaddedCall) -> int:
    return next(rank for rank in (1, *_RANKS) if f"{rank}d" in call.name)


def _convolved_shape(call: PaddedCall, real_shape: Sequence[Dim]) -> list[int]:
    """The shape that the convolution of the input's whole buffer has."""
    taps = call["weight"].array.shape[2:]
    options = (per_axis(call[name], len(taps)) for name in ("stride", "padding", "dilation", "output_padding"))
    space = []
    for size, width, stride, padding, dilation, extra in zip(call["input"].array.shape[2:], taps, *options):
        reach = dilation * (width - 1) + 1 - 2 * padding
        space.append((size - 1) * stride + reach + extra if call["transposed"] else (size - reach) // stride + 1)
    return [*map(bound, real_shape[:2]), *space]


def _require_fixed_kernel(call: PaddedCall) -> None:
    weight = call["weight"].shape
    require_fixed(*weight[2:], *((*weight, call["input"].shape[1]) if call["groups"] > 1 else ()))


@padding_rule("convolution", "_convolution")
def convolution(call: PaddedCall) -> Array:
    _require_fixed_kernel(call)
    call = call.with_each(lambda x: x.masked(0, range(1, x.ndim)), "input").with_each(lambda x: x.masked(0), "weight")
    return fitted(call.with_shapes(_convolved_shape(call, call.out.shape)).run(), call.out.array.shape)


@padding_rule("convolution_backward", varying=("bias_sizes",))
def convolution_backward(call: PaddedCall) -> Any:
    _require_fixed_kernel(call)
    grad = call["grad_output"]
    call = call.with_args(grad_output=grad.fitted(_convolved_shape(call, grad.shape)))
    return call.with_each(lambda x: x.masked(0)).run()


def _sliding(call: PaddedCall) -> list[tuple[int, int, int, int, int]]:
    """Each pooled axis, with the size, stride, padding and dilation of its window."""
    rank = _rank(call)
    options = call["kernel_size"], call["stride"] or call["kernel_size"], call["padding"], call.get("dilation") or (1,)
    return list(zip(range(-rank, 0), *(per_axis(values, rank) for values in options)))


def _pooled_shape(call: PaddedCall, pooled: Padded) -> list[int]:
    """A shape with a window for each place in the input's buffer that could have one."""
    x, shape = call["self"], list(pooled.array.shape)
    for axis, size, stride, padding, dilation in _sliding(call):
        if is_dynamic(x.shape[axis]):
            slack = x.array.shape[axis] + 2 * padding - dilation * (size - 1) - 1
            shape[axis] = (slack + (stride - 1 if call["ceil_mode"] else 0)) // stride + 1
    return shape


@padding_rule(*_in_each_rank("max_pool{}d_with_indices"))
def max_pool(call: PaddedCall) -> tuple[Array, Array]:
    x, rank, shape = call["self"], _rank(call), _pooled_shape(call, call.out)
    values, places = call.with_shapes(shape, shape).run(self=x.masked(lowest(x.dtype), range(-rank, 0)))
    places = among_real(places, x.shape[-rank:], x.array.shape[-rank:])
    return fitted(values, call.out.array.shape), fitted(places, call.out.array.shape)


@padding_rule(*_in_each_rank("max_pool{}d_with_indices_backward", "adaptive_max_pool{}d_backward"))
def max_pool_backward(call: PaddedCall) -> Array:
    places = in_buffer(cast(call["indices"].masked(0).array, jnp.int32), call.out.shape[-_rank(call) :])
    return call.run(grad_output=call["grad_output"].masked(0), indices=places)


def _window_volumes(call: PaddedCall, shape: Sequence[int]) -> Array | int:
    """What each window's sum is divided by."""
    volume: Array | int = 1
    for axis, size, stride, padding, _ in _sliding(call):
        margin, start = padding if call["count_include_pad"] else 0, line(shape[axis]) * stride - padding
        covered = jnp.minimum(start + size, real(call["self"].shape[axis]) + margin) - jnp.maximum(start, -margin)
        volume = jnp.multiply(volume, broadcast_along(jnp.maximum(covered, 1), axis))
    return call["divisor_override"] or volume


def _divided(x: Array, divisor: Array | int) -> Array:
    return lax.div(x, jnp.broadcast_to(cast(divisor, x.dtype), x.shape))


@padding_rule(*_in_each_rank("avg_pool{}d"))
def avg_pool(call: PaddedCall) -> Array:
    x, rank, shape = call["self"], _rank(call), _pooled_shape(call, call.out)
    if not is_dynamic(*x.shape[-rank:]):
        return call.run()
    sums = call.with_shapes(shape).run(self=x.masked(0, range(-rank, 0)), divisor_override=1)
    return fitted(_divided(sums, _window_volumes(call, shape)), call.out.array.shape)


@padding_rule(*_in_each_rank("avg_pool{}d_backward"))
def avg_pool_backward(call: PaddedCall) -> Array:
    grad, rank = call["grad_output"], _rank(call)
    if not is_dynamic(*call.out.shape[-rank:]):
        return call.run()
    shape = _pooled_shape(call, grad)
    shares = _divided(fitted(widen(grad.masked(0).array), shape), _window_volumes(call, shape))
    return call.run(grad_output=shares, divisor_override=1)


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
    x, rank = call["self"], _rank(call)
    values, places = pooling.maxima_of_windows(x.array, _adaptive_windows(rank, x, call.out)[0])
    return values, among_real(places, x.shape[-rank:], x.array.shape[-rank:])


@padding_rule(*MODES, *(f"{name}_backward" for name in MODES), varying=("output_size", "input_size"))
def interpolate(call: PaddedCall) -> Array:
    if not _pools_padding(call):
        return call.run()
    is_backward, x = call.name.endswith("_backward"), call.args[0]
    before, after = (call.out, x.masked(0)) if is_backward else (x, call.out)
    sizes = [(real(old), real(new)) for old, new in zip(before.shape[2:], after.shape[2:])]
    mode, options = MODES[call.name.removesuffix("_backward")], call.args[3 if is_backward else 2 :]
    return resampling.resample(mode, call.ctx, (after if is_backward else before).array, options, is_backward, sizes)


@padding_rule("grid_sampler_2d", "grid_sampler_3d", "grid_sampler_2d_backward", "grid_sampler_3d_backward")
def grid_sampler(call: PaddedCall) -> Any:
    require_fixed(*call["input"].shape[2:])
    return call.with_each(lambda x: x.masked(0)).run()


@padding_rule("im2col", "col2im", "affine_grid_generator", varying=("size",))
def over_a_batch(call: PaddedCall) -> Array:
    is_batch = max(call.args[0].ndim, call.out.ndim) > 3
    require_fixed(*call.args[0].shape[is_batch:], *call.out.shape[is_batch:])
    return call.run()


@padding_rule(*_in_each_rank("max_unpool{}d"))
def max_unpool(call: PaddedCall) -> Array:
    require_fixed(*call["self"].shape[-_rank(call) :], *call.out.shape[-_rank(call) :])
    return call.run(indices=call["indices"].masked(0))
