"""Losses, whose sums and means are over the real elements."""

import math
from typing import Any

import jax.numpy as jnp
from jax import Array

from lazyxla._lowering.dtypes import cast, widen
from lazyxla._lowering.loss_reduction import MEAN, NONE, SUM
from lazyxla._lowering.ops import ctc
from lazyxla._lowering.padding.call import PaddedCall
from lazyxla._lowering.padding.table import padding_rule
from lazyxla._lowering.padding.values import Padded, Shape, count, fitted, is_dynamic, real, require_fixed, with_length
from lazyxla._lowering.registry import Unsupported

_ELEMENTWISE = ("mse_loss", "smooth_l1_loss", "huber_loss", "soft_margin_loss", "binary_cross_entropy")


def _reduced(losses: Padded, reduction: int) -> Array:
    if reduction == NONE:
        return losses.array
    total = widen(losses.masked(0).array).sum()
    return total / cast(count(losses.shape), total.dtype) if reduction == MEAN else total


def _with_shared_gradient(call: PaddedCall, losses: Shape) -> PaddedCall:
    """The gradient of a mean as that of a sum, for which the number of losses does not matter."""
    if call["reduction"] != MEAN:
        return call
    grad = widen(call["grad_output"].array)
    return call.with_args(grad_output=grad / cast(count(losses), grad.dtype), reduction=SUM)


def _broadcast(a: Shape, b: Shape) -> Shape:
    a, b = (1,) * (len(b) - len(a)) + a, (1,) * (len(a) - len(b)) + b
    return tuple(second if first == 1 else first for first, second in zip(a, b))


@padding_rule(*_ELEMENTWISE, "binary_cross_entropy_with_logits")
def elementwise(call: PaddedCall) -> Array:
    shape = _broadcast(call["self"].shape, call["target"].shape)
    if call.name == "binary_cross_entropy":  # It checks that its inputs are probabilities.
        call, shape = call.with_each(lambda x: x.masked(0.5), "self", "target"), call["self"].shape
    return _reduced(Padded(call.run(reduction=NONE), shape), call["reduction"])


@padding_rule(*(f"{name}_backward" for name in _ELEMENTWISE))
def elementwise_backward(call: PaddedCall) -> Array:
    return _with_shared_gradient(call, call["self"].shape).run()


@padding_rule("nll_loss_forward", "nll_loss2d_forward", "nll_loss_backward", "nll_loss2d_backward")
def nll_loss(call: PaddedCall) -> Any:
    scores, target, ignored = call["self"], call["target"], call["ignore_index"]
    target = Padded(cast(target.array, jnp.int64), target.shape).masked(ignored)
    classes = scores.shape[min(scores.ndim - 1, 1)]
    if is_dynamic(classes) and "grad_output" not in call:
        outside = (target.array != ignored) & (target.array >= real(classes))
        call.ctx.check(outside, target.array, IndexError, "nll_loss: Target {value} is out of bounds.")
    return call.run(target=target)


@padding_rule("multi_margin_loss", "multilabel_margin_loss_forward")
def hinge(call: PaddedCall) -> Any:
    batch = call["self"].shape[:-1]
    require_fixed(call["self"].shape[-1])
    results = call.with_shapes(call["self"].array.shape[:-1]).run(target=call["target"].masked(0), reduction=NONE)
    if isinstance(results, tuple):
        return _reduced(Padded(results[0], batch), call["reduction"]), *results[1:]
    return _reduced(Padded(results, batch), call["reduction"])


@padding_rule("multi_margin_loss_backward", "multilabel_margin_loss_backward")
def hinge_backward(call: PaddedCall) -> Array:
    require_fixed(call["self"].shape[-1])
    return _with_shared_gradient(call, call["self"].shape[:-1]).run()


def _without_padded_samples(call: PaddedCall) -> PaddedCall:
    if call["log_probs"].dynamic_axes([2]):
        raise Unsupported("the number of classes changes")
    return call.with_each(lambda x: x.masked(0), "log_probs", "targets", "input_lengths", "target_lengths")


@padding_rule("_ctc_loss")
def ctc_loss(call: PaddedCall) -> tuple[Array, Array]:
    call = _without_padded_samples(call)
    log_probs, targets, input_lengths, target_lengths = (x.array for x in call.tensors())
    limits = real(call["log_probs"].shape[0]), real(call["targets"].shape[-1])
    losses, alpha = ctc.ctc_loss(
        call.ctx, log_probs, targets, input_lengths, target_lengths, call["blank"], real_sizes=limits
    )
    return losses, fitted(alpha, call.outs[1].array.shape)


@padding_rule("_ctc_loss_backward")
def ctc_loss_backward(call: PaddedCall) -> Array:
    call, alpha = _without_padded_samples(call), call["log_alpha"]
    states = 2 * min(call["targets"].array.shape[-1], call["log_probs"].array.shape[0]) + 1
    widened = Padded(with_length(alpha.array, 2, max(states, alpha.array.shape[2])), alpha.shape)
    # No path reaches the states that the bounds add.
    is_real = widened.is_real() & (jnp.arange(widened.array.shape[2]) < real(alpha.shape[2]))
    return call.run(log_alpha=jnp.where(is_real, widened.array, -math.inf)[:, :, :states])
