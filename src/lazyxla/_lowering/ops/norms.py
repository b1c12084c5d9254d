"""Layer, group and weight normalisation. RMS normalisation decomposes before it reaches the device."""

import jax.numpy as jnp
from jax import Array

from lazyxla._lowering.algorithms.normalizing import scale_and_shift, standardize
from lazyxla._lowering.axes import as_rows, other_axes
from lazyxla._lowering.context import Context, Counted
from lazyxla._lowering.dtypes import widen
from lazyxla._lowering.fusion import unfused
from lazyxla._lowering.registry import lowering

Results = tuple[Array | None, ...]


def _counted(ctx: Context, rows: Array) -> Counted | None:
    return ctx.counted and ctx.counted.arranged(lambda is_real: is_real.reshape(rows.shape))


def _standardize(ctx: Context, rows: Array, eps: Array) -> tuple[Array, Array, Array]:
    return standardize(rows, eps, _counted(ctx, rows))


def _standardize_backward(ctx: Context, grad: Array, standard: Array, rstd: Array) -> Array:
    mean = (_counted(ctx, grad) or Counted(grad.shape[-1])).mean
    return rstd * (grad - mean(grad, -1, keepdims=True) - standard * mean(grad * standard, -1, keepdims=True))


def _as_results(ctx: Context, *results: Array) -> Results:
    """The results in PyTorch's shapes, less those that were not asked for."""
    return tuple(None if out is None else result.reshape(out.shape) for result, out in zip(results, ctx.outs))


@lowering("native_layer_norm")
def native_layer_norm(
    ctx: Context, x: Array, shape: list[int], weight: Array | None, bias: Array | None, eps: Array
) -> Results:
    def normalize(rows: Array) -> tuple[Array, Array, Array]:
        standard, mean, rstd = _standardize(ctx, widen(rows), eps)
        return scale_and_shift(standard, weight, bias, standard.shape[1:]), mean, rstd

    # Otherwise the residual sum that gives `x` is repeated in each of the kernels that read it.
    return _as_results(ctx, *unfused(ctx, normalize, as_rows(x, len(shape))))


@lowering("native_layer_norm_backward")
def native_layer_norm_backward(
    ctx: Context, grad: Array, x: Array, shape: list[int], mean: Array, rstd: Array, weight: Array | None, *_: object
) -> Results:
    grad, x = as_rows(widen(grad), len(shape)), as_rows(widen(x), len(shape))
    mean, rstd = (widen(statistic).reshape(x.shape[0], 1) for statistic in (mean, rstd))

    def gradients(grad: Array) -> tuple[Array, Array, Array]:
        standard = (x - mean) * rstd
        grad_x = _standardize_backward(ctx, scale_and_shift(grad, weight, None, x.shape[1:]), standard, rstd)
        return grad_x, (grad * standard).sum(0), grad.sum(0)

    return _as_results(ctx, *unfused(ctx, gradients, grad))


@lowering("native_group_norm")
def native_group_norm(
    ctx: Context,
    x: Array,
    weight: Array | None,
    bias: Array | None,
    batch: int,
    channels: int,
    pixels: int,
    groups: int,
    eps: Array,
) -> Results:
    standard, mean, rstd = _standardize(ctx, widen(x).reshape(batch, groups, channels // groups * pixels), eps)
    y = scale_and_shift(standard.reshape(batch, channels, pixels), weight, bias, (channels, 1))
    return _as_results(ctx, y, mean, rstd)


@lowering("native_group_norm_backward")
def native_group_norm_backward(
    ctx: Context,
    grad: Array,
    x: Array,
    mean: Array,
    rstd: Array,
    weight: Array | None,
    batch: int,
    channels: int,
    pixels: int,
    groups: int,
    output_mask: list[bool],
) -> Results:
    by_group, by_channel = (batch, groups, channels // groups * pixels), (batch, channels, pixels)
    grad = widen(grad).reshape(by_channel)
    mean, rstd = (widen(statistic).reshape(batch, groups, 1) for statistic in (mean, rstd))
    standard = (widen(x).reshape(by_group) - mean) * rstd
    grad_x = _standardize_backward(
        ctx, scale_and_shift(grad, weight, None, (channels, 1)).reshape(by_group), standard, rstd
    )
    return _as_results(ctx, grad_x, (grad * standard.reshape(by_channel)).sum(2).sum(0), grad.sum(2).sum(0))


def _sum_except(x: Array, dim: int) -> Array:
    return x.sum(other_axes(x, dim), keepdims=True)


@lowering("_weight_norm_interface")
def weight_norm(ctx: Context, v: Array, g: Array, dim: int) -> Results:
    v = widen(v)
    norm = jnp.sqrt(_sum_except(v * v, dim))
    return _as_results(ctx, v * (widen(g).reshape(norm.shape) / norm), norm)


@lowering("_weight_norm_interface_backward")
def weight_norm_backward(ctx: Context, grad: Array, v: Array, g: Array, norm: Array, dim: int) -> Results:
    grad, v = widen(grad), widen(v)
    projection = _sum_except(grad * v, dim)
    g, norm = widen(g).reshape(projection.shape), widen(norm).reshape(projection.shape)
    return _as_results(ctx, g / norm * (grad - v * (projection / (norm * norm))), projection / norm)
