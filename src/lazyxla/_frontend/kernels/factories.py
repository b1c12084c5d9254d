"""The `out=` forms of factories. They take their dtype from `out`, so the schema does not pair them with a lowering."""

from functools import partial
from typing import Any

import torch
from torch import Tensor

from lazyxla._frontend.kernel_table import decomposition

FUNCTIONAL = {
    "arange.start_out": torch.ops.aten.arange.start_step,
    "eye.m_out": torch.ops.aten.eye.m,
    "eye.out": torch.ops.aten.eye.default,
    "linspace.out": torch.ops.aten.linspace.default,
    "logspace.out": torch.ops.aten.logspace.default,
    "randperm.generator_out": torch.ops.aten.randperm.generator,
    "range.out": torch.ops.aten.range.step,
}
#: These keep the shape of an `out` that has the right number of elements.
RANGES = ("arange.start_out", "linspace.out", "logspace.out", "range.out")


def make_into(name: str, *args: Any, out: Tensor, **kwargs: Any) -> Tensor:
    made = FUNCTIONAL[name](*args, **kwargs, dtype=out.dtype, device=out.device)
    if name in RANGES and out.numel() == made.numel():
        made = made.view(out.shape)
    elif out.shape != made.shape:
        out.resize_(made.shape)
    return out.copy_(made)


for name in FUNCTIONAL:
    decomposition(name)(partial(make_into, name))
