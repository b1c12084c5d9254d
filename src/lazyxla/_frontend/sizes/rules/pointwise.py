"""Ops that treat each element alone, and so may ignore the padding."""

from typing import Any

from lazyxla._frontend.sizes import shapes
from lazyxla._frontend.sizes.padded import NoRule
from lazyxla._frontend.sizes.registry import Call, rule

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
#: They check their values, so their padding must hold valid ones.
_CHECKED = ("div", "floor_divide", "remainder", "fmod", "bernoulli", "poisson", "normal")


@rule("pointwise", *_UNTAGGED)
def pointwise(call: Call) -> Any:
    operands = call.tensors()
    if not operands or "size" in call or (call.get("device") is not None and call["device"].type != "xla"):
        raise NoRule
    is_in_place = call.op.name().partition(".")[0].endswith("_") and not call.name.endswith("__")
    shape = operands["self"].shape if is_in_place else shapes.broadcast(*(x.shape for x in operands.values()))
    operands = {name: shapes.aligned_with(x, shape) for name, x in operands.items()}
    if call.name in _CHECKED and (
        call.name not in _CHECKED[:4] or not all(x.dtype.is_floating_point for x in operands.values())
    ):
        operands = {name: x.masked(1) for name, x in operands.items()}
    return call.run_as(shape, **operands)


@rule("tril", "triu")
def keeps_positions(call: Call) -> Any:
    return call.run_as(call["self"].shape)
