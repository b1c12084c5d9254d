"""Random ops that are not pointwise. A seed must give the numbers that it gives at the exact shape."""

import jax.numpy as jnp
from jax import Array

from lazyxla._lowering.algorithms import bitstream
from lazyxla._lowering.padding.call import PaddedCall
from lazyxla._lowering.padding.table import padding_rule
from lazyxla._lowering.padding.values import Padded, require_fixed


@padding_rule("rand", "randn", "randint", varying=("size",))
def at_bounds(call: PaddedCall) -> Array:
    return call.run()


@padding_rule("_sample_dirichlet")
def dirichlet(call: PaddedCall) -> Array:
    # The shares are divided by their sum, whose rounding would depend on the bound.
    require_fixed(*call.out.shape[-1:])
    return call.masked(1).run()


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
