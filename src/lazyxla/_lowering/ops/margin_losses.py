"""Hinge losses over many classes, and their gradients."""

import jax.numpy as jnp
from jax import Array

from lazyxla._lowering.algorithms.loss_reduction import grad_per_loss, reduce_losses
from lazyxla._lowering.context import Context
from lazyxla._lowering.dtypes import cast
from lazyxla._lowering.registry import lowering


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
    return reduce_losses(losses, reduction).reshape(ctx.out.shape)


@lowering("multi_margin_loss_backward", static=("p",))
def multi_margin_loss_backward(
    ctx: Context, grad: Array, x: Array, target: Array, p: float, margin: Array, weight: Array | None, reduction: int
) -> Array:
    x, target = jnp.atleast_2d(x), target.reshape(-1, 1)
    violations, is_target = _violations(x, target, margin)
    slopes = (jnp.sign(violations) if int(p) == 1 else 2 * violations) * _sample_weights(x, target, weight)
    slopes = jnp.where(is_target, -slopes.sum(1, keepdims=True), slopes)
    return (slopes * grad_per_loss(grad, x.shape[0], reduction).reshape(-1, 1)).reshape(ctx.out.shape)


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
    loss = reduce_losses(violations.sum((1, 2)) / x.shape[1], reduction)
    return loss.reshape(ctx.out.shape), names.any(1).reshape(labels.shape)


@lowering("multilabel_margin_loss_backward")
def multilabel_margin_loss_backward(
    ctx: Context, grad: Array, x: Array, labels: Array, reduction: int, is_target: Array
) -> Array:
    x = jnp.atleast_2d(x)
    violations, names = _label_violations(x, labels.reshape(x.shape))
    violated = jnp.sign(violations)
    slopes = (violated - names * violated.sum(2, keepdims=True)).sum(1) / x.shape[1]
    return (slopes * grad_per_loss(grad, x.shape[0], reduction).reshape(-1, 1)).reshape(ctx.out.shape)
