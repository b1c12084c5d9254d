"""Convolutions of one to three dimensions, plain and transposed, with their gradients."""

from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext

import jax
import jax.numpy as jnp
from jax import Array, lax

from lazyxla._lowering import processor
from lazyxla._lowering.algorithms.column_correlation import ColumnCorrelation
from lazyxla._lowering.algorithms.correlation import Correlation, SymbolicCorrelation, as_kernel, as_weight
from lazyxla._lowering.algorithms.depthwise import DepthwiseCorrelation
from lazyxla._lowering.algorithms.matrix_correlation import MatrixCorrelation
from lazyxla._lowering.algorithms.products import multiplied_as, precision_for
from lazyxla._lowering.axes import Ints, channels_last, is_symbolic, per_axis
from lazyxla._lowering.channel_order import settled
from lazyxla._lowering.context import Context
from lazyxla._lowering.dtypes import cast, is_inexact, widen
from lazyxla._lowering.fusion import unfused
from lazyxla._lowering.registry import lowering


def _correlation(
    ctx: Context, x: Array, y_shape: Ints, weight: Array, transposed: bool, groups: int, *options: Ints
) -> Correlation:
    taps = weight.shape[2:]
    stride, padding, dilation, extra = (per_axis(values, len(taps)) for values in options)
    edges = [(width, width - extra[axis] if transposed else width) for axis, width in enumerate(padding)]
    if is_symbolic(*x.shape[2:]):
        return SymbolicCorrelation(taps, stride, edges, dilation, groups)
    maps = Correlation(taps, stride, edges, dilation, groups)
    # The GPU's libraries have no integer convolutions.
    if ctx.platform != "cpu" and is_inexact(weight.dtype):
        return maps
    return _form_for_the_cpu(ctx, maps, weight.shape, x.shape if transposed else y_shape)


def _form_for_the_cpu(ctx: Context, maps: Correlation, weight: Ints, output: Ints) -> Correlation:
    if DepthwiseCorrelation.suits(ctx, maps, weight):
        return DepthwiseCorrelation(**vars(maps), ctx=ctx)
    if maps.groups == 1 and ColumnCorrelation.suits(ctx, weight, output):
        return ColumnCorrelation(**vars(maps), ctx=ctx)
    return MatrixCorrelation(**vars(maps), ctx=ctx)


def _precision(ctx: Context, x: Array) -> AbstractContextManager[None]:
    """For the convolutions of an operand like `x`, including those that JAX derives."""
    if ctx.platform == "cpu":
        return nullcontext()
    return jax.default_matmul_precision("default" if precision_for(x.dtype) else ctx.options.precision.convolutions)


def _operand(ctx: Context, maps: Correlation, x: Array) -> Array:
    """`x` in the dtype that `maps` multiplies fastest."""
    if ctx.platform != "cpu" and ctx.options.chip:  # An export, which has no chip, may run on the CPU too.
        return multiplied_as(ctx.options.precision.convolutions, x)
    is_native = x.dtype == jnp.bfloat16 and maps.groups == 1 and processor.multiplies_bfloat16()
    return x if is_native and isinstance(maps, MatrixCorrelation | ColumnCorrelation) else widen(x)


def _kernel(ctx: Context, maps: Correlation, weight: Array) -> Array:
    return as_kernel(_operand(ctx, maps, weight))


@lowering("convolution", "_convolution")
def convolution(
    ctx: Context,
    x: Array,
    weight: Array,
    bias: Array | None,
    stride: Ints,
    padding: Ints,
    dilation: Ints,
    transposed: bool,
    output_padding: Ints,
    groups: int,
    *cudnn_flags: bool,
) -> Array:
    maps = _correlation(ctx, x, ctx.out.shape, weight, transposed, groups, stride, padding, dilation, output_padding)
    x, kernel = _operand(ctx, maps, channels_last(x)), _kernel(ctx, maps, weight)

    def convolved() -> Array:
        if x.size == 0:
            y = channels_last(widen(jnp.zeros_like(ctx.out)))
        else:
            y = maps.input(x, kernel, ctx.out.shape[2:]) if transposed else maps.output(x, kernel)
        if bias is not None:
            # An accelerator's narrow result takes its bias as it is, so that one kernel can do both.
            y += bias if bias.dtype == y.dtype else widen(bias)
        return cast(y, ctx.out.dtype)

    with _precision(ctx, x):
        return jnp.moveaxis(settled(ctx, convolved), -1, 1)


@lowering("convolution_backward")
def convolution_backward(
    ctx: Context,
    grad: Array,
    x: Array,
    weight: Array,
    bias_sizes: Ints | None,
    stride: Ints,
    padding: Ints,
    dilation: Ints,
    transposed: bool,
    output_padding: Ints,
    groups: int,
    output_mask: Sequence[bool],
) -> tuple[Array | None, ...]:
    if x.size == 0 or grad.size == 0:
        return tuple(None if out is None else jnp.zeros_like(out) for out in ctx.outs)
    maps = _correlation(ctx, x, grad.shape, weight, transposed, groups, stride, padding, dilation, output_padding)
    exact_grad = channels_last(grad)
    grad, x = _operand(ctx, maps, exact_grad), _operand(ctx, maps, channels_last(x))

    # The CPU returns some gradients that were not asked for, so the results decide and not the mask.
    def gradients(filters: Array) -> tuple[Array | None, Array | None]:
        kernel, grad_x, grad_weight = _kernel(ctx, maps, filters.reshape(weight.shape)), None, None
        if ctx.outs[0] is not None:
            grad_x = maps.output(grad, kernel) if transposed else maps.input(grad, kernel, x.shape[1:-1])
        if ctx.outs[1] is not None:
            grad_weight = as_weight(maps.kernel(grad, x) if transposed else maps.kernel(x, grad))
        return grad_x, grad_weight

    def rounded_gradients() -> list[Array | None]:
        # An optimizer then reads a large gradient in its own order, and overwrites the weight without a copy.
        # As a matrix, the weight's cast under autocast is a long loop, and not one along three taps.
        results = unfused(ctx, gradients, lax.collapse(weight, 1))
        return [None if result is None else cast(result, out.dtype) for result, out in zip(results, ctx.outs)]

    with _precision(ctx, x):
        grad_x, grad_weight = settled(ctx, rounded_gradients)
    grad_bias = None if ctx.outs[2] is None else widen(exact_grad).sum(tuple(range(grad.ndim - 1)))
    return None if grad_x is None else jnp.moveaxis(grad_x, -1, 1), grad_weight, grad_bias
