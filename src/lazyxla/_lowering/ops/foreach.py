"""Ops on lists of tensors, each recorded as one node."""

import math
from functools import partial

import jax.numpy as jnp
from jax import Array, ShapeDtypeStruct
from jax.typing import DTypeLike

from lazyxla._lowering.context import Context
from lazyxla._lowering.dtypes import cast, is_float, widen
from lazyxla._lowering.registry import LOWERINGS, lowering, qualify

UNARY = """abs acos asin atan ceil cos cosh erf erfc exp expm1 floor frac lgamma log log10 log1p log2 neg reciprocal
round rsqrt sigmoid sign sin sinh sqrt tan tanh trunc"""

#: The op that each overload applies to every position of its lists.
PER_TENSOR = {
    **{name: name for name in UNARY.split()},
    "add.List add.Tensor": "add.Tensor",
    "sub.List": "sub.Tensor",
    "mul.List mul.Tensor mul.Scalar mul.ScalarList": "mul.Tensor",
    "div.List div.Tensor div.Scalar div.ScalarList": "div.Tensor",
    "addcdiv.Scalar addcdiv.ScalarList": "addcdiv",
    "addcmul.Scalar addcmul.ScalarList": "addcmul",
    "clamp_max.List clamp_max.Scalar clamp_max.ScalarList minimum.List minimum.Scalar minimum.ScalarList": "minimum",
    "clamp_min.List clamp_min.Scalar clamp_min.ScalarList maximum.List maximum.Scalar maximum.ScalarList": "maximum",
    "lerp.List lerp.Scalar lerp.ScalarList": "lerp.Tensor",
    "pow.List pow.ScalarAndTensor": "pow.Tensor_Tensor",
    "pow.ScalarList": "pow.Tensor_Scalar",
    "mm": "mm",
}


def for_each(op: str, ctx: Context, *args: object) -> list[Array]:
    """Lowers `op` at each position of the lists. An argument that is not a list is the same at every position."""
    lower = LOWERINGS[qualify(op)].function
    return [
        lower(ctx.with_outs(out), *(arg[index] if isinstance(arg, list | tuple) else arg for arg in args))
        for index, out in enumerate(ctx.outs[0])
    ]


def for_each_unscaled(op: str, ctx: Context, tensors: list[Array], other: list[Array] | Array) -> list[Array]:
    """For the overloads of `add` and `sub` that have no `alpha`."""
    return for_each(op, ctx, tensors, other, jnp.asarray(1))


for overloads, op in PER_TENSOR.items():
    lowering(*(f"_foreach_{overload}" for overload in overloads.split()))(partial(for_each, op))
for op in ("add", "sub"):
    lowering(f"_foreach_{op}.Scalar", f"_foreach_{op}.ScalarList")(partial(for_each_unscaled, f"{op}.Tensor"))
lowering("_foreach_pow.Scalar", specialized=("exponent",))(partial(for_each, "pow.Tensor_Scalar"))


@lowering("_foreach_zero_", like=("self",))
def zero(ctx: Context, targets: list[ShapeDtypeStruct]) -> list[Array]:
    return [jnp.zeros_like(target) for target in targets]


@lowering("_foreach_copy_", like=("self",))
def copy(ctx: Context, targets: list[ShapeDtypeStruct], sources: list[Array], non_blocking: bool) -> list[Array]:
    return [jnp.broadcast_to(cast(source, target.dtype), target.shape) for target, source in zip(targets, sources)]


@lowering("_foreach_clone")
def clone(ctx: Context, tensors: list[Array], memory_format: None) -> list[Array]:
    return list(tensors)


def keeping_nan(extreme: Array, x: Array) -> Array:
    """XLA's `max` and `min` reductions can drop NaN."""
    return jnp.where(jnp.isnan(x).any(), math.nan, extreme) if is_float(x.dtype) else extreme


@lowering("_foreach_max")
def maximum(ctx: Context, tensors: list[Array]) -> list[Array]:
    return [keeping_nan(x.max(), x) for x in tensors]


def magnitudes(x: Array, dtype: DTypeLike | None) -> Array:
    return jnp.abs(widen(x if dtype is None else cast(x, dtype)))


def power_sum(sizes: Array, order: float) -> Array:
    return jnp.sum(sizes if order == 1 else sizes * sizes if order == 2 else sizes ** float(order))


def vector_norm(sizes: Array, order: float) -> Array:
    if order == 0:
        return jnp.sum(sizes != 0)
    if math.isinf(order):
        return keeping_nan(sizes.max(initial=0) if order > 0 else sizes.min(initial=math.inf), sizes)
    total = power_sum(sizes, order)
    return jnp.sqrt(total) if order == 2 else total ** (1 / order)


@lowering("_foreach_norm.Scalar", static=("ord",))
def norm(ctx: Context, tensors: list[Array], order: float, dtype: DTypeLike | None) -> list[Array]:
    return [vector_norm(magnitudes(x, dtype), order) for x in tensors]


@lowering("_foreach_powsum.Scalar", static=("ord",))
def powsum(ctx: Context, tensors: list[Array], order: float, dtype: DTypeLike | None) -> list[Array]:
    return [power_sum(magnitudes(x, dtype), order) for x in tensors]
