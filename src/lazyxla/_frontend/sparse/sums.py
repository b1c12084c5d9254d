"""Elementwise ops and reductions, where the CPU's kernels walk the indices in memory."""

from collections.abc import Sequence

import torch
from torch import Tensor

from lazyxla._frontend.sizes import counted
from lazyxla._frontend.sparse.entries import entries_of, in_range, look_up
from lazyxla._frontend.sparse.table import COMPRESSED, COO, on_any_device, require, sparse_kernel
from lazyxla._ir.op import Number
from lazyxla._torch_private.sparse import assign, compressed, coo, is_sparse, parts_of, with_parts


def _scaled(values: Tensor, alpha: Number) -> Tensor:
    """A factor of 1 is multiplied too, so that a learning rate which passes through 1 does not change the graph."""
    return values * (bool(alpha) if values.dtype == torch.bool else alpha)


def _add_into(dense: Tensor, sparse: Tensor, alpha: Number) -> Tensor:
    """Touches only the entries' places, which is what makes a sparse gradient cheap."""
    indices, values = entries_of(sparse)
    values = _scaled(values.to(dense.dtype), alpha)
    if not values.numel():
        return dense
    if len(indices) == 1:
        return dense.index_add_(0, indices[0], values)
    return dense.index_put_(tuple(map(in_range, indices, dense.shape)), values, accumulate=True)


def _sparse_sum(a: Tensor, b: Tensor, alpha: Number, dtype: torch.dtype) -> Tensor:
    """Joins the entries. They are merged if the CPU's would be coalesced, or if there are more than elements."""
    (first, first_values), (second, second_values) = entries_of(a), entries_of(b)
    first_values, second_values = first_values.to(dtype), _scaled(second_values.to(dtype), alpha)
    are_coalesced = [x.layout == torch.sparse_csr or (x.is_sparse and x.is_coalesced()) for x in (a, b)]
    if not len(second_values):
        return coo(first.clone(), first_values.clone(), a.shape, are_coalesced[0])
    if not len(first_values):
        return coo(second.clone(), second_values, a.shape, are_coalesced[1])
    require(len(first) == len(second))
    joined = coo(torch.cat([first, second], 1), torch.cat([first_values, second_values]), a.shape, is_coalesced=False)
    return joined.coalesce() if all(are_coalesced) or len(first_values) + len(second_values) > a.numel() else joined


@sparse_kernel("add.out", COO, COMPRESSED)
def add(a: Tensor, b: Tensor, *, alpha: Number = 1, out: Tensor) -> Tensor:
    require(isinstance(a, Tensor) and isinstance(b, Tensor) and is_sparse(b) and a.shape == b.shape)
    dtype = torch.promote_types(a.dtype, b.dtype)
    require(out.layout == a.layout and dtype == out.dtype and b.sparse_dim())
    require(dtype == torch.bool or torch.result_type(torch.empty(1, dtype=dtype, device="cpu"), alpha) == dtype)
    if not is_sparse(a):
        require(b.is_sparse or (b.layout in (torch.sparse_csr, torch.sparse_csc) and b.ndim == 2))
        return _add_into(out if out is a else out.resize_(a.shape).copy_(a), b, alpha)
    require(a.layout == b.layout and a.layout in (torch.sparse_coo, torch.sparse_csr))
    total = _sparse_sum(a, b, alpha, dtype)
    return assign(out, total if a.is_sparse else _as_csr(total, a.crow_indices().dtype))


def _as_csr(x: Tensor, index_dtype: torch.dtype) -> Tensor:
    starts, columns, values = parts_of(x.to_sparse_csr())
    return compressed([starts.to(index_dtype), columns.to(index_dtype), values], x.shape, torch.sparse_csr)


@sparse_kernel("mul.out", COO)
def multiply(a: Tensor, b: Tensor, *, out: Tensor) -> Tensor:
    if not all(isinstance(x, Tensor) and x.is_sparse and x.ndim for x in (a, b)):
        return on_any_device("mul.out", COO, a, b, out=out)  # type: ignore[no-any-return]
    require(a.shape == b.shape and a.sparse_dim() == b.sparse_dim() and a.dtype == b.dtype == out.dtype)
    require(out.is_sparse)
    if a.is_coalesced() and not b.is_coalesced():
        a, b = b, a
    indices, values = parts_of(a)
    factors, is_shared = look_up(b, indices)
    shared = counted.positions(is_shared, "a product of sparse tensors").squeeze(1)
    products = (values * factors).index_select(0, shared)
    return assign(out, coo(indices.index_select(1, shared), products, a.shape, a.is_coalesced()))


@sparse_kernel("sparse_mask", COO)
def mask_with(source: Tensor, mask: Tensor) -> Tensor:
    """The values of `source` at the entries of `mask`."""
    require(mask.is_sparse and source.shape == mask.shape and mask.sparse_dim())
    indices = parts_of(mask)[0]
    if source.is_sparse:
        require(source.sparse_dim() == mask.sparse_dim())
        values = look_up(source, indices)[0]
    else:
        require(not is_sparse(source))
        values = _rows_at(source, indices)
    return with_parts(mask, [indices.clone(), values])


def _rows_at(dense: Tensor, indices: Tensor) -> Tensor:
    if len(indices) == 1:
        return dense.index_select(0, indices[0])
    return dense[tuple(map(in_range, indices, dense.shape))].contiguous()


@sparse_kernel("sum.dim_IntList", COMPRESSED)
def sum_along(x: Tensor, dims: list[int], keepdim: bool = False, *, dtype: torch.dtype | None = None) -> Tensor:
    require(x.layout == torch.sparse_csr and x.is_floating_point() and keepdim and dims in ([0], [1], [-1], [-2]))
    (indices, values), shape = entries_of(x), list(x.shape)
    indices[dims[0]], shape[dims[0]] = 0, 1
    return _as_csr(coo(indices, values.to(dtype or x.dtype), shape, is_coalesced=False), x.crow_indices().dtype)


@sparse_kernel("_sparse_sum_backward", COO)
def sum_backward(grad: Tensor, x: Tensor, dims: Sequence[int]) -> Tensor:
    """Each entry of `x` gets the gradient of the sum that it went into."""
    x = x.coalesce()
    indices, values = parts_of(x)
    summed = sorted(dim % x.ndim for dim in dims)
    if kept := [indices[dim] for dim in range(len(indices)) if dim not in summed]:
        require(grad.is_sparse)
        grad = look_up(grad, torch.stack(kept))[0]
    else:
        require(not is_sparse(grad))
        grad = grad.unsqueeze(0)
    for dim in summed:
        if dim >= len(indices):
            grad = grad.unsqueeze(dim - len(indices) + 1)
    return coo(indices.clone(), grad.expand(values.shape).contiguous(), x.shape, is_coalesced=True)
