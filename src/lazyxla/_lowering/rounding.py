"""Makes each op's result a rounded value of its dtype before the next op reads it.

XLA sees no border between two ops. It fuses a product into the next sum without rounding the product, and it rewrites
`a / b / c` as `a / (b * c)` and `log(exp(x))` as `x`. A tensor with two readers can then have two values, so that
`y - y.min()` is negative. No option turns this off, and XLA:CPU drops its barriers before it fuses. A select that
depends on the value hides the arithmetic behind it from XLA and from LLVM alike.
"""

import enum
import math
from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.extend.core import Jaxpr, JaxprEqn, Var

from lazyxla._lowering import bfloat16
from lazyxla._lowering.dtypes import is_complex, is_inexact
from lazyxla._lowering.fusion import marks_unfused_result

#: Primitives that only move, choose or negate their operands' values. XLA's rewrites can look through them.
_EXACT_NAMES = """abs bitcast_convert_type broadcast_in_dim complex concatenate conj copy dynamic_slice
dynamic_update_slice gather imag iota max min neg optimization_barrier pad real reduce_max reduce_min reshape rev
scatter select_n sharding_constraint slice sort split squeeze stop_gradient transpose"""
_EXACT = frozenset(_EXACT_NAMES.split())
_LIBRARY_NAMES = """all_gather all_to_all custom_partitioning dot_product_attention_bwd dot_product_attention_fwd
pallas_call ppermute psum reduce_scatter"""
_LIBRARY_CALLS = frozenset(_LIBRARY_NAMES.split())


class _Kind(enum.Enum):
    #: An input, or another value that no later op can be regrouped with.
    SETTLED = enum.auto()
    #: A settled value that comes straight from a matrix product or a convolution.
    PRODUCT = enum.auto()
    #: The result of arithmetic.
    OPEN = enum.auto()
    #: `x != x`. A select on this test is what `settle` makes.
    NAN_TEST = enum.auto()


@jax.jit
def settle(x: Array) -> Array:
    """`x`, in a form that the compiler cannot regroup with the arithmetic that follows."""
    if is_complex(x.dtype):
        return lax.complex(settle(x.real), settle(x.imag))
    # Twice a NaN is the same NaN. With a constant here, LLVM could move the next op into the select.
    return lax.select(x != x, x + x, x)


def open_results(program: Jaxpr, platform: str) -> list[bool]:
    """For each result of a lowering, whether it needs `settle`. Views, copies and matrix products do not."""
    return [kind is _Kind.OPEN for kind in _result_kinds(program, [_Kind.SETTLED] * len(program.invars), platform)]


def _result_kinds(program: Jaxpr, inputs: Sequence[_Kind], platform: str) -> list[_Kind]:
    kinds = dict(zip(program.invars, inputs))

    def kind_of(value: object) -> _Kind:
        return kinds.get(value, _Kind.SETTLED) if isinstance(value, Var) else _Kind.SETTLED

    for equation in program.eqns:
        operands = list(map(kind_of, equation.invars))
        if equation.primitive.name == "jit":
            kinds.update(zip(equation.outvars, _result_kinds(equation.params["jaxpr"].jaxpr, operands, platform)))
        else:
            kinds.update((result, _kind(equation, operands, result, platform)) for result in equation.outvars)
    return list(map(kind_of, program.outvars))


def _kind(equation: JaxprEqn, operands: list[_Kind], result: Var, platform: str) -> _Kind:
    name, dtype = equation.primitive.name, getattr(result.aval, "dtype", jnp.bool_)
    if name == "ne" and equation.invars[0] is equation.invars[1]:
        return _Kind.NAN_TEST
    if (
        not is_inexact(dtype)
        or marks_unfused_result(equation)
        or (name == "select_n" and operands[0] is _Kind.NAN_TEST)
    ):
        return _Kind.SETTLED
    if _is_sum_of_products(equation):
        return _Kind.PRODUCT
    if platform != "cpu" and _ends_an_accelerators_kernel(equation, operands):
        return _Kind.SETTLED
    if equation.primitive is bfloat16.ROUND:
        return _Kind.OPEN if platform != "cpu" and _Kind.OPEN in operands else _Kind.SETTLED
    if name in _EXACT or (name == "convert_element_type" and not _narrows(equation)):
        return _Kind.OPEN if _Kind.OPEN in operands else _Kind.SETTLED
    return _Kind.OPEN


def _ends_an_accelerators_kernel(equation: JaxprEqn, operands: list[_Kind]) -> bool:
    """Such a result is in memory before any op reads it, so a select would cost a pass and a copy."""
    name = equation.primitive.name
    is_bias = name == "add" and operands == [_Kind.PRODUCT, _Kind.SETTLED]
    is_loop = name == "scan" and isinstance(length := equation.params["length"], int) and length > 1
    return is_bias or is_loop or name in _LIBRARY_CALLS


def _narrows(conversion: JaxprEqn) -> bool:
    """Whether a cast rounds a float. XLA may merge that rounding with the arithmetic that follows."""
    before, after = _type(conversion.invars[0]).dtype, _type(conversion.outvars[0]).dtype
    return is_inexact(before) and before != after and after.itemsize <= before.itemsize


def _is_sum_of_products(equation: JaxprEqn) -> bool:
    """Whether `equation` is a matrix product or a convolution of several terms, which stays a kernel of its own."""
    if equation.primitive.name == "dot_general":
        (summed, _), _ = equation.params["dimension_numbers"]
        return math.prod(_type(equation.invars[0]).shape[axis] for axis in summed) != 1
    if equation.primitive.name == "conv_general_dilated":
        _, *summed = equation.params["dimension_numbers"].rhs_spec
        return math.prod(_type(equation.invars[1]).shape[axis] for axis in summed) != 1
    return False


def _type(value: object) -> jax.core.ShapedArray:
    return value.aval  # type: ignore[attr-defined]
