"""Every mode of `interpolate`, as constant taps along each axis in turn."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array

from lazyxla._lowering.algorithms.interpolation import MODES, NEAREST_MODES, ResampledAxis
from lazyxla._lowering.algorithms.taps import Taps, apply_per_axis
from lazyxla._lowering.context import Context
from lazyxla._lowering.dtypes import is_float, widen
from lazyxla._lowering.registry import Unsupported, lowering

Ints = Sequence[int]


def _axes(
    ctx: Context, inputs: Ints, outputs: Ints, dtype: Any, options: Sequence[Any], backward: bool
) -> list[ResampledAxis]:
    """`options` are `align_corners`, which the nearest modes lack, and a scale factor for each axis."""
    rank = len(inputs) - 2
    align_corners = len(options) > rank and options[0]
    real = np.float64 if dtype == jnp.float64 else np.float32
    axes = zip(inputs[2:], outputs[2:], options[-rank:])
    return [ResampledAxis(before, after, align_corners, scale, real, backward, ctx) for before, after, scale in axes]


def upsample(mode: Callable[[ResampledAxis], Taps], ctx: Context, x: Array, output_size: Ints, *options: Any) -> Array:
    if not is_float(x.dtype) and mode not in NEAREST_MODES:
        raise Unsupported("the CPU blends bytes in a fixed-point arithmetic that depends on the processor")
    axes = _axes(ctx, x.shape, ctx.out.shape, x.dtype, options, backward=False)
    return apply_per_axis(widen(x), [mode(axis) for axis in axes])


def upsample_backward(
    mode: Callable[[ResampledAxis], Taps], ctx: Context, grad: Array, output_size: Ints, input_size: Ints, *options: Any
) -> Array:
    axes = _axes(ctx, input_size, grad.shape, grad.dtype, options, backward=True)
    return apply_per_axis(widen(grad), [mode(axis).transposed() for axis in axes])


_SCALES = {"1d": ("scales",), "2d": ("scales_h", "scales_w"), "3d": ("scales_d", "scales_h", "scales_w")}

for _name, _mode in MODES.items():
    _scales = _SCALES[_name.removesuffix("_aa")[-2:]]
    lowering(_name, static=_scales)(functools.partial(upsample, _mode))
    lowering(f"{_name}_backward", static=_scales)(functools.partial(upsample_backward, _mode))
