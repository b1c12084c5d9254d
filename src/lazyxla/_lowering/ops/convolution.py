"""Convolutions of one to three dimensions, plain and transposed, with their gradients."""

from collections.abc import Sequence

import jax.numpy as jnp
from jax import Array

from lazyxla._lowering.algorithms.correlation import Correlation, MatrixCorrelation, SymbolicCorrelation
from lazyxla._lowering.axes import Ints, channels_last, is_symbolic, per_axis
from lazyxla._lowering.context import Context
from lazyxla._lowering.dtypes import is_inexact, widen
from lazyxla._lowering.registry import lowering


def _correlation(ctx: Context, x: Array, weight: Array, transposed: bool, groups: int, *options: Ints) -> Correlation:
    taps = weight.shape[2:]
    stride, padding, dilation, extra = (per_axis(values, len(taps)) for values in options)
    edges = [(width, width - extra[axis] if transposed else width) for axis, width in enumerate(padding)]
    if is_symbolic(*x.shape[2:]):
        return SymbolicCorrelation(taps, stride, edges, dilation, groups)
    # The GPU's libraries have no integer convolutions.
    form = MatrixCorrelation if ctx.platform == "cpu" or not is_inexact(weight.dtype) else Correlation
    return form(taps, stride, edges, dilation, groups)


def _taps_first(weight: Array) -> Array:
    return jnp.moveaxis(widen(weight), (0, 1), (-1, -2))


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
    maps = _correlation(ctx, x, weight, transposed, groups, stride, padding, dilation, output_padding)
    x, kernel = channels_last(widen(x)), _taps_first(weight)
    if x.size == 0:
        y = channels_last(jnp.zeros(ctx.out.shape, x.dtype))
    else:
        y = maps.input(x, kernel, ctx.out.shape[2:]) if transposed else maps.output(x, kernel)
    return jnp.moveaxis(y if bias is None else y + widen(bias), -1, 1)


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
    maps = _correlation(ctx, x, weight, transposed, groups, stride, padding, dilation, output_padding)
    grad, x, kernel = channels_last(widen(grad)), channels_last(widen(x)), _taps_first(weight)
    grad_x = grad_weight = grad_bias = None
    # The CPU returns some gradients that were not asked for, so the results decide and not the mask.
    if ctx.outs[0] is not None:
        grad_x = maps.output(grad, kernel) if transposed else maps.input(grad, kernel, x.shape[1:-1])
        grad_x = jnp.moveaxis(grad_x, -1, 1)
    if ctx.outs[1] is not None:
        grad_weight = jnp.moveaxis(maps.kernel(grad, x) if transposed else maps.kernel(x, grad), (-1, -2), (0, 1))
    if ctx.outs[2] is not None:
        grad_bias = grad.sum(tuple(range(grad.ndim - 1)))
    return grad_x, grad_weight, grad_bias
