"""`_grouped_mm`, the product of a mixture of experts, with the CPU's strides and without transposing its weights."""

from typing import Any

from torch import Tensor

from lazyxla._frontend import storage
from lazyxla._frontend.kernel_table import decomposition
from lazyxla._frontend.layout import Layout, contiguous_strides, layout
from lazyxla._frontend.recorder import recording_kernel

#: The op takes only matrices whose rows or columns start at multiples of this many bytes, and gives such rows.
_ALIGNMENT = 16

_record = recording_kernel("aten::_grouped_mm", "aten::_grouped_mm")


def _with_aligned_rows(result: Layout) -> Layout:
    *outer, width = result.shape
    step = _ALIGNMENT // result.dtype.itemsize
    return layout(result.shape, contiguous_strides([*outer, -(-width // step) * step]), result.dtype)


def _is_stored_transposed(weights: Tensor) -> bool:
    return weights.dim() == 3 and min(weights.shape[1:]) > 1 and weights.mT.is_contiguous()


@decomposition("_grouped_mm")
def grouped_mm(a: Tensor, b: Tensor, *options: Any) -> Tensor:
    for operand in a, b:
        storage.locate(operand)
    if a.dim() == 2 and _is_stored_transposed(b) and a.dtype == b.dtype:
        # XLA would transpose every expert's weights ahead of the loop, those that no row uses included.
        result = _record(b.mT, a.mT, *options).mT
    else:
        result = _record(a, b, *options)
    found, node = storage.read(result)
    return storage.new_tensor(_with_aligned_rows(found), node if found.numel else None)
