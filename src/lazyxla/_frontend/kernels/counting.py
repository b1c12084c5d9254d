"""Ops on integers that count or name bins. Where the largest integer shapes the result, that integer is read."""

from typing import Any

import torch
from torch import Tensor

from lazyxla import _torch_private
from lazyxla._frontend import aliasing, fallback, storage
from lazyxla._frontend.kernel_table import composite, decomposition
from lazyxla._frontend.layout import Symbolic
from lazyxla._frontend.recorder import recording_kernel
from lazyxla._frontend.sizes import measuring
from lazyxla._frontend.sizes.measuring import Measure
from lazyxla._frontend.wrappers import is_plain

aten = torch.ops.aten

_INTEGERS = (torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64)
_BINS = Measure(measuring.least_and_most, "Count into a fixed number of bins, with torch.histc or index_add.")
_CLASSES = Measure(measuring.least_and_most, "Pass num_classes.")


def _sum_into_bins(bins: int, places: Tensor, weights: Tensor) -> Tensor:
    return weights.new_zeros(bins).index_add(0, places, weights)


@decomposition("bincount")
def bincount(x: Tensor, weights: Tensor | None = None, minlength: int = 0) -> Any:
    for tensor in [x] if weights is None else [x, weights]:
        storage.locate(tensor)
    if not isinstance(minlength, int):
        raise Symbolic
    if x.dim() == 1 and x.dtype in _INTEGERS and minlength >= 0:
        if len(x) == 0:
            return x.new_zeros(minlength, dtype=torch.int64)
        least, most = measuring.read("bincount", _BINS, x)
        if least >= 0 and most < torch.iinfo(torch.int64).max and (weights is None or weights.shape == x.shape):
            if weights is None:
                weights = torch.ones_like(x, dtype=torch.int64)
            elif weights.dtype != torch.float32:
                weights = weights.double()
            return _sum_into_bins(max(most + 1, minlength), x.long(), weights)
    return fallback.run_on_cpu(aten.bincount.default, x, weights, minlength)  # For its error.


@composite("one_hot")
def one_hot(x: Tensor, classes: int = -1) -> Any:
    if classes == -1 and x.dtype == torch.int64 and is_plain(x) and not storage.is_padded(x) and x.numel():
        least, most = measuring.read("one_hot", _CLASSES, x)
        if least < 0:
            raise RuntimeError("Class values must be non-negative.")
        classes = most + 1
    return _torch_private.composite_kernel(aten.one_hot.default)(x, classes)


def _integer_histc(x: Tensor, bins: int = 100, min: float = 0, max: float = 0) -> Tensor:
    """CUDA's histogram, which is worked out in integers and has the dtype of `x`. The CPU has none."""
    if bins <= 0:
        raise RuntimeError(f"torch.histc: bins must be > 0, but got {bins}")
    low: int | Tensor = int(min)
    high: int | Tensor = int(max)
    if low > high:
        raise RuntimeError("torch.histc: max must be larger than min")
    if x.numel() == 0:
        return x.new_zeros(bins)
    values = x.reshape(-1).long()
    if low == high:
        low, high = torch.aminmax(values)
        margin = (low == high).long()
        low, high = low - margin, high + margin
    places = ((values - low) * bins // (high - low)).clamp(0, bins - 1)
    return _sum_into_bins(bins, places, ((values >= low) & (values <= high)).long()).to(x.dtype)


_float_histc, _float_histc_out = (recording_kernel(f"aten::{name}", "aten::histc") for name in ("histc", "histc.out"))


@decomposition("histc")
def histc(x: Tensor, *args: Any) -> Any:
    return (_integer_histc if x.dtype in _INTEGERS else _float_histc)(x, *args)


@decomposition("histc.out")
def histc_out(x: Tensor, *args: Any, out: Tensor) -> Any:
    if x.dtype not in _INTEGERS:
        return _float_histc_out(x, *args, out=out)
    storage.locate(out)
    if out.dtype != x.dtype:
        raise RuntimeError(f"torch.histc: input tensor and hist tensor should have the same dtype, but got {out.dtype}")
    return aliasing.write_out(out, _integer_histc(x, *args))
