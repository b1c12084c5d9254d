"""Takes sparse tensors apart and puts them together, on any device and with no check of their invariants."""

from collections.abc import Sequence

import torch
from torch import Tensor

_aten = torch.ops.aten
_BY_ROWS, _BY_COLUMNS = (torch.sparse_csr, torch.sparse_bsr), (torch.sparse_csc, torch.sparse_bsc)
LAYOUTS = (torch.sparse_coo, *_BY_ROWS, *_BY_COLUMNS)
SPARSE_ADAM = "torch.optim._functional.sparse_adam"


def is_sparse(x: Tensor) -> bool:
    """`Tensor.is_sparse` is True only for COO."""
    return x.layout in LAYOUTS


def parts_of(x: Tensor) -> tuple[Tensor, ...]:
    """The dense tensors that hold the data of `x`: its indices, and last its values. A dense tensor is its own part."""
    if x.layout == torch.sparse_coo:
        return x._indices(), x._values()
    if x.layout in _BY_ROWS:
        return x.crow_indices(), x.col_indices(), x.detach().values()
    if x.layout in _BY_COLUMNS:
        return x.ccol_indices(), x.row_indices(), x.detach().values()
    return (x,)


def coo(indices: Tensor, values: Tensor, shape: Sequence[int], is_coalesced: bool) -> Tensor:
    options = {"dtype": values.dtype, "layout": torch.sparse_coo, "device": values.device}
    made: Tensor = _aten._sparse_coo_tensor_with_dims_and_tensors.default(
        len(indices), values.ndim - 1, shape, indices, values, **options, is_coalesced=is_coalesced
    )
    return made


def compressed(parts: Sequence[Tensor], shape: Sequence[int], layout: torch.layout) -> Tensor:
    made: Tensor = _aten._sparse_compressed_tensor_unsafe.default(
        *parts, shape, dtype=parts[-1].dtype, layout=layout, device=parts[-1].device
    )
    return made


def with_parts(model: Tensor, parts: Sequence[Tensor]) -> Tensor:
    """A sparse tensor over `parts`, with the layout and the shape of `model`, and coalesced if that is."""
    if model.layout == torch.sparse_coo:
        return coo(parts[0], parts[1], model.shape, model.is_coalesced())
    return compressed(parts, model.shape, model.layout)


def assign(target: Tensor, source: Tensor) -> Tensor:
    """Gives a sparse tensor the shape and the entries of another of its layout."""
    if target.layout == torch.sparse_coo:
        target.data = source
        return target
    # Setting `data` would leave these layouts' parts as they are.
    return target.resize_as_sparse_(source).copy_(source)
