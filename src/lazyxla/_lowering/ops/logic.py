"""Comparisons, logical and bitwise ops, and ops that choose between their operands."""

from collections.abc import Callable
from functools import partial

import jax.numpy as jnp
from jax import Array

from lazyxla._lowering.context import Context
from lazyxla._lowering.dtypes import cast
from lazyxla._lowering.elementwise import nan_safe_max, nan_safe_min, pointwise, promoted
from lazyxla._lowering.registry import lowering

COMPARISONS = {
    "eq": jnp.equal,
    "ne": jnp.not_equal,
    "lt": jnp.less,
    "le": jnp.less_equal,
    "gt": jnp.greater,
    "ge": jnp.greater_equal,
}
#: The operand keeps its own dtype, since the result is bool.
PREDICATES: dict[str, Callable[..., Array]] = {
    "isinf": jnp.isinf,
    "isnan": jnp.isnan,
    "isneginf": jnp.isneginf,
    "isposinf": jnp.isposinf,
    "signbit": jnp.signbit,
}
#: Exact in every dtype, so half types need no widening.
FORMULAS: dict[str, Callable[..., Array]] = {
    "bitwise_and.Tensor bitwise_and.Scalar bitwise_and.Scalar_Tensor": jnp.bitwise_and,
    "bitwise_or.Tensor bitwise_or.Scalar bitwise_or.Scalar_Tensor": jnp.bitwise_or,
    "bitwise_xor.Tensor bitwise_xor.Scalar bitwise_xor.Scalar_Tensor": jnp.bitwise_xor,
    "bitwise_left_shift.Tensor bitwise_left_shift.Tensor_Scalar bitwise_left_shift.Scalar_Tensor": jnp.left_shift,
    "bitwise_right_shift.Tensor bitwise_right_shift.Tensor_Scalar bitwise_right_shift.Scalar_Tensor": jnp.right_shift,
    "__lshift__.Tensor __lshift__.Scalar": jnp.left_shift,
    "__rshift__.Tensor __rshift__.Scalar": jnp.right_shift,
    "logical_and": jnp.logical_and,
    "logical_not": jnp.logical_not,
    "logical_or": jnp.logical_or,
    "logical_xor": jnp.logical_xor,
    "maximum clamp_min clamp_min.Tensor": nan_safe_max,
    "minimum clamp_max clamp_max.Tensor": nan_safe_min,
    "fmax": jnp.fmax,
    "fmin": jnp.fmin,
    "heaviside": lambda x, at_zero: jnp.where(x == 0, at_zero, x > 0),
}


def compare(relation: Callable[[Array, Array], Array], ctx: Context, x: Array, y: Array) -> Array:
    return relation(*promoted(ctx, x, y))


for name, relation in COMPARISONS.items():
    lowering(f"{name}.Tensor", f"{name}.Scalar")(partial(compare, relation))
for name, predicate in PREDICATES.items():
    pointwise(name, convert=lambda x, dtype: x)(predicate)
for names, formula in FORMULAS.items():
    pointwise(*names.split(), convert=cast)(formula)


@pointwise("clamp", "clamp.Tensor", "hardtanh", convert=cast)
def clamp(x: Array, low: Array | None, high: Array | None) -> Array:
    x = x if low is None else nan_safe_max(x, low)
    return x if high is None else nan_safe_min(x, high)


@lowering("where.self")
def where(ctx: Context, condition: Array, x: Array, y: Array) -> Array:
    return jnp.where(condition, cast(x, ctx.out.dtype), cast(y, ctx.out.dtype))


@lowering("masked_fill.Scalar", "masked_fill.Tensor")
def masked_fill(ctx: Context, x: Array, mask: Array, value: Array) -> Array:
    return where(ctx, mask, value, x)
