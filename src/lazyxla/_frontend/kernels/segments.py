"""Ops whose lengths must add up to a size, which the stand-in tensors of shape inference never do.

Each becomes an op of our own, with a CPU kernel that leaves that one check to the lowering.
"""

from typing import Any

import torch
from torch import Tensor

from lazyxla._frontend import fallback, storage
from lazyxla._frontend.kernel_table import decomposition
from lazyxla._frontend.sizes import measuring
from lazyxla._frontend.sizes.rule_table import tensor_rule

aten = torch.ops.aten

_TOTAL = measuring.Measure(measuring.least_and_total, "Pass output_size.")


def _repeat_interleave_unchecked(repeats: Tensor, output_size: int) -> Tensor:
    found = aten.repeat_interleave.Tensor(repeats)
    return found.resize_(output_size) if repeats.numel() else found


def _segment_reduce_unchecked(data: Tensor, reduce: str, **options: Any) -> Tensor:
    return aten.segment_reduce(data, reduce, **options | {"unsafe": True})


def _segment_reduce_shape(data: Tensor, reduce: str, **options: Any) -> Tensor:
    offsets = options.get("offsets")
    segments = options["lengths"].shape if offsets is None else offsets[..., 1:].shape
    return data.new_empty(*segments, *data.shape[len(segments) :])


def define_ops(library: torch.library.Library) -> None:
    library.define("repeat_interleave(Tensor repeats, SymInt output_size) -> Tensor")
    library.define(
        "segment_reduce(Tensor data, str reduce, *, Tensor? lengths=None, Tensor? indices=None, Tensor? offsets=None, "
        "int axis=0, bool unsafe=False, Scalar? initial=None) -> Tensor"
    )
    library.impl("repeat_interleave", Tensor.new_empty, "Meta")
    library.impl("repeat_interleave", _repeat_interleave_unchecked, "CPU")
    library.impl("segment_reduce", _segment_reduce_shape, "Meta")
    library.impl("segment_reduce", _segment_reduce_unchecked, "CPU")


@decomposition("repeat_interleave.Tensor")
def repeat_interleave(repeats: Tensor, *, output_size: int | None = None) -> Tensor:
    if output_size is not None:
        return torch.ops.lazyxla.repeat_interleave(repeats, output_size)
    storage.locate(repeats)
    if repeats.dim() != 1 or repeats.dtype not in (torch.int32, torch.int64):
        return fallback.run_on_cpu(aten.repeat_interleave.Tensor, repeats)  # For its error.
    least, total = measuring.read("repeat_interleave", _TOTAL, repeats) if len(repeats) else (0, 0)
    if least < 0:
        raise RuntimeError("repeats can not be negative")
    if total == 0:
        return repeats.new_empty(0)
    # An element belongs to the segment whose number is that of the segments that have ended before it.
    ends = repeats.cumsum(0)
    ended = repeats.new_zeros(total).index_add(0, ends.clamp(max=total - 1), (ends < total).to(repeats.dtype))
    return ended.cumsum(0, dtype=repeats.dtype)


@decomposition("segment_reduce")
@tensor_rule("segment_reduce")
def segment_reduce(data: Tensor, reduce: str, **options: Any) -> Tensor:
    return torch.ops.lazyxla.segment_reduce(data, reduce, **options)
