"""Which inputs each output of `interpolate` reads along one axis, and with what weights, for every mode."""

import functools
import math
import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from types import ModuleType

import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.core import max_dim

from lazyxla._lowering import cpu_habits
from lazyxla._lowering.algorithms.taps import Table, Taps, TracedTaps
from lazyxla._lowering.axes import is_symbolic
from lazyxla._lowering.context import Context
from lazyxla._lowering.dtypes import cast
from lazyxla._lowering.elementwise import exact_divide_by_scalar
from lazyxla._lowering.registry import Unsupported

#: How many of an axis's inputs, and of its outputs, are no padding.
RealSizes = tuple[int | Array, int | Array]


@dataclass(frozen=True)
class ResampledAxis:
    """One axis of a resampling. Positions are rounded as PyTorch rounds them, since they are then floored."""

    inputs: int
    outputs: int
    align_corners: bool
    scale_factor: float | None
    #: The dtype that the CPU computes positions in.
    real: type[np.float32 | np.float64]
    backward: bool
    ctx: Context
    #: For an axis that may be padded, whose `inputs` and `outputs` are then the bounds.
    real_sizes: RealSizes | None = None

    @property
    def sizes(self) -> RealSizes:
        return self.real_sizes or (self.inputs, self.outputs)

    @property
    def is_traced(self) -> bool:
        return is_symbolic(self.inputs, self.outputs) or any(isinstance(size, Array) for size in self.sizes)

    @property
    def xp(self) -> ModuleType:
        """The module that makes the tables: NumPy, or `jax.numpy` if the program must compute them."""
        return jnp if self.is_traced else np

    @property
    def keeps_size(self) -> Table:
        return self.xp.asarray(self.sizes[0]) == self.xp.asarray(self.sizes[1])

    def _ratio(self, above: int | Array, below: int | Array) -> np.floating | Array:
        if self.is_traced:
            return exact_divide_by_scalar(cast(above, self.real), below)
        return self.real(above) / self.real(below)

    @property
    def step(self) -> np.floating | Array:
        """The distance between two outputs, measured in inputs."""
        inputs, outputs = map(self.xp.asarray, self.sizes)
        if self.align_corners:
            return self._ratio(inputs - 1, self.xp.maximum(outputs - 1, 1)) * (outputs > 1)
        if self.scale_factor and self.scale_factor > 0:
            return self.real(1 / self.scale_factor)
        return self._ratio(inputs, outputs)

    def positions(self, offset: float = 0.0, shift: float = 0.0) -> Table:
        return ((self.xp.arange(self.outputs, dtype=np.float64) + offset) * self.step + shift).astype(self.real)

    def sources(self) -> Table:
        """Where each output lies among the inputs."""
        if self.align_corners:
            return self.positions()
        if cpu_habits.fuses_resampling_positions():
            return self.positions(0.5, -0.5)
        return self.positions(0.5) - self.real(0.5)

    def floor(self, positions: Table) -> Table:
        return self.xp.minimum(self.xp.floor(positions.astype(np.float32)).astype(np.int64), self.sizes[0] - 1)

    def split(self, positions: Table) -> tuple[Table, Table]:
        whole = self.floor(positions)
        return whole, (positions - whole).clip(0, 1)

    def taps(self, first: Table, *weights: Table) -> Taps:
        """Taps that weigh consecutive inputs, starting at `first`. Past the border, the edge is repeated."""
        index = (first[:, None] + np.arange(len(weights))).clip(0, self.sizes[0] - 1)
        form = TracedTaps if self.is_traced else Taps
        return form(self.inputs, index, self.xp.stack(weights, 1), self.xp.ones(index.shape, bool))

    def pick(self, index: Table) -> Taps:
        return self.taps(index, self.xp.ones(self.outputs))


def _cubic_inner(distance: Table, a: float) -> Table:
    return ((a + 2) * distance - (a + 3)) * distance * distance + 1


def _cubic_outer(distance: Table, a: float) -> Table:
    return ((a * distance - 5 * a) * distance + 8 * a) * distance - 4 * a


def cubic_weights(fraction: Table) -> tuple[Table, ...]:
    """The weights of the four inputs around a point that lies `fraction` past the second."""
    a, rest = -0.75, 1 - fraction
    return _cubic_outer(fraction + 1, a), _cubic_inner(fraction, a), _cubic_inner(rest, a), _cubic_outer(rest + 1, a)


def _nearest(axis: ResampledAxis) -> Taps:
    """Some of the CPU's kernels ignore the scale factor when the size stays or doubles, and repeat each input."""
    index = axis.floor(axis.positions())
    if axis.is_traced:
        inputs, outputs = map(jnp.asarray, axis.sizes)
        is_repeat = (outputs == inputs) | (outputs == 2 * inputs)
        repeated = jnp.arange(axis.outputs) * inputs // outputs
        if not (axis.backward or axis.real_sizes):
            axis.ctx.fail_if(is_repeat & (index != repeated).any(), [], RuntimeError, str)
        return axis.pick(jnp.where(is_repeat, repeated, index))
    if axis.outputs not in (axis.inputs, 2 * axis.inputs):
        return axis.pick(index)
    copies = np.arange(axis.outputs) * axis.inputs // axis.outputs
    if not axis.backward and not np.array_equal(index, copies):
        raise Unsupported("only some of the CPU's kernels ignore a scale factor that is close to 1 or 2")
    return axis.pick(copies)


def _nearest_exact(axis: ResampledAxis) -> Taps:
    return axis.pick(axis.floor(axis.positions(0.5)))


def _copied_if(condition: Table, axis: ResampledAxis, taps: Taps) -> Taps:
    if isinstance(taps, TracedTaps):
        return taps.identity_if(condition)
    return axis.pick(np.arange(axis.outputs)) if condition else taps


def _unless_copied(axis: ResampledAxis, taps: Taps) -> Taps:
    """The CPU copies an axis whose size stays, whatever its scale factor."""
    return _copied_if(axis.keeps_size, axis, taps)


def _linear(axis: ResampledAxis) -> Taps:
    whole, fraction = axis.split(axis.sources().clip(0))
    return _unless_copied(axis, axis.taps(whole, 1 - fraction, fraction))


def _cubic(axis: ResampledAxis) -> Taps:
    whole, fraction = axis.split(axis.sources())
    return axis.taps(whole - 1, *cubic_weights(fraction))


def _antialiased(radius: int, kernel: Callable[[ModuleType, Table], Table], axis: ResampledAxis) -> Taps:
    """Stretches the kernel over as many inputs as an output covers."""
    xp = axis.xp
    stretch, centre = xp.maximum(axis.step, 1), axis.positions(0.5)
    start, stop = ((centre + side * radius * stretch + 0.5).astype(np.int64) for side in (-1, 1))
    first, stop = start.clip(0, axis.sizes[0] - 1), xp.minimum(stop, axis.sizes[0])
    if axis.is_traced:
        by_factor = axis.scale_factor and not axis.align_corners
        step = math.ceil(1 / (axis.scale_factor or 1)) if by_factor else axis.inputs // max_dim(axis.outputs - 1, 1) + 1
        # Padded outputs may be any fewer than their bound, and each real one may then cover all inputs.
        width = axis.inputs if isinstance(axis.sizes[1], Array) and not by_factor else 2 * radius * step + 1
        span: Taps = TracedTaps.bounded_spans(axis.inputs, first, stop, width)
    else:
        span = Taps.spans(axis.inputs, first, stop)
    used = span.used & (start < axis.sizes[0])[:, None]
    weight = xp.where(used, kernel(xp, abs(span.index - centre[:, None] + 0.5) / stretch), 0)
    total = weight.sum(1, keepdims=True)
    taps = replace(span, weight=weight / xp.where(total == 0, 1, total), used=used)
    return taps if axis.backward else _unless_copied(axis, taps)


def _triangle(xp: ModuleType, distance: Table) -> Table:
    return xp.maximum(1 - distance, 0)


def _keys_cubic(xp: ModuleType, distance: Table) -> Table:
    return xp.select([distance < 1, distance < 2], [_cubic_inner(distance, -0.5), _cubic_outer(distance, -0.5)])


def _lanczos(xp: ModuleType, distance: Table) -> Table:
    return xp.where(distance < 3, xp.sinc(distance) * xp.sinc(distance / 3), 0)


#: For each upsampling op, the taps along one axis.
MODES: dict[str, Callable[[ResampledAxis], Taps]] = {
    **{f"upsample_nearest{rank}d": _nearest for rank in (1, 2, 3)},
    **{f"_upsample_nearest_exact{rank}d": _nearest_exact for rank in (1, 2, 3)},
    "upsample_linear1d": _linear,
    "upsample_bilinear2d": _linear,
    "upsample_trilinear3d": _linear,
    "upsample_bicubic2d": _cubic,
    "_upsample_bilinear2d_aa": functools.partial(_antialiased, 1, _triangle),
    "_upsample_bicubic2d_aa": functools.partial(_antialiased, 2, _keys_cubic),
    "_upsample_lanczos2d_aa": functools.partial(_antialiased, 3, _lanczos),
}
#: The modes that only copy elements.
NEAREST_MODES = _nearest, _nearest_exact


def taps_of_each(mode: Callable[[ResampledAxis], Taps], axes: Sequence[ResampledAxis]) -> list[Taps]:
    """The CPU's bicubic gradient is a copy if every size stays, although its forward pass applies the scale factor."""
    if not (mode is _cubic and any(axis.backward and axis.scale_factor for axis in axes)):
        return [mode(axis) for axis in axes]
    if any(axis.is_traced for axis in axes):
        axes = [replace(axis, real_sizes=(jnp.asarray(axis.sizes[0]), jnp.asarray(axis.sizes[1]))) for axis in axes]
    all_stay = functools.reduce(operator.and_, (axis.keeps_size for axis in axes))
    return [_copied_if(all_stay, axis, mode(axis)) for axis in axes]
