"""Every mode of `interpolate`, and its gradient, as taps along each axis in turn."""

import functools
import itertools
from collections.abc import Callable, Sequence

import jax.numpy as jnp
import numpy as np
from jax import Array

from lazyxla._lowering.algorithms.interpolation import MODES, NEAREST_MODES, RealSizes, ResampledAxis, taps_of_each
from lazyxla._lowering.algorithms.taps import Taps, apply_per_axis
from lazyxla._lowering.axes import Ints
from lazyxla._lowering.context import Context
from lazyxla._lowering.dtypes import is_float, widen
from lazyxla._lowering.registry import Unsupported, lowering

Mode = Callable[[ResampledAxis], Taps]
#: `align_corners`, which the nearest modes lack, or the scale factor of an axis.
Option = float | None


def resample(
    mode: Mode, ctx: Context, x: Array, options: Sequence[Option], backward: bool, real_sizes: Sequence[RealSizes] = ()
) -> Array:
    """Resamples `x` to the result's shape. In the backward pass `x` is the gradient of the resampled result.

    `real_sizes` has an entry for each spatial axis, if those are padded.
    """
    rank = x.ndim - 2
    inputs, outputs = (ctx.out.shape, x.shape) if backward else (x.shape, ctx.out.shape)
    align_corners = len(options) > rank and bool(options[0])
    real = np.float64 if x.dtype == jnp.float64 else np.float32
    axes = [
        ResampledAxis(before, after, align_corners, scale, real, backward, ctx, sizes)
        for before, after, scale, sizes in itertools.zip_longest(inputs[2:], outputs[2:], options[-rank:], real_sizes)
    ]
    taps = taps_of_each(mode, axes)
    return apply_per_axis(widen(x), [each.transposed() for each in taps] if backward else taps)


def upsample(mode: Mode, ctx: Context, x: Array, output_size: Ints, *options: Option) -> Array:
    if not is_float(x.dtype) and mode not in NEAREST_MODES:
        raise Unsupported("the CPU blends bytes in a fixed-point arithmetic that depends on the processor")
    return resample(mode, ctx, x, options, backward=False)


def upsample_backward(
    mode: Mode, ctx: Context, grad: Array, output_size: Ints, input_size: Ints, *options: Option
) -> Array:
    return resample(mode, ctx, grad, options, backward=True)


_SCALES = {"1d": ("scales",), "2d": ("scales_h", "scales_w"), "3d": ("scales_d", "scales_h", "scales_w")}

for _name, _mode in MODES.items():
    _scales = _SCALES[_name.removesuffix("_aa")[-2:]]
    lowering(_name, static=_scales)(functools.partial(upsample, _mode))
    lowering(f"{_name}_backward", static=_scales)(functools.partial(upsample_backward, _mode))
