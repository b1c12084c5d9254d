"""Ops that treat each element alone, and so may ignore the padding."""

from collections.abc import Iterable

from lazyxla._frontend.sizes.padded import NoRule, Padded
from lazyxla._frontend.sizes.padded_call import PaddedCall, Result
from lazyxla._frontend.sizes.rule_table import buffer_rule
from lazyxla._frontend.sizes.shape_checks import aligned_with, broadcast

#: Pointwise, though PyTorch does not tag them so.
_UNTAGGED = """
    fill zero masked_fill where floor_divide complex polar isinf isnan isposinf isneginf rsub native_dropout
    native_dropout_backward empty_like zeros_like ones_like full_like rand_like randn_like randint_like uniform normal
    bernoulli exponential geometric cauchy log_normal random poisson elu elu_backward celu gelu gelu_backward hardtanh
    hardtanh_backward hardsigmoid hardsigmoid_backward hardswish hardswish_backward hardshrink hardshrink_backward
    softshrink softshrink_backward softplus softplus_backward leaky_relu leaky_relu_backward mish mish_backward silu
    silu_backward threshold threshold_backward log_sigmoid_forward log_sigmoid_backward _prelu_kernel
    _prelu_kernel_backward special_log_ndtr heaviside __lshift__ __rshift__ __ilshift__ __irshift__ _conj_physical
    conj_physical
""".split()  # noqa: SIM905
_DIVISIONS = ("div", "floor_divide", "remainder", "fmod")
_DISTRIBUTIONS = ("bernoulli", "poisson", "normal")


def _could_reject_padding(name: str, operands: Iterable[Padded]) -> bool:
    """Whether junk in the padding could fail the op's own check, as an integer divisor of zero would."""
    if name in _DIVISIONS:
        return any(not x.dtype.is_floating_point for x in operands)
    return name in _DISTRIBUTIONS


@buffer_rule(*_UNTAGGED)
def pointwise(call: PaddedCall) -> Result:
    """Also the rule of every op that PyTorch tags as pointwise."""
    operands = call.tensors()
    if not operands or "size" in call or (call.get("device") is not None and call["device"].type != "xla"):
        raise NoRule
    is_in_place = call.op.name().partition(".")[0].endswith("_") and not call.name.endswith("__")
    shape = operands["self"].shape if is_in_place else broadcast(*(x.shape for x in operands.values()))
    operands = {name: aligned_with(x, shape) for name, x in operands.items()}
    if _could_reject_padding(call.name, operands.values()):
        operands = {name: x.masked(1) for name, x in operands.items()}
    return call.run_as(shape, **operands)


@buffer_rule("tril", "triu")
def keeps_positions(call: PaddedCall) -> Result:
    return call.run_as(call["self"].shape)
