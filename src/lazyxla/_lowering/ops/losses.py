"""Losses that compare element with element, the negative log likelihood, and their gradients."""

import jax
import jax.numpy as jnp
from jax import Array, lax

from lazyxla._lowering.algorithms.loss_reduction import MEAN, NONE, grad_per_loss, reduce_losses
from lazyxla._lowering.context import Context
from lazyxla._lowering.dtypes import cast, opmath, widen
from lazyxla._lowering.registry import lowering

# PyTorch's bounds, which keep binary cross-entropy and its gradient finite at 0 and 1.
_LEAST_LOG, _LEAST_VARIANCE = -100, 1e-12


def _promoted(ctx: Context, *operands: Array) -> list[Array]:
    return [cast(operand, opmath(ctx.out.dtype)) for operand in operands]


def _weighted(x: Array, weight: Array | None) -> Array:
    return x if weight is None else x * cast(weight, x.dtype)


@lowering("mse_loss")
def mse_loss(ctx: Context, x: Array, target: Array, reduction: int) -> Array:
    x, target = _promoted(ctx, x, target)
    return reduce_losses(jnp.square(x - target), reduction)


@lowering("mse_loss_backward")
def mse_loss_backward(ctx: Context, grad: Array, x: Array, target: Array, reduction: int) -> Array:
    x, target = _promoted(ctx, x, target)
    return 2 * (x - target) * grad_per_loss(grad, x.size, reduction)


@lowering("smooth_l1_loss", checked=("beta",))
def smooth_l1_loss(ctx: Context, x: Array, target: Array, reduction: int, beta: Array) -> Array:
    x, target, beta = _promoted(ctx, x, target, beta)
    gap = jnp.abs(x - target)
    return reduce_losses(jnp.where(gap < beta, 0.5 * gap * gap / beta, gap - 0.5 * beta), reduction)


@lowering("smooth_l1_loss_backward")
def smooth_l1_loss_backward(ctx: Context, grad: Array, x: Array, target: Array, reduction: int, beta: Array) -> Array:
    x, target, beta = _promoted(ctx, x, target, beta)
    error = x - target
    slope = jnp.where(error <= -beta, -1, jnp.where(error >= beta, 1, error / beta))
    return slope * grad_per_loss(grad, x.size, reduction)


@lowering("huber_loss", checked=("delta",))
def huber_loss(ctx: Context, x: Array, target: Array, reduction: int, delta: Array) -> Array:
    x, target, delta = _promoted(ctx, x, target, delta)
    gap = jnp.abs(x - target)
    return reduce_losses(jnp.where(gap < delta, 0.5 * gap * gap, delta * (gap - 0.5 * delta)), reduction)


@lowering("huber_loss_backward")
def huber_loss_backward(ctx: Context, grad: Array, x: Array, target: Array, reduction: int, delta: Array) -> Array:
    x, target, delta = _promoted(ctx, x, target, delta)
    error = x - target
    return jnp.where(error < -delta, -delta, jnp.where(error > delta, delta, error)) * grad_per_loss(
        grad, x.size, reduction
    )


def _odds(ctx: Context, x: Array, target: Array) -> Array:
    """Rounded to the result's dtype, so that they overflow float16 where the CPU's do."""
    return widen(cast(jnp.exp(-x * target), ctx.out.dtype))


@lowering("soft_margin_loss")
def soft_margin_loss(ctx: Context, x: Array, target: Array, reduction: int) -> Array:
    x, target = _promoted(ctx, x, target)
    return reduce_losses(jnp.log1p(_odds(ctx, x, target)), reduction)


@lowering("soft_margin_loss_backward")
def soft_margin_loss_backward(ctx: Context, grad: Array, x: Array, target: Array, reduction: int) -> Array:
    x, target = _promoted(ctx, x, target)
    odds = _odds(ctx, x, target)
    return -target * odds / (1 + odds) * grad_per_loss(grad, x.size, reduction)


def _aligned(operand: Array, x: Array) -> Array:
    """`operand` in the shape of `x`. Binary cross-entropy matches shapes after dropping dimensions of size 1."""
    return jnp.broadcast_to(widen(operand).squeeze(), x.squeeze().shape).reshape(x.shape)


@lowering("binary_cross_entropy")
def binary_cross_entropy(ctx: Context, x: Array, target: Array, weight: Array | None, reduction: int) -> Array:
    x, target = widen(x), _aligned(target, x)
    for name, operand in (("input", x), ("target", target)):
        message = f"binary_cross_entropy: all elements of {name} should be between 0 and 1, but one is {{value}}"
        ctx.check(~((operand >= 0) & (operand <= 1)), operand, RuntimeError, message)
    losses = (target - 1) * jnp.maximum(jnp.log1p(-x), _LEAST_LOG) - target * jnp.maximum(jnp.log(x), _LEAST_LOG)
    return reduce_losses(_weighted(losses, weight), reduction)


@lowering("binary_cross_entropy_backward")
def binary_cross_entropy_backward(
    ctx: Context, grad: Array, x: Array, target: Array, weight: Array | None, reduction: int
) -> Array:
    x = widen(x)
    slope = (x - _aligned(target, x)) / jnp.maximum((1 - x) * x, _LEAST_VARIANCE)
    return _weighted(slope, weight) * grad_per_loss(_aligned(grad, x), x.size, reduction)


@lowering("binary_cross_entropy_with_logits")
def binary_cross_entropy_with_logits(
    ctx: Context, x: Array, target: Array, weight: Array | None, pos_weight: Array | None, reduction: int
) -> Array:
    x, target = _promoted(ctx, x, target)
    log_sigmoid = jnp.minimum(x, 0) - jnp.log1p(jnp.exp(-jnp.abs(x)))
    if pos_weight is not None:
        log_sigmoid *= (cast(pos_weight, x.dtype) - 1) * target + 1
    return reduce_losses(_weighted((1 - target) * x - log_sigmoid, weight), reduction)


def _class_axis(x: Array | jax.ShapeDtypeStruct) -> int:
    return min(x.ndim - 1, 1)


def _targets(x: Array | jax.ShapeDtypeStruct, target: Array) -> Array:
    """The class of each sample, in the shape of `x` but with one entry along its class axis."""
    axis = _class_axis(x)
    return cast(target, jnp.int64).reshape(*x.shape[:axis], 1, *x.shape[axis + 1 :])


def _class_weights(weight: Array | None, target: Array) -> Array | None:
    return None if weight is None else jnp.take(weight, target, mode="clip")


@lowering("nll_loss_forward", "nll_loss2d_forward")
def nll_loss(
    ctx: Context, x: Array, target: Array, weight: Array | None, reduction: int, ignore_index: int
) -> tuple[Array, Array]:
    axis, target = _class_axis(x), _targets(x, target)
    counted = target != ignore_index
    outside = (target < 0) | (target >= x.shape[axis])
    ctx.check(counted & outside, target, IndexError, "nll_loss: Target {value} is out of bounds.")
    if x.size:
        chosen, weight = widen(jnp.take_along_axis(x, target, axis, mode="clip")), _class_weights(weight, target)
    else:
        chosen, weight = jnp.zeros(target.shape, opmath(x.dtype)), None
    losses = jnp.where(counted, -_weighted(chosen, weight), 0)
    if reduction == NONE and x.ndim > 1:
        return losses.squeeze(axis), jnp.zeros(())
    total_weight = jnp.where(counted, _weighted(jnp.ones_like(losses), weight), 0).sum()
    return losses.sum() / total_weight if reduction == MEAN else losses.sum(), total_weight


@lowering("nll_loss_backward", "nll_loss2d_backward", like=("self",))
def nll_loss_backward(
    ctx: Context,
    grad: Array,
    x: jax.ShapeDtypeStruct,
    target: Array,
    weight: Array | None,
    reduction: int,
    ignore_index: int,
    total_weight: Array,
) -> Array:
    target = _targets(x, target)
    grad = grad_per_loss(grad, widen(total_weight).reshape(()), reduction)
    grad = grad.reshape(target.shape if grad.size > 1 else ())
    slope = jnp.where(target != ignore_index, -_weighted(grad, _class_weights(weight, target)), 0)
    # A comparison fuses into whatever reads the gradient, where a scatter would write it all out first.
    return jnp.where(lax.broadcasted_iota(jnp.int32, x.shape, _class_axis(x)) == cast(target, jnp.int32), slope, 0)
