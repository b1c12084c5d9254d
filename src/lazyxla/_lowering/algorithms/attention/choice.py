"""Chooses between a library's kernel and the blocked form. Both passes of one call choose alike."""

from collections.abc import Callable
from types import ModuleType
from typing import TypeVar

import jax.numpy as jnp

from lazyxla._lowering.algorithms.attention import blocked, cudnn, pallas, partitioning
from lazyxla._lowering.algorithms.attention.problem import FEATURES, Afterwards, Gradients, Operands, Options, Outcome
from lazyxla._lowering.algorithms.products import multiplied_as
from lazyxla._lowering.context import Context
from lazyxla._lowering.dtypes import cast, widen

Results = TypeVar("Results")

_LIBRARIES = {"cuda": cudnn, "tpu": pallas}


def forward(ctx: Context, operands: Operands, options: Options) -> Outcome:
    operands = _in_the_precision_asked_for(ctx, operands)
    if (library := _library_for(ctx, operands, options)) is None:
        return blocked.forward(ctx, operands, options)
    operands, scale = _with_constant_scale(operands, options)
    outcome: Outcome = _call(ctx, lambda operands: library.forward(ctx, operands, options, scale), operands)
    return outcome


def backward(
    ctx: Context,
    operands: Operands,
    options: Options,
    after: Afterwards,
    wants_mask: bool = False,
    renormalizes: bool = False,
) -> Gradients:
    """`renormalizes` asks for the gradient of PyTorch's unfused form, which differs where a bias is huge."""
    operands = _in_the_precision_asked_for(ctx, operands)
    after = after._replace(grad=cast(after.grad, operands.query.dtype))
    has_bias = operands.mask is not None and operands.mask.dtype != jnp.bool_
    if wants_mask or (renormalizes and has_bias) or (library := _library_for(ctx, operands, options)) is None:
        return blocked.backward(
            ctx, operands, options, after._replace(logsumexp=None) if renormalizes else after, wants_mask
        )
    scaled, scale = _with_constant_scale(operands, options)
    after = after._replace(output=cast(after.output, operands.query.dtype))
    gradients: Gradients = _call(ctx, lambda x, after: library.backward(ctx, x, options, scale, after), scaled, after)
    if options.scale is None:
        return gradients
    return gradients._replace(query=widen(gradients.query) * options.factor(operands.query))


def _in_the_precision_asked_for(ctx: Context, operands: Operands) -> Operands:
    if ctx.platform == "cpu":
        return operands
    query, key, value = (multiplied_as(ctx.options.precision.products, x) for x in operands[:3])
    return operands._replace(query=query, key=key, value=value)


def _library_for(ctx: Context, operands: Operands, options: Options) -> ModuleType | None:
    """Neither library can drop the weights that a seed of ours names."""
    library, mask = _LIBRARIES.get(ctx.platform), operands.mask
    if library is None or options.dropout or not operands.score_count:
        return None
    is_mask_exact = mask is None or mask.dtype in (jnp.bool_, operands.query.dtype)
    return library if is_mask_exact and library.suits(ctx, operands, options) else None


def _with_constant_scale(operands: Operands, options: Options) -> tuple[Operands, float]:
    """The kernels compile their scale in. Any but the default is an argument of the program, and scales the query."""
    query = operands.query
    if options.scale is None:
        return operands, query.shape[FEATURES] ** -0.5
    return operands._replace(query=cast(widen(query) * options.factor(query), query.dtype)), 1.0


def _call(ctx: Context, function: Callable[..., Results], operands: Operands, *others: Afterwards) -> Results:
    if ctx.options.is_partitioned:
        return partitioning.on_each_device(function, operands, *others)
    return function(operands, *others)
