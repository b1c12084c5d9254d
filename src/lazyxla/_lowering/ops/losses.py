"""Losses and their gradients: element against element, the negative log likelihood, and hinges over classes."""

import jax
import jax.numpy as jnp
from jax import Array, lax

from lazyxla._lowering.algorithms.subscripts import as_index
from lazyxla._lowering.context import Context
from lazyxla._lowering.dtypes import cast, opmath, widen
from lazyxla._lowering.loss_reduction import MEAN, NONE
from lazyxla._lowering.registry import lowering

#: PyTorch's bounds, which keep binary cross-entropy and its gradient finite at 0 and 1.
_LEAST_LOG, _LEAST_VARIANCE = -100, 1e-12


def _reduce_losses(losses: Array, reduction: int) -> Array:
    if reduction == NONE:
        return losses
    return losses.mean() if reduction == MEAN else losses.sum()


def _grad_per_loss(grad: Array, count: int | Array, reduction: int) -> Array:
    """The gradient of each of `count` losses, given that of their reduction."""
    return widen(grad) / count if reduction == MEAN else widen(grad)


def _in_opmath(ctx: Context, *operands: Array) -> list[Array]:
    return [cast(operand, opmath(ctx.out.dtype)) for operand in operands]


def _weighted(x: Array, weight: Array | None) -> Array:
    return x if weight is None else x * cast(weight, x.dtype)


@lowering("mse_loss")
def mse_loss(ctx: Context, x: Array, target: Array, reduction: int) -> Array:
    x, target = _in_opmath(ctx, x, target)
    return _reduce_losses(jnp.square(x - target), reduction)


@lowering("mse_loss_backward")
def mse_loss_backward(ctx: Context, grad: Array, x: Array, target: Array, reduction: int) -> Array:
    x, target = _in_opmath(ctx, x, target)
    return 2 * (x - target) * _grad_per_loss(grad, x.size, reduction)


@lowering("smooth_l1_loss", checked=("beta",))
def smooth_l1_loss(ctx: Context, x: Array, target: Array, reduction: int, beta: Array) -> Array:
    x, target, beta = _in_opmath(ctx, x, target, beta)
    gap = jnp.abs(x - target)
    return _reduce_losses(jnp.where(gap < beta, 0.5 * gap * gap / beta, gap - 0.5 * beta), reduction)


@lowering("smooth_l1_loss_backward")
def smooth_l1_loss_backward(ctx: Context, grad: Array, x: Array, target: Array, reduction: int, beta: Array) -> Array:
    x, target, beta = _in_opmath(ctx, x, target, beta)
    error = x - target
    slope = jnp.where(error <= -beta, -1, jnp.where(error >= beta, 1, error / beta))
    return slope * _grad_per_loss(grad, x.size, reduction)


@lowering("huber_loss", checked=("delta",))
def huber_loss(ctx: Context, x: Array, target: Array, reduction: int, delta: Array) -> Array:
    x, target, delta = _in_opmath(ctx, x, target, delta)
    gap = jnp.abs(x - target)
    return _reduce_losses(jnp.where(gap < delta, 0.5 * gap * gap, delta * (gap - 0.5 * delta)), reduction)


@lowering("huber_loss_backward")
def huber_loss_backward(ctx: Context, grad: Array, x: Array, target: Array, reduction: int, delta: Array) -> Array:
    x, target, delta = _in_opmath(ctx, x, target, delta)
    error = x - target
    slope = jnp.where(error < -delta, -delta, jnp.where(error > delta, delta, error))
    return slope * _grad_per_loss(grad, x.size, reduction)


def _odds(ctx: Context, x: Array, target: Array) -> Array:
    """`exp(-x * target)`, rounded to the result's dtype so that float16 overflows where it does on the CPU."""
    return widen(cast(jnp.exp(-x * target), ctx.out.dtype))


@lowering("soft_margin_loss")
def soft_margin_loss(ctx: Context, x: Array, target: Array, reduction: int) -> Array:
    x, target = _in_opmath(ctx, x, target)
    return _reduce_losses(jnp.log1p(_odds(ctx, x, target)), reduction)


@lowering("soft_margin_loss_backward")
def soft_margin_loss_backward(ctx: Context, grad: Array, x: Array, target: Array, reduction: int) -> Array:
    x, target = _in_opmath(ctx, x, target)
    odds = _odds(ctx, x, target)
    return -target * odds / (1 + odds) * _grad_per_loss(grad, x.size, reduction)


def _shaped_like(operand: Array, x: Array) -> Array:
    """`operand` in the shape of `x`. Binary cross-entropy matches shapes after dropping dimensions of size 1."""
    return jnp.broadcast_to(widen(operand).squeeze(), x.squeeze().shape).reshape(x.shape)


@lowering("binary_cross_entropy")
def binary_cross_entropy(ctx: Context, x: Array, target: Array, weight: Array | None, reduction: int) -> Array:
    x, target = widen(x), _shaped_like(target, x)
    for name, operand in (("input", x), ("target", target)):
        message = f"binary_cross_entropy: all elements of {name} should be between 0 and 1, but one is {{value}}"
        ctx.check(~((operand >= 0) & (operand <= 1)), operand, RuntimeError, message)
    losses = (target - 1) * jnp.maximum(jnp.log1p(-x), _LEAST_LOG) - target * jnp.maximum(jnp.log(x), _LEAST_LOG)
    return _reduce_losses(_weighted(losses, weight), reduction)


@lowering("binary_cross_entropy_backward")
def binary_cross_entropy_backward(
    ctx: Context, grad: Array, x: Array, target: Array, weight: Array | None, reduction: int
) -> Array:
    x = widen(x)
    slope = (x - _shaped_like(target, x)) / jnp.maximum((1 - x) * x, _LEAST_VARIANCE)
    return _weighted(slope, weight) * _grad_per_loss(_shaped_like(grad, x), x.size, reduction)


@lowering("binary_cross_entropy_with_logits")
def binary_cross_entropy_with_logits(
    ctx: Context, x: Array, target: Array, weight: Array | None, pos_weight: Array | None, reduction: int
) -> Array:
    x, target = _in_opmath(ctx, x, target)
    log_sigmoid = jnp.minimum(x, 0) - jnp.log1p(jnp.exp(-jnp.abs(x)))
    if pos_weight is not None:
        log_sigmoid *= (cast(pos_weight, x.dtype) - 1) * target + 1
    return _reduce_losses(_weighted((1 - target) * x - log_sigmoid, weight), reduction)


# The negative log likelihood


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
    counted, target = target != ignore_index, as_index(ctx, target, x.shape[axis])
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
    grad = _grad_per_loss(grad, widen(total_weight).reshape(()), reduction)
    grad = grad.reshape(target.shape if grad.size > 1 else ())
    slope = jnp.where(target != ignore_index, -_weighted(grad, _class_weights(weight, target)), 0)
    # A comparison fuses into whatever reads the gradient, where a scatter would write it all out first.
    return jnp.where(lax.broadcasted_iota(jnp.int32, x.shape, _class_axis(x)) == cast(target, jnp.int32), slope, 0)


# Hinge losses


def _violations(x: Array, target: Array, margin: Array) -> tuple[Array, Array]:
    """By how much each other class comes within `margin` of a sample's target class, and which the target is."""
    is_target = jnp.arange(x.shape[1]) == target
    shortfall = cast(margin, x.dtype) - jnp.take_along_axis(x, target, 1, mode="clip") + x
    return jnp.where((shortfall > 0) & ~is_target, shortfall, 0), is_target


def _sample_weights(x: Array, target: Array, weight: Array | None) -> Array | float:
    return (1 if weight is None else jnp.take(weight, target, mode="clip")) / x.shape[1]


@lowering("multi_margin_loss", static=("p",))
def multi_margin_loss(
    ctx: Context, x: Array, target: Array, p: float, margin: Array, weight: Array | None, reduction: int
) -> Array:
    x, target = jnp.atleast_2d(x), target.reshape(-1, 1)
    outside = (target < 0) | (target >= x.shape[1])
    ctx.check(outside, target, RuntimeError, "multi_margin_loss: target out of range: {value}")
    losses = (_violations(x, target, margin)[0] ** int(p) * _sample_weights(x, target, weight)).sum(1)
    return _reduce_losses(losses, reduction).reshape(ctx.out.shape)


@lowering("multi_margin_loss_backward", static=("p",))
def multi_margin_loss_backward(
    ctx: Context, grad: Array, x: Array, target: Array, p: float, margin: Array, weight: Array | None, reduction: int
) -> Array:
    x, target = jnp.atleast_2d(x), target.reshape(-1, 1)
    violations, is_target = _violations(x, target, margin)
    slopes = (jnp.sign(violations) if int(p) == 1 else 2 * violations) * _sample_weights(x, target, weight)
    slopes = jnp.where(is_target, -slopes.sum(1, keepdims=True), slopes)
    return (slopes * _grad_per_loss(grad, x.shape[0], reduction).reshape(-1, 1)).reshape(ctx.out.shape)


def _label_violations(x: Array, labels: Array) -> tuple[Array, Array]:
    """For each sample, label and class: the hinge between label and class, and whether the label names the class."""
    # A sample's labels end at the first negative one.
    listed = (jnp.cumsum(labels < 0, 1) == 0)[:, :, None]
    names = listed & (labels[:, :, None] == jnp.arange(x.shape[1]))
    shortfall = 1 - jnp.take_along_axis(x, labels, 1, mode="clip")[:, :, None] + x[:, None, :]
    return jnp.where(listed & ~names.any(1, keepdims=True) & (shortfall > 0), shortfall, 0), names


@lowering("multilabel_margin_loss_forward")
def multilabel_margin_loss(ctx: Context, x: Array, labels: Array, reduction: int) -> tuple[Array, Array]:
    x = jnp.atleast_2d(x)
    outside = (labels < -1) | (labels >= x.shape[1])
    ctx.check(outside, labels, RuntimeError, "multilabel_margin_loss: target {value} is out of range")
    violations, names = _label_violations(x, labels.reshape(x.shape))
    loss = _reduce_losses(violations.sum((1, 2)) / x.shape[1], reduction)
    return loss.reshape(ctx.out.shape), names.any(1).reshape(labels.shape)


@lowering("multilabel_margin_loss_backward")
def multilabel_margin_loss_backward(
    ctx: Context, grad: Array, x: Array, labels: Array, reduction: int, is_target: Array
) -> Array:
    x = jnp.atleast_2d(x)
    violations, names = _label_violations(x, labels.reshape(x.shape))
    violated = jnp.sign(violations)
    slopes = (violated - names * violated.sum(2, keepdims=True)).sum(1) / x.shape[1]
    return (slopes * _grad_per_loss(grad, x.shape[0], reduction).reshape(-1, 1)).reshape(ctx.out.shape)
