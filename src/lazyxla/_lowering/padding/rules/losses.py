"""Losses, whose sums and means are over the real elements."""

import math
from typing import Any

import jax.numpy as jnp
from jax import Array

from lazyxla._lowering.dtypes import cast, widen
from lazyxla._lowering.loss_reduction import MEAN, NONE, SUM
from lazyxla._lowering.padding.call import PaddedCall
from lazyxla._lowering.padding.table import padding_rule
from lazyxla._lowering.padding.values import Dim, Padded, Shape, bound, bounds, count, is_dynamic, line, real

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
        call, shape = call.masked(0.5, "self", "target"), call["self"].shape
    return _reduced(Padded(call.run(reduction=NONE), shape), call["reduction"])


@padding_rule(*(f"{name}_backward" for name in _ELEMENTWISE))
def elementwise_backward(call: PaddedCall) -> Array:
    return _with_shared_gradient(call, call["self"].shape).run()


def _check_below(call: PaddedCall, targets: Array, classes: Dim, error: type[Exception], message: str) -> None:
    """The lowering checks its targets only against the bound."""
    if is_dynamic(classes):
        call.ctx.check(targets >= real(classes), targets, error, message)


# Models for question answering ignore the index one past the end of the sequence.
@padding_rule(
    "nll_loss_forward", "nll_loss2d_forward", "nll_loss_backward", "nll_loss2d_backward", varying=("ignore_index",)
)
def nll_loss(call: PaddedCall) -> Any:
    scores, target, ignored = call["self"], call["target"], real(call["ignore_index"])
    targets = Padded(cast(target.array, jnp.int64), target.shape).masked(ignored).array
    if "grad_output" not in call:
        counted, classes = jnp.where(targets == ignored, -1, targets), scores.shape[min(scores.ndim - 1, 1)]
        _check_below(call, counted, classes, IndexError, "nll_loss: Target {value} is out of bounds.")
    return call.run(target=targets, ignore_index=ignored)


def _without_padded_classes(call: PaddedCall) -> PaddedCall:
    """A padded class violates no margin, and a list of labels ends at the padding."""
    no_label = -1 if call.name.startswith("multilabel") else 0
    return call.masked(-math.inf, "self", along=[-1]).masked(no_label, "target")


def _per_real_class(x: Array, classes: Dim) -> Array:
    """The lowerings of hinge losses divide by the bound."""
    return x * cast(bound(classes) / real(classes), x.dtype) if is_dynamic(classes) else x


@padding_rule("multi_margin_loss", "multilabel_margin_loss_forward")
def hinge(call: PaddedCall) -> Any:
    call, (*batch, classes) = _without_padded_classes(call), call["self"].shape
    _check_below(call, call["target"].array, classes, RuntimeError, f"{call.name}: target out of range: {{value}}")
    results = call.with_shapes(bounds(batch)).run(reduction=NONE)
    losses, *others = results if isinstance(results, tuple) else [results]
    return _reduced(Padded(_per_real_class(losses, classes), tuple(batch)), call["reduction"]), *others


@padding_rule("multi_margin_loss_backward", "multilabel_margin_loss_backward")
def hinge_backward(call: PaddedCall) -> Array:
    *batch, classes = call["self"].shape
    return _per_real_class(_with_shared_gradient(_without_padded_classes(call), tuple(batch)).run(), classes)


def _without_padded_samples(call: PaddedCall) -> PaddedCall:
    return call.masked(0, "log_probs", "targets", "input_lengths", "target_lengths")


@padding_rule("_ctc_loss")
def ctc_loss(call: PaddedCall) -> tuple[Array, ...]:
    steps, _, classes = call["log_probs"].shape
    real_sizes = real(steps), real(classes), real(call["targets"].shape[-1])
    return call.as_results(*_without_padded_samples(call).run_knowing(real_sizes=real_sizes))


@padding_rule("_ctc_loss_backward")
def ctc_loss_backward(call: PaddedCall) -> Array:
    alpha, steps = call["log_alpha"], len(call["log_probs"].array)
    states = 2 * min(call["targets"].array.shape[-1], steps) + 1
    # No path reaches the states that the bounds add.
    alpha = alpha.fitted([*alpha.array.shape[:2], states]).masked(-math.inf)
    is_state = line(states) < real(alpha.shape[2])
    return _without_padded_samples(call).run(log_alpha=jnp.where(is_state, alpha.array, -math.inf))
