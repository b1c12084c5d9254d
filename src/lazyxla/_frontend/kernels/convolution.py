"""`torch.jit.trace` leaves `convolution` out, and records the `_convolution` that the CPU's kernel calls."""

import torch
from torch import Tensor

from lazyxla import _torch_private
from lazyxla._frontend.kernel_table import declare
from lazyxla._frontend.recorder import recording_kernel

aten = torch.ops.aten

_record = recording_kernel("aten::convolution", "aten::convolution")
#: The further arguments of `_convolution`, which choose among cuDNN's algorithms.
_CUDNN_DEFAULTS = (False, False, True, True)


def convolution(*args: object) -> Tensor:
    if _torch_private.jit_trace_in_progress():
        return aten._convolution.default(*args, *_CUDNN_DEFAULTS)
    return _record(*args)


declare("convolution", convolution)
