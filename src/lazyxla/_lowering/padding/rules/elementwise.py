"""Ops in which no real element depends on a later one, so that they may ignore the padding. Factories are such ops."""

from typing import Any

import jax.numpy as jnp
from jax import Array, lax

from lazyxla._ir.op import CONVERT, GRADIENT_OF, SHARD
from lazyxla._lowering.algorithms import bitstream
from lazyxla._lowering.dtypes import cast, is_inexact, opmath
from lazyxla._lowering.elementwise import exact_divide, rounded_to
from lazyxla._lowering.padding.call import PaddedCall
from lazyxla._lowering.padding.table import POINTWISE, padding_rule
from lazyxla._lowering.padding.values import Padded, real, require_fixed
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
_INTEGER_HAZARDS = ("div", "floor_divide", "remainder", "fmod", "pow")
_HAZARDS = ("bernoulli", "poisson", "binomial", "normal", "polynomial", "gamma", "zeta", "dirichlet")


def _could_trip_on_padding(name: str, x: Padded) -> bool:
    """Whether the op checks this operand, as it does an integer divisor, or loops for as long as its values need."""
    if name.removeprefix("_foreach_").removesuffix("_") in _INTEGER_HAZARDS:
        return not is_inexact(x.dtype)
    return any(part in name for part in _HAZARDS)


@padding_rule(POINTWISE, *_UNTAGGED, *_POINTWISE_LISTS, "normal", varying=("size",))
def pointwise(call: PaddedCall) -> Any:
    return call.with_each(lambda x: x.masked(1) if _could_trip_on_padding(call.name, x) else x).run()


@padding_rule("xla::zeros", CONVERT, GRADIENT_OF, "xla::resolve", SHARD, "xla::optimization_barrier")
@padding_rule(
    "cumsum", "cumprod", "cummax", "cummin", "logcumsumexp", "_logcumsumexp", "tril", "triu", "arange", "range"
)
@padding_rule(
    "zeros", "ones", "full", "new_zeros", "new_ones", "new_full", "rand", "randn", "randint", varying=("size",)
)
@padding_rule("eye", varying=("n", "m"))
def as_it_is(call: PaddedCall) -> Any:
    return call.run()


@padding_rule("glu", "glu_backward", "glu_jvp", "linalg_cross")
def along_a_fixed_dimension(call: PaddedCall) -> Any:
    require_fixed(*(x.shape[call["dim"]] for x in call.tensors()))
    return call.run()


@padding_rule("_sample_dirichlet")
def dirichlet(call: PaddedCall) -> Any:
    require_fixed(*call.out.shape[-1:])
    return pointwise(call)


@padding_rule("linspace", varying=("steps",))
def linspace(call: PaddedCall) -> Array:
    dtype, (length,) = call.out.dtype, call.out.array.shape
    wide = opmath(dtype) if is_inexact(dtype) else jnp.float64
    start, end = (cast(rounded_to(x.array, dtype), wide) for x in call.args[:2])
    steps, index = real(call["steps"]), lax.iota(jnp.int64, length)
    step = exact_divide(end - start, cast(jnp.maximum(steps - 1, 1), wide))
    rising, falling = start + step * cast(index, wide), end - step * cast(steps - 1 - index, wide)
    return jnp.where(index < jnp.maximum(steps // 2, 1), rising, falling)


@padding_rule("randperm", varying=("n",))
def randperm(call: PaddedCall) -> Array:
    keys = Padded(bitstream.bits(call.ctx.seed, call.out.array.shape), call.out.shape)
    return jnp.argsort(keys.masked(~jnp.uint64(0)).array, stable=False)


@padding_rule("multinomial", varying=("num_samples",))
def multinomial(call: PaddedCall) -> Array:
    weights, samples = call["self"], call["num_samples"]
    # A padded class has no chance, and a padded row has a valid distribution.
    weights = weights.masked(0, [-1]).masked(1, range(weights.ndim - 1))
    if samples == 1 or not call["replacement"]:
        *rows, classes = weights.array.shape
        call, weights = call.drawing(weights.shape), weights.fitted([*rows, max(classes, call.out.array.shape[-1])])
    return call.run(self=weights)
