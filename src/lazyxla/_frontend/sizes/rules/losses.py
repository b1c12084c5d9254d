"""Losses, whose means are over the real elements."""

from lazyxla._frontend.sizes import padded, strides
from lazyxla._frontend.sizes.expr import Dims
from lazyxla._frontend.sizes.padded import NoRule, Padded
from lazyxla._frontend.sizes.padded_call import PaddedCall, Result
from lazyxla._frontend.sizes.rule_table import buffer_rule
from lazyxla._frontend.sizes.rules.reductions import divided, widened
from lazyxla._frontend.sizes.shape_checks import aligned_with, broadcast, require_fixed, unify_shapes

_NONE, _MEAN, _SUM = range(3)
_ELEMENTWISE = ("mse_loss", "smooth_l1_loss", "huber_loss", "soft_margin_loss", "binary_cross_entropy")


def _operands(call: PaddedCall) -> tuple[Dims, dict[str, Padded]]:
    shape = broadcast(call["self"].shape, call["target"].shape)
    operands = {name: aligned_with(x, shape) for name, x in call.tensors().items()}
    if call.name == "binary_cross_entropy":
        # It checks that its inputs are probabilities.
        operands |= {name: operands[name].masked(0.5) for name in ("self", "target")}
    return shape, operands


@buffer_rule(*_ELEMENTWISE, "binary_cross_entropy_with_logits")
def elementwise(call: PaddedCall) -> Result:
    shape, operands = _operands(call)
    losses = padded.from_buffer(call.run(**operands, reduction=_NONE), shape)
    if call["reduction"] == _NONE:
        return losses
    total = widened(losses.masked(0).to_buffer()).sum()
    return (divided(total, strides.numel(shape)) if call["reduction"] == _MEAN else total).to(losses.dtype)


@buffer_rule(*(f"{name}_backward" for name in _ELEMENTWISE))
def elementwise_backward(call: PaddedCall) -> Result:
    shape, operands = _operands(call)
    if call["reduction"] != _MEAN:
        return call.run_as(shape, **operands)
    share = divided(operands.pop("grad_output").to_buffer(), strides.numel(shape))
    return call.run_as(shape, **operands, grad_output=share, reduction=_SUM)


def _classes(call: PaddedCall) -> tuple[Dims, Padded, Padded]:
    """The targets' shape, the scores, and the targets with the padding marked as ignored."""
    scores, target = call["self"], call["target"]
    if scores.rank < 2 or target.dtype.itemsize < 8:
        raise NoRule
    require_fixed(scores.shape[1:2])
    shape = unify_shapes([scores.shape[0], *scores.shape[2:]], target.shape)
    scores = scores.resized([shape[0], scores.shape[1], *shape[1:]])
    return shape, scores, target.resized(shape).masked(call["ignore_index"])


@buffer_rule("nll_loss_forward", "nll_loss2d_forward")
def nll_loss(call: PaddedCall) -> Result:
    shape, scores, target = _classes(call)
    loss, weight = call.run(self=scores, target=target)
    return padded.from_buffer(loss, shape if call["reduction"] == _NONE else ()), weight


@buffer_rule("nll_loss_backward", "nll_loss2d_backward")
def nll_loss_backward(call: PaddedCall) -> Result:
    shape, scores, target = _classes(call)
    return call.run_as(scores.shape, grad_output=aligned_with(call["grad_output"], shape), self=scores, target=target)
