"""Batch normalisation: one computation behind each of PyTorch's many names for it."""

import math
from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
from jax import Array, lax

from lazyxla._lowering.axes import channels_last, other_axes
from lazyxla._lowering.channel_order import channels_first
from lazyxla._lowering.context import Context, Counted
from lazyxla._lowering.dtypes import cast, widen
from lazyxla._lowering.registry import lowering
from lazyxla._lowering.rounding import settle

Results = tuple[Array | None, ...]

_RUNNING = ("running_mean", "running_var")


def _samples(ctx: Context, x: Array) -> Counted:
    """The elements of each channel of `x`, whose channels come last."""
    return ctx.counted.arranged(channels_last) if ctx.counted else Counted(math.prod(x.shape[:-1]))


def _moments(x: Array, samples: Counted) -> tuple[Array, Array]:
    """The mean and the biased variance, in two passes: E[x²] - E[x]² cancels when the mean is large."""
    mean = settle(samples.mean(x, other_axes(x, -1)))
    # XLA:CPU would write `x - mean` out if a sum shared it with another reader. The barrier tells them apart.
    return mean, samples.mean(jnp.square(x - lax.optimization_barrier(mean)), other_axes(x, -1))


def _running_stats(
    running_mean: Array | None, running_var: Array | None, mean: Array, var: Array, samples: Counted, momentum: Array
) -> Results:
    count = cast(samples.count, var.dtype)

    def blend(running: Array | None, batch: Array) -> Array | None:
        if running is None:
            return None
        blended = momentum * batch + (1 - momentum) * widen(running)
        # A padded batch may turn out to be empty, which leaves the statistics as they were.
        return blended if samples.is_real is None else jnp.where(count == 0, widen(running), blended)

    return blend(running_mean, mean), blend(running_var, var * count / (count - 1))


def _scale(invstd: Array, weight: Array | None) -> Array:
    return invstd if weight is None else invstd * widen(weight)


def _in_mode(args: Sequence[Any], training: bool) -> tuple[Any, ...]:
    """The arguments of `native_batch_norm`, from those of an op whose name says whether it trains."""
    *tensors, momentum, eps = args
    return *tensors, training, momentum, eps


@lowering("native_batch_norm", mutates=_RUNNING)
@lowering("_native_batch_norm_legit")
def native_batch_norm(
    ctx: Context,
    x: Array,
    weight: Array | None,
    bias: Array | None,
    running_mean: Array | None,
    running_var: Array | None,
    training: bool,
    momentum: Array,
    eps: Array,
) -> Results:
    x = channels_last(widen(x))
    if training:
        samples = _samples(ctx, x)
        mean, var = _moments(x, samples)
        invstd = jnp.where((var == 0) & (eps == 0), 0, lax.rsqrt(var + eps))
        running = _running_stats(running_mean, running_var, mean, var, samples, momentum)
        # PyTorch normalises by the statistics as it saves them, which may be in a half type.
        saved = cast(mean, ctx.outs[1].dtype), cast(settle(invstd), ctx.outs[2].dtype)
        mean, invstd = map(widen, saved)
    else:
        assert running_mean is not None and running_var is not None
        mean, invstd = widen(running_mean), lax.rsqrt(widen(running_var) + eps)
        saved, running = (jnp.zeros_like(ctx.outs[1]), jnp.zeros_like(ctx.outs[2])), (None, None)
    y = (x - mean) * _scale(invstd, weight)
    return channels_first(ctx, y if bias is None else y + widen(bias), ctx.out.dtype), *saved, *running


@lowering("_native_batch_norm_legit.no_stats")
def batch_norm_without_stats(ctx: Context, x: Array, weight: Array | None, bias: Array | None, *rest: Any) -> Results:
    return native_batch_norm(ctx, x, weight, bias, None, None, *rest)[:3]


@lowering("_native_batch_norm_legit_functional")
def batch_norm_functional(ctx: Context, *args: Any) -> Results:
    results = native_batch_norm(ctx, *args)
    _, _, _, running_mean, running_var, training, _, _ = args
    return results if training else (*results[:3], running_mean, running_var)


@lowering("_native_batch_norm_legit_no_training")
def batch_norm_no_training(ctx: Context, *args: Any) -> Results:
    return native_batch_norm(ctx, *_in_mode(args, training=False))[:3]


@lowering("_batch_norm_with_update", "_batch_norm_with_update_functional")
def batch_norm_with_update(ctx: Context, *args: Any) -> Results:
    results = native_batch_norm(ctx, *_in_mode(args, training=True))
    cudnn_reserve = jnp.zeros_like(ctx.outs[3])
    return *results[:3], cudnn_reserve, *results[3:]


@lowering("_batch_norm_no_update")
def batch_norm_no_update(ctx: Context, *args: Any) -> Results:
    return *batch_norm_no_training(ctx, *args), jnp.zeros_like(ctx.outs[3])


@lowering("batch_norm_update_stats", mutates=_RUNNING)
def batch_norm_update_stats(
    ctx: Context, x: Array, running_mean: Array | None, running_var: Array | None, momentum: Array
) -> Results:
    x = channels_last(widen(x))
    samples = _samples(ctx, x)
    mean, var = _moments(x, samples)
    return mean, var, *_running_stats(running_mean, running_var, mean, var, samples, momentum)


@lowering("native_batch_norm_backward", "batch_norm_backward")
def native_batch_norm_backward(
    ctx: Context,
    grad: Array,
    x: Array,
    weight: Array | None,
    running_mean: Array | None,
    running_var: Array | None,
    saved_mean: Array | None,
    saved_invstd: Array | None,
    training: bool,
    eps: Array,
    output_mask: Sequence[bool],
    cudnn_reserve: Array | None = None,
) -> Results:
    dtype, grad, x = x.dtype, channels_last(widen(grad)), channels_last(widen(x))
    if training:
        assert saved_mean is not None and saved_invstd is not None
        mean, invstd = widen(saved_mean), widen(saved_invstd)
    else:
        assert running_mean is not None and running_var is not None
        mean, invstd = widen(running_mean), lax.rsqrt(widen(running_var) + eps)
    centred, samples = x - mean, _samples(ctx, x)
    grad_bias = samples.sum(grad, other_axes(x, -1))
    # As in `_moments`. With only the mean behind it, XLA would merge this barrier with that one.
    own_mean, _ = lax.optimization_barrier((mean, invstd))
    grad_weight = samples.sum(grad * (x - own_mean), other_axes(x, -1)) * invstd
    if training:
        count = cast(samples.count, grad.dtype)
        grad = grad - grad_bias / count - centred * (grad_weight * invstd / count)
    grads = channels_first(ctx, grad * _scale(invstd, weight), dtype), grad_weight, grad_bias
    return tuple(result if wanted else None for wanted, result in zip(output_mask, grads))
