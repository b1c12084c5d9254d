"""`interpolate` as it is called, since PyTorch's decompositions of it round otherwise than its kernels do."""

import functools
from collections.abc import Callable
from typing import Any

from jax import Array

from lazyxla._export.forms import form
from lazyxla._lowering.algorithms.interpolation import MODES
from lazyxla._lowering.context import Context
from lazyxla._lowering.ops import resampling


def _interpolate(mode: Callable[..., Any], ctx: Context, x: Array, size: Any, *options: Any) -> Array:
    *align_corners, scales = options
    return resampling.upsample(mode, ctx, x, ctx.out.shape[2:], *align_corners, *(scales or [None] * (x.ndim - 2)))


for _name, _mode in MODES.items():
    form(f"{_name}.vec")(functools.partial(_interpolate, _mode))
