"""`roi_align` and `roi_pool`, their position-sensitive forms, and their gradients."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax.numpy as jnp
from jax import Array

from lazyxla._lowering.algorithms.subscripts import reduce_at
from lazyxla._lowering.axes import positions
from lazyxla._lowering.context import Context
from lazyxla._lowering.dtypes import cast
from lazyxla._lowering.padding.call import PaddedCall
from lazyxla._lowering.padding.table import padding_rule
from lazyxla._lowering.padding.values import real, require_fixed
from lazyxla._lowering.registry import lowering
from lazyxla._lowering.vision.bins import Axis, Walk, sampled, whole_pixels
from lazyxla._lowering.vision.regions import RealSizes, Regions

POOLS = ("roi_align", "roi_pool", "ps_roi_align", "ps_roi_pool")

_ROI_POOL = functools.partial(whole_pixels, includes_end=True)
# torchvision leaves out the last row and column of the image, but only in the forward pass.
_PS_ROI_POOL = functools.partial(whole_pixels, includes_end=False, margin=1)
_PS_ROI_POOL_BACKWARD = functools.partial(whole_pixels, includes_end=False)


def _roi_align(ratio: int, is_aligned: bool) -> Callable[[Axis], Walk]:
    return functools.partial(sampled, ratio=ratio, is_aligned=is_aligned, least_divisor=1)


def _ps_roi_align(ratio: int) -> Callable[[Axis], Walk]:
    return functools.partial(sampled, ratio=ratio, is_aligned=True, least_divisor=0)


def _regions(
    ctx: Context,
    shape: Sequence[int],
    boxes: Array,
    options: Sequence[Any],
    walk: Callable[[Axis], Walk],
    sizes: RealSizes | None,
) -> Regions:
    """`options` begin with the scale and the numbers of bins, as those of all these ops do."""
    scale, rows, columns = options[:3]
    sizes = sizes or RealSizes(boxes.shape[0], shape[0], *shape[2:])
    regions = Regions(ctx, boxes, scale, (rows, columns), shape, sizes, walk, "ps_roi" in ctx.name)
    if not ctx.name.endswith("_backward"):
        regions.check_images()
    return regions


def _channel_of_each_bin(ctx: Context) -> Array:
    _, channels, rows, columns = ctx.out.shape
    return jnp.arange(channels * rows * columns).reshape(1, channels, rows, columns)


@lowering("torchvision::roi_align")
def roi_align(ctx: Context, x: Array, boxes: Array, *options: Any, sizes: RealSizes | None = None) -> Array:
    return _regions(ctx, x.shape, boxes, options, _roi_align(*options[-2:]), sizes).means(x)


@lowering("torchvision::_roi_align_backward")
def roi_align_backward(ctx: Context, grad: Array, boxes: Array, *options: Any, sizes: RealSizes | None = None) -> Array:
    return _regions(ctx, ctx.out.shape, boxes, options, _roi_align(*options[-2:]), sizes).spread(grad)


@lowering("torchvision::roi_pool")
def roi_pool(ctx: Context, x: Array, boxes: Array, *options: Any, sizes: RealSizes | None = None) -> tuple[Array, ...]:
    return _regions(ctx, x.shape, boxes, options, _ROI_POOL, sizes).maxima(x)


@lowering("torchvision::_roi_pool_backward")
def roi_pool_backward(
    ctx: Context, grad: Array, boxes: Array, position: Array, *options: Any, sizes: RealSizes | None = None
) -> Array:
    count, width = (sizes.boxes, sizes.width) if sizes else (boxes.shape[0], ctx.out.shape[3])
    is_used = (position >= 0) & (positions(grad.shape, 0) < count)
    image = jnp.where(is_used, cast(boxes[:, 0], jnp.int32)[:, None, None, None], ctx.out.shape[0])
    y, x = jnp.divmod(position, jnp.maximum(cast(width, position.dtype), 1))
    return reduce_at(jnp.zeros(ctx.out.shape, grad.dtype), (image, positions(grad.shape, 1), y, x), grad, "sum")


@lowering("torchvision::ps_roi_align")
def ps_roi_align(
    ctx: Context, x: Array, boxes: Array, *options: Any, sizes: RealSizes | None = None
) -> tuple[Array, Array]:
    return _regions(ctx, x.shape, boxes, options, _ps_roi_align(options[3]), sizes).means(x), _channel_of_each_bin(ctx)


@lowering("torchvision::_ps_roi_align_backward")
def ps_roi_align_backward(
    ctx: Context, grad: Array, boxes: Array, channels: Array, *options: Any, sizes: RealSizes | None = None
) -> Array:
    """`channels` is what the forward pass gave, which follows from the shapes."""
    return _regions(ctx, ctx.out.shape, boxes, options, _ps_roi_align(options[3]), sizes).spread(grad)


@lowering("torchvision::ps_roi_pool")
def ps_roi_pool(
    ctx: Context, x: Array, boxes: Array, *options: Any, sizes: RealSizes | None = None
) -> tuple[Array, Array]:
    return _regions(ctx, x.shape, boxes, options, _PS_ROI_POOL, sizes).means(x), _channel_of_each_bin(ctx)


@lowering("torchvision::_ps_roi_pool_backward")
def ps_roi_pool_backward(
    ctx: Context, grad: Array, boxes: Array, channels: Array, *options: Any, sizes: RealSizes | None = None
) -> Array:
    """`channels` is what the forward pass gave, which follows from the shapes."""
    return _regions(ctx, ctx.out.shape, boxes, options, _PS_ROI_POOL_BACKWARD, sizes).spread(grad)


@padding_rule(*(f"torchvision::{name}" for name in POOLS))
@padding_rule(
    *(f"torchvision::_{name}_backward" for name in POOLS), varying=("batch_size", "channels", "height", "width")
)
def pool_regions(call: PaddedCall) -> Any:
    whole, pooled = (call.out, call["grad"]) if "grad" in call else (call["input"], call.out)
    images, channels, height, width = whole.shape
    require_fixed(call["rois"].shape[1], *pooled.shape[2:])
    if "ps_roi" in call.name:
        require_fixed(channels)
    return call.run_knowing(sizes=RealSizes(*map(real, (call["rois"].shape[0], images, height, width))))
