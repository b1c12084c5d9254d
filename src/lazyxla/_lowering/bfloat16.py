"""The cast from float32 to bfloat16, as a primitive of JAX's, so that the CPU can have a form of its own."""

import functools

import jax.numpy as jnp
from jax import Array, lax
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

#: On the CPU no rewrite looks through its result, which therefore needs no `rounding.settle`.
ROUND = Primitive("round_to_bfloat16")

_QUIET_NAN = 0x7FC0


def rounded(x: Array) -> Array:
    """The bfloat16 nearest to each float32."""
    _register_rules()
    result: Array = ROUND.bind(x)
    return result


def _by_conversion(x: Array) -> Array:
    return lax.convert_element_type(x, jnp.bfloat16)


def _by_bits(x: Array) -> Array:
    """Beside a large reduction XLA:CPU gives a cast and the cast back to YNNPACK, which skips both.

    A select between the two would prevent that, but XLA:CPU computes it in float32, and so would round once more.
    """
    bits = lax.bitcast_convert_type(x, jnp.uint32)
    ties_to_even = (bits + (0x7FFF + ((bits >> 16) & 1))) >> 16
    return lax.bitcast_convert_type(jnp.where(x != x, _QUIET_NAN, ties_to_even).astype(jnp.uint16), jnp.bfloat16)


@functools.cache
def _register_rules() -> None:
    """At the first use, since importing a module must change nothing in JAX."""
    ROUND.def_impl(_by_bits)
    ROUND.def_abstract_eval(lambda x: x.update(dtype=jnp.dtype(jnp.bfloat16), weak_type=False))
    ad.deflinear(ROUND, lambda grad: [grad.astype(jnp.float32)])
    batching.defvectorized(ROUND)
    mlir.register_lowering(ROUND, mlir.lower_fun(_by_conversion, multiple_results=False))
    mlir.register_lowering(ROUND, mlir.lower_fun(_by_bits, multiple_results=False), platform="cpu")
