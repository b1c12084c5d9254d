"""Deformable convolution, one tap of the kernel at a time, so that it holds no more than one copy of the images."""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from lazyxla._lowering.algorithms.products import product
from lazyxla._lowering.algorithms.subscripts import read_or_zero
from lazyxla._lowering.axes import channels_last, position_dtype, positions
from lazyxla._lowering.context import Context
from lazyxla._lowering.dtypes import cast, widen
from lazyxla._lowering.padding.call import PaddedCall
from lazyxla._lowering.padding.table import padding_rule
from lazyxla._lowering.padding.values import require_fixed
from lazyxla._lowering.registry import lowering


class _Options(NamedTuple):
    stride_y: int
    stride_x: int
    padding_y: int
    padding_x: int
    dilation_y: int
    dilation_x: int
    groups: int
    offset_groups: int
    uses_mask: bool


class _Tap(NamedTuple):
    """What one tap of the kernel takes from the operands. With a leading axis, what all taps take."""

    #: (group, output channel, input channel)
    weight: Array
    #: (image, y, x, offset group), for these three.
    down: Array
    across: Array
    mask: Array | None


def _taps(weight: Array, offset: Array, mask: Array, options: _Options) -> _Tap:
    outputs, inputs, rows, columns = weight.shape
    batch, _, height, width = offset.shape

    def by_tap(x: Array, parts: int) -> Array:
        split = widen(x).reshape(batch, options.offset_groups, rows * columns, parts, height, width)
        return split.transpose(3, 2, 0, 4, 5, 1)

    grouped = widen(weight).reshape(options.groups, outputs // options.groups, inputs, rows * columns)
    down, across = by_tap(offset, 2)
    return _Tap(jnp.moveaxis(grouped, -1, 0), down, across, by_tap(mask, 1)[0] if options.uses_mask else None)


def _neighbours(place: Array, size: int) -> list[tuple[Array, Array]]:
    """The two pixels around each place, with their weights. Those outside the image count as zeros."""
    place = jnp.clip(place, -2, size + 1)
    low = jnp.floor(place)
    return [(cast(low, jnp.int32), 1 - (place - low)), (cast(low, jnp.int32) + 1, place - low)]


def _apply_tap(ctx: Context, options: _Options, columns: int, number: Array, images: Array, tap: _Tap) -> Array:
    """One tap's share of the result. That and `images` have their channels last."""
    batch, height, width, channels = images.shape
    table = images.reshape(batch * height * width * options.offset_groups, channels // options.offset_groups)
    image, y, x, group = (cast(positions(tap.down.shape, axis), position_dtype(images.size)) for axis in range(4))
    y = cast(y * options.stride_y - options.padding_y + number // columns * options.dilation_y, table.dtype)
    x = cast(x * options.stride_x - options.padding_x + number % columns * options.dilation_x, table.dtype)
    samples = jnp.zeros((), table.dtype)
    for row, row_weight in _neighbours(y + tap.down, height):
        for column, column_weight in _neighbours(x + tap.across, width):
            is_inside = (row >= 0) & (row < height) & (column >= 0) & (column < width)
            place = ((image * height + row) * width + column) * options.offset_groups + group
            pixels = read_or_zero(table, jnp.where(is_inside, place, table.shape[0]))
            samples += (row_weight * column_weight)[..., None] * pixels
    if tap.mask is not None:
        samples *= tap.mask[..., None]
    grouped = samples.reshape(-1, options.groups, channels // options.groups).swapaxes(0, 1)
    return product(ctx, "gri,goi->gro", grouped, tap.weight).swapaxes(0, 1).reshape(*tap.down.shape[:3], -1)


@lowering("torchvision::deform_conv2d")
def deform_conv2d(ctx: Context, x: Array, weight: Array, offset: Array, mask: Array, bias: Array, *rest: Any) -> Array:
    options, images = _Options(*rest), channels_last(widen(x))

    def add_tap(total: Array, numbered: tuple[Array, _Tap]) -> tuple[Array, None]:
        return total + _apply_tap(ctx, options, weight.shape[3], numbered[0], images, numbered[1]), None

    taps = _taps(weight, offset, mask, options)
    start = jnp.broadcast_to(cast(bias, images.dtype), (*taps.down.shape[1:4], weight.shape[0]))
    return jnp.moveaxis(lax.scan(add_tap, start, (jnp.arange(len(taps.weight)), taps))[0], -1, 1)


@lowering("torchvision::_deform_conv2d_backward")
def deform_conv2d_backward(
    ctx: Context, grad: Array, x: Array, weight: Array, offset: Array, mask: Array, bias: Array, *rest: Any
) -> tuple[Array, ...]:
    if 0 in (x.size, grad.size):
        return tuple(jnp.zeros(out.shape, out.dtype) for out in ctx.outs)
    options, images, grad = _Options(*rest), channels_last(widen(x)), channels_last(widen(grad))

    def add_tap(total: Array, numbered: tuple[Array, _Tap]) -> tuple[Array, _Tap]:
        apply = functools.partial(_apply_tap, ctx, options, weight.shape[3], numbered[0])
        of_images, of_tap = jax.vjp(apply, images, numbered[1])[1](grad)
        return total + of_images, of_tap

    taps, from_taps = jax.vjp(functools.partial(_taps, options=options), widen(weight), widen(offset), widen(mask))
    of_images, of_taps = lax.scan(add_tap, jnp.zeros_like(images), (jnp.arange(len(taps.weight)), taps))
    return jnp.moveaxis(of_images, -1, 1), *from_taps(of_taps), grad.sum((0, 1, 2))


@padding_rule("torchvision::deform_conv2d", "torchvision::_deform_conv2d_backward")
def padded_deform_conv2d(call: PaddedCall) -> Any:
    """Zeros past the real size of an image are what the op itself finds there."""
    require_fixed(*call["weight"].shape, call["input"].shape[1], call["offset"].shape[1])
    return call.masked(0).run()
