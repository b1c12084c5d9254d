"""The op with which FSDP lays gradients out for a collective."""

from collections.abc import Sequence

import torch
from torch import Tensor

from lazyxla import _torch_private
from lazyxla._frontend import aliasing
from lazyxla._frontend.kernel_table import decomposition


@decomposition("_chunk_cat.out")
def chunk_cat_out(tensors: Sequence[Tensor], dim: int, num_chunks: int, *, out: Tensor) -> Tensor:
    """Under mixed precision `out` has another dtype, for which PyTorch's own `cat` into it would fall back."""
    joined = _torch_private.find_op("aten::_chunk_cat")(tensors, dim, num_chunks)
    if not torch.can_cast(joined.dtype, out.dtype):
        raise TypeError(f"torch.cat(): input types can't be cast to the desired output type {out.dtype}")
    return aliasing.write_out(out, joined)
