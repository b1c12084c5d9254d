"""Interpolation and sampling at a grid, whose positions are worked out from the real sizes."""

from typing import Any

from jax import Array

from lazyxla._lowering.algorithms.interpolation import MODES
from lazyxla._lowering.ops import resampling
from lazyxla._lowering.padding.call import PaddedCall
from lazyxla._lowering.padding.table import padding_rule
from lazyxla._lowering.padding.values import is_dynamic, real


@padding_rule(*MODES, *(f"{name}_backward" for name in MODES), varying=("output_size", "input_size"))
def interpolate(call: PaddedCall) -> Array:
    if not is_dynamic(*call.args[0].shape[2:], *call.out.shape[2:]):
        return call.run()
    is_backward, x = call.name.endswith("_backward"), call.args[0]
    before, after = (call.out, x.masked(0)) if is_backward else (x, call.out)
    sizes = [(real(old), real(new)) for old, new in zip(before.shape[2:], after.shape[2:])]
    mode, options = MODES[call.name.removesuffix("_backward")], call.args[3 if is_backward else 2 :]
    return resampling.resample(mode, call.ctx, (after if is_backward else before).array, options, is_backward, sizes)


@padding_rule("grid_sampler_2d", "grid_sampler_3d", "grid_sampler_2d_backward", "grid_sampler_3d_backward")
def grid_sampler(call: PaddedCall) -> Any:
    real_space = list(map(real, call["input"].shape[2:]))
    # No point reads the padding of an image, but the gradient of a point is a sum over all channels.
    return call.masked(0, "grid", "grad_output").masked(0, "input", along=[1]).run_knowing(real_space=real_space)


@padding_rule("affine_grid_generator", varying=("size",))
def affine_grid(call: PaddedCall) -> Array:
    batch, _, *space = call["size"]  # The number of channels is unused, and may have no bound.
    return call.with_args(size=[batch, 1, *space]).run_knowing(real_space=list(map(real, space)))
