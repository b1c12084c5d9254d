"""Every mode of `interpolate`, as constant taps along each axis in turn."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array
from numpy.typing import NDArray

from lazyxla._lowering.context import Context
from lazyxla._lowering.dtypes import is_float, widen
from lazyxla._lowering.ops.taps import Taps, apply_all
from lazyxla._lowering.registry import Unsupported, lowering

Ints = Sequence[int]
Floats = NDArray[np.floating[Any]]


@dataclass(frozen=True)
class _Axis:
    """One axis of a resampling. Positions are rounded as PyTorch rounds them, since they are then floored."""

    inputs: int
    outputs: int
    align_corners: bool
    scale_factor: float | None
    real: type[np.floating[Any]]
    backward: bool

    @property
    def step(self) -> Any:
        if self.align_corners:
            return self.real(self.inputs - 1) / self.real(self.outputs - 1) if self.outputs > 1 else self.real(0)
        if self.scale_factor and self.scale_factor > 0:
            return self.real(1 / self.scale_factor)
        return self.real(self.inputs) / self.real(self.outputs)

    def positions(self, offset: float = 0.0, shift: float = 0.0) -> Floats:
        return ((np.arange(self.outputs) + offset) * self.step + shift).astype(self.real)

    def sources(self) -> Floats:
        """Where each output lies among the inputs."""
        return self.positions() if self.align_corners else self.positions(0.5, -0.5)

    def floor(self, positions: Floats) -> NDArray[np.int64]:
        return np.minimum(np.floor(positions.astype(np.float32)), self.inputs - 1).astype(np.int64)

    def split(self, positions: Floats) -> tuple[NDArray[np.int64], Floats]:
        whole = self.floor(positions)
        return whole, np.clip(positions - whole, 0, 1)

    def taps(self, first: NDArray[np.int64], *weights: Floats) -> Taps:
        """Consecutive inputs, with the border repeated."""
        index = np.clip(first[:, None] + np.arange(len(weights)), 0, self.inputs - 1)
        return Taps(self.inputs, index, np.stack(weights, 1), np.ones(index.shape, bool))

    def pick(self, index: NDArray[np.int64]) -> Taps:
        return self.taps(index, np.ones(self.outputs))


def _cubic_inner(distance: Any, a: float) -> Any:
    return ((a + 2) * distance - (a + 3)) * distance * distance + 1


def _cubic_outer(distance: Any, a: float) -> Any:
    return ((a * distance - 5 * a) * distance + 8 * a) * distance - 4 * a


def cubic_weights(fraction: Any) -> tuple[Any, ...]:
    """The weights of the four inputs around a point that lies `fraction` past the second."""
    a, rest = -0.75, 1 - fraction
    return _cubic_outer(fraction + 1, a), _cubic_inner(fraction, a), _cubic_inner(rest, a), _cubic_outer(rest + 1, a)


def _nearest(axis: _Axis) -> Taps:
    index = axis.floor(axis.positions())
    if axis.outputs not in (axis.inputs, 2 * axis.inputs):
        return axis.pick(index)
    repeated = np.arange(axis.outputs) * axis.inputs // axis.outputs
    if not axis.backward and not np.array_equal(index, repeated):
        raise Unsupported("only some of the CPU's kernels ignore a scale factor that is close to 1 or 2")
    return axis.pick(repeated)


def _nearest_exact(axis: _Axis) -> Taps:
    return axis.pick(axis.floor(axis.positions(0.5)))


def _linear(axis: _Axis) -> Taps:
    if axis.inputs == axis.outputs:
        return axis.pick(np.arange(axis.outputs))
    whole, fraction = axis.split(np.maximum(axis.sources(), 0))
    return axis.taps(whole, 1 - fraction, fraction)


def _cubic(axis: _Axis) -> Taps:
    whole, fraction = axis.split(axis.sources())
    return axis.taps(whole - 1, *cubic_weights(fraction))


def _antialiased(radius: int, kernel: Callable[[Floats], Floats], axis: _Axis) -> Taps:
    """Stretches the kernel over as many inputs as an output covers."""
    if axis.inputs == axis.outputs and not axis.backward:
        return axis.pick(np.arange(axis.outputs))
    stretch, centre = max(axis.step, 1), axis.positions(0.5)
    start, stop = ((centre + side * radius * stretch + 0.5).astype(np.int64) for side in (-1, 1))
    span = Taps.spans(axis.inputs, np.clip(start, 0, axis.inputs - 1), np.minimum(stop, axis.inputs))
    used = span.used & (start < axis.inputs)[:, None]
    weight = np.where(used, kernel(np.abs(span.index - centre[:, None] + 0.5) / stretch), 0)
    total = weight.sum(1, keepdims=True)
    return Taps(axis.inputs, span.index, weight / np.where(total == 0, 1, total), used)


def _triangle(distance: Floats) -> Floats:
    return np.maximum(1 - distance, 0)


def _keys(distance: Floats) -> Floats:
    return np.select([distance < 1, distance < 2], [_cubic_inner(distance, -0.5), _cubic_outer(distance, -0.5)])


def _lanczos(distance: Floats) -> Floats:
    return np.where(distance < 3, np.sinc(distance) * np.sinc(distance / 3), 0)


_MODES: dict[str, Callable[[_Axis], Taps]] = {
    **{f"upsample_nearest{rank}d": _nearest for rank in (1, 2, 3)},
    **{f"_upsample_nearest_exact{rank}d": _nearest_exact for rank in (1, 2, 3)},
    "upsample_linear1d": _linear,
    "upsample_bilinear2d": _linear,
    "upsample_trilinear3d": _linear,
    "upsample_bicubic2d": _cubic,
    "_upsample_bilinear2d_aa": functools.partial(_antialiased, 1, _triangle),
    "_upsample_bicubic2d_aa": functools.partial(_antialiased, 2, _keys),
    "_upsample_lanczos2d_aa": functools.partial(_antialiased, 3, _lanczos),
}


def _axes(inputs: Ints, outputs: Ints, dtype: Any, options: Sequence[Any], backward: bool) -> list[_Axis]:
    """`options` are `align_corners`, which the nearest modes lack, and a scale factor for each axis."""
    rank = len(inputs) - 2
    align_corners = len(options) > rank and options[0]
    real = np.float64 if dtype == jnp.float64 else np.float32
    axes = zip(inputs[2:], outputs[2:], options[-rank:])
    return [_Axis(before, after, align_corners, scale, real, backward) for before, after, scale in axes]


def upsample(mode: Callable[[_Axis], Taps], ctx: Context, x: Array, output_size: Ints, *options: Any) -> Array:
    if not is_float(x.dtype) and mode not in (_nearest, _nearest_exact):
        raise Unsupported("the CPU blends bytes in a fixed-point arithmetic that depends on the processor")
    axes = _axes(x.shape, ctx.out.shape, x.dtype, options, backward=False)
    return apply_all(widen(x), [mode(axis) for axis in axes])


def upsample_backward(
    mode: Callable[[_Axis], Taps], ctx: Context, grad: Array, output_size: Ints, input_size: Ints, *options: Any
) -> Array:
    axes = _axes(input_size, grad.shape, grad.dtype, options, backward=True)
    return apply_all(widen(grad), [mode(axis).transposed() for axis in axes])


_SCALES = {"1d": ("scales",), "2d": ("scales_h", "scales_w"), "3d": ("scales_d", "scales_h", "scales_w")}

for _name, _mode in _MODES.items():
    _scales = _SCALES[_name.removesuffix("_aa")[-2:]]
    lowering(_name, static=_scales)(functools.partial(upsample, _mode))
    lowering(f"{_name}_backward", static=_scales)(functools.partial(upsample_backward, _mode))
