"""Layer, group and batch normalisation, whose statistics are over the real elements."""

import math
from typing import Any

from lazyxla._lowering.axes import other_axes
from lazyxla._lowering.context import Counted
from lazyxla._lowering.padding.call import PaddedCall
from lazyxla._lowering.padding.table import padding_rule
from lazyxla._lowering.padding.values import Padded, bound, bounds, count, is_dynamic, require_fixed

_BATCH_NORMS = """native_batch_norm _native_batch_norm_legit _native_batch_norm_legit_functional
_native_batch_norm_legit_no_training _batch_norm_with_update _batch_norm_with_update_functional _batch_norm_no_update
batch_norm_update_stats native_batch_norm_backward batch_norm_backward"""


def _with_zeroed_gradient(call: PaddedCall) -> PaddedCall:
    """The gradients of the weight and the bias are sums over all rows."""
    return call.masked(0, "grad_out", "input", "mean", "rstd") if "grad_out" in call else call


@padding_rule("native_layer_norm", "native_layer_norm_backward", varying=("normalized_shape",))
def layer_norm(call: PaddedCall) -> Any:
    counted = call["input"].counted(range(-len(call["normalized_shape"]), 0))
    return _with_zeroed_gradient(call).with_context(counted=counted).run()


@padding_rule("native_group_norm", "native_group_norm_backward", varying=("N", "HxW"))
def group_norm(call: PaddedCall) -> Any:
    x: Padded = call["input"]
    batch, channels, *pixels = x.shape
    require_fixed(channels)
    if is_dynamic(*pixels):
        in_group = bound(channels) // call["group"] * count(pixels)
        call = call.with_context(counted=Counted(in_group, x.is_real(range(2, x.ndim))))
    return _with_zeroed_gradient(call).run(N=bound(batch), HxW=math.prod(bounds(pixels)))


@padding_rule(*_BATCH_NORMS.split())
def batch_norm(call: PaddedCall) -> Any:
    x: Padded = call["input"]
    return call.with_context(counted=x.counted(other_axes(x.array, 1))).run()
