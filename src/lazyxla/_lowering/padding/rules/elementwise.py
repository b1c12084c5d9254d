"""Ops in which no real element depends on a later one, so that they may ignore the padding."""

from typing import Any

from lazyxla._ir.op import CONVERT, GRADIENT_OF, SHARD
from lazyxla._lowering.dtypes import is_inexact
from lazyxla._lowering.padding.call import PaddedCall
from lazyxla._lowering.padding.table import POINTWISE, padding_rule
from lazyxla._lowering.padding.values import Padded, require_fixed
from lazyxla._lowering.registry import LOWERINGS

#: Pointwise, though PyTorch does not tag them so.
_UNTAGGED = """
    _prelu_kernel _prelu_kernel_backward leaky_relu_backward hardtanh_backward hardshrink_backward softshrink_backward
    hardsigmoid_backward hardswish hardswish_backward mish_backward softplus_backward log_sigmoid_forward
    log_sigmoid_backward elu_backward rsub complex polar floor_divide masked_fill fill fill_ zero_ zeros_like ones_like
    full_like native_dropout native_dropout_backward rrelu_with_noise rrelu_with_noise_ rand_like randn_like
    randint_like uniform_ normal_ log_normal_ exponential_ cauchy_ geometric_ random_ bernoulli bernoulli_ poisson
    binomial _standard_gamma _standard_gamma_grad _dirichlet_grad
""".split()  # noqa: SIM905
_LISTS = {name.partition(".")[0].removeprefix("aten::") for name in LOWERINGS if name.startswith("aten::_foreach_")}
_POINTWISE_LISTS = _LISTS - {"_foreach_max", "_foreach_norm", "_foreach_powsum", "_foreach_mm"}
#: The ops that could trip on an integer operand, and parts of the names of those that could on any.
_INTEGER_HAZARDS = ("div", "floor_divide", "remainder", "fmod", "pow", "gcd", "lcm")
_HAZARDS = ("bernoulli", "poisson", "binomial", "normal", "polynomial", "gamma", "zeta", "dirichlet")


def _could_trip_on_padding(name: str, x: Padded) -> bool:
    """Whether the op checks this operand, as it does an integer divisor, or loops for as long as its values need."""
    if name.removeprefix("_foreach_").removesuffix("_") in _INTEGER_HAZARDS:
        return not is_inexact(x.dtype)
    return any(part in name for part in _HAZARDS)


@padding_rule(POINTWISE, *_UNTAGGED, *_POINTWISE_LISTS, "normal", varying=("size",))
def pointwise(call: PaddedCall) -> Any:
    return call.with_each(lambda x: x.masked(1) if _could_trip_on_padding(call.name, x) else x).run()


@padding_rule("xla::zeros", CONVERT, GRADIENT_OF, "xla::resolve", "xla::fit", SHARD, "xla::optimization_barrier")
@padding_rule("cumsum", "cumprod", "cummax", "cummin", "logcumsumexp", "_logcumsumexp", "tril", "triu")
def as_it_is(call: PaddedCall) -> Any:
    return call.run()


@padding_rule("glu", "glu_backward", "glu_jvp", "linalg_cross")
def along_a_fixed_dimension(call: PaddedCall) -> Any:
    require_fixed(*(x.shape[call["dim"]] for x in call.tensors()))
    return call.run()


@padding_rule("_amp_foreach_non_finite_check_and_unscale_")
def unscale(call: PaddedCall) -> Any:
    return call.masked(0).run()
