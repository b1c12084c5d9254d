"""Products of a sparse matrix and a dense one. Each entry scales a row, and the rows are summed by a scatter."""

from collections.abc import Sequence

import torch
from torch import Tensor

from lazyxla._frontend import aliasing
from lazyxla._frontend.sparse.entries import entries_of
from lazyxla._frontend.sparse.table import COMPRESSED, COO, require, sparse_kernel
from lazyxla._ir.op import Number
from lazyxla._torch_private.sparse import is_sparse, parts_of, with_parts

_EXTREMES = {"max": "amax", "amax": "amax", "min": "amin", "amin": "amin"}


def _require_product(a: Tensor, b: Tensor, *others: Tensor) -> None:
    require(a.ndim == b.ndim == 2 and a.shape[1] == b.shape[0])
    require({x.dtype for x in (b, *others)} == {a.dtype} and a.dtype != torch.bool)
    require(all(x.dense_dim() == 0 for x in (a, b, *others) if is_sparse(x)))


def _scaled_rows(values: Tensor, dense: Tensor, rows: Tensor) -> Tensor:
    """In at least float32, in which a product is summed."""
    wide = torch.promote_types(values.dtype, torch.float32) if values.is_floating_point() else values.dtype
    return values.to(wide).unsqueeze(1) * dense.index_select(0, rows).to(wide)


def _summed(terms: Tensor, rows: Tensor, count: int) -> Tensor:
    return terms.new_zeros(count, terms.shape[1]).index_add_(0, rows, terms)


def _plus(start: Tensor, product: Tensor, beta: Number, alpha: Number) -> Tensor:
    """`beta * start + alpha * product`, in the layout of `product`. As for dense ones, a `beta` of 0 ignores NaN."""
    require(start.ndim <= product.ndim)
    require(all(own in (1, size) for own, size in zip(start.shape[::-1], product.shape[::-1])))
    require(torch.result_type(product, alpha) == torch.result_type(product, beta) == product.dtype)
    if alpha != 1:
        product = product * alpha
    return (product if beta == 0 else product.add(start, alpha=beta)).to(start.dtype)


def _product(a: Tensor, b: Tensor) -> Tensor:
    require(is_sparse(a) != is_sparse(b))
    (rows, columns), values = entries_of(a if is_sparse(a) else b)
    if is_sparse(a):
        return _summed(_scaled_rows(values, b, columns), rows, len(a))
    return _summed(_scaled_rows(values, a.T, rows), columns, b.shape[1]).T.contiguous()


@sparse_kernel("mm", COMPRESSED)
def mm(a: Tensor, b: Tensor) -> Tensor:
    """PyTorch's own would first sort a CSC matrix into rows, in every backward pass."""
    _require_product(a, b)
    return _product(a, b).to(a.dtype)


@sparse_kernel("addmm", COO, COMPRESSED)
def addmm(start: Tensor, a: Tensor, b: Tensor, *, beta: Number = 1, alpha: Number = 1) -> Tensor:
    require(not is_sparse(start))
    _require_product(a, b, start)
    return _plus(start, _product(a, b), beta, alpha)


@sparse_kernel("addmm.out", COO, COMPRESSED)
def addmm_out(start: Tensor, a: Tensor, b: Tensor, *, out: Tensor, **factors: Number) -> Tensor:
    require(not is_sparse(out) and out.dtype == start.dtype)
    return aliasing.write_out(out, addmm(start, a, b, **factors))


@sparse_kernel("addmm_", COO)
def addmm_(start: Tensor, a: Tensor, b: Tensor, **factors: Number) -> Tensor:
    require(start.shape == (*a.shape[:1], *b.shape[1:]))
    return addmm_out(start, a, b, out=start, **factors)


@sparse_kernel("addmv.out", COMPRESSED)
def addmv_out(start: Tensor, a: Tensor, vector: Tensor, *, out: Tensor, **factors: Number) -> Tensor:
    require(vector.ndim == 1 and start.ndim <= 1 and out.dtype == a.dtype)
    require(not any(map(is_sparse, (start, vector, out))))
    return aliasing.write_out(out, addmm(start.reshape(-1, 1), a, vector.unsqueeze(1), **factors).squeeze(1))


def _sampled(a: Tensor, b: Tensor, rows: Tensor, columns: Tensor) -> Tensor:
    """The elements of `a @ b.T` at these coordinates."""
    return (a.index_select(0, rows) * b.index_select(0, columns)).sum(1)


def _with_values(model: Tensor, values: Tensor) -> Tensor:
    return with_parts(model, [*(indices.clone() for indices in parts_of(model)[:-1]), values])


@sparse_kernel("sparse_sampled_addmm", COMPRESSED)
def sampled_addmm(pattern: Tensor, a: Tensor, b: Tensor, *, beta: Number = 1, alpha: Number = 1) -> Tensor:
    require(pattern.layout == torch.sparse_csr and not (is_sparse(a) or is_sparse(b)) and a.is_floating_point())
    _require_product(a, b, pattern)
    require(pattern.shape == (len(a), b.shape[1]))
    (rows, columns), values = entries_of(pattern)
    return _with_values(pattern, _plus(values, _sampled(a, b.T, rows, columns), beta, alpha))


def _row_lengths(a: Tensor) -> Tensor:
    return a.crow_indices().diff().clamp(min=1).unsqueeze(1)


@sparse_kernel("_sparse_mm_reduce_impl", COMPRESSED)
def reduced_product(a: Tensor, b: Tensor, reduction: str) -> tuple[Tensor, Tensor]:
    """Also gives the entry behind each extreme, for the gradient. In an empty row that is one past the last entry."""
    require(a.layout == torch.sparse_csr and not is_sparse(b) and a.is_floating_point())
    require(reduction in ("sum", "mean", *_EXTREMES))
    _require_product(a, b)
    (rows, columns), values = entries_of(a)
    terms, winners = _scaled_rows(values, b, columns), a.col_indices().new_empty(0)
    if reduction not in _EXTREMES:
        total = _summed(terms, rows, len(a))
        return (total / _row_lengths(a) if reduction == "mean" else total).to(b.dtype), winners
    places = rows.unsqueeze(1).expand(terms.shape)
    best = terms.new_zeros(len(a), b.shape[1]).scatter_reduce(
        0, places, terms, _EXTREMES[reduction], include_self=False
    )
    if a.requires_grad or b.requires_grad:
        is_best = (terms == best.index_select(0, rows)) | terms.isnan()
        turns = torch.arange(len(values), device=b.device).unsqueeze(1).where(is_best, len(values))
        winners = turns.new_full(best.shape, len(values)).scatter_reduce(0, places, turns, "amin").to(winners.dtype)
    return best.to(b.dtype), winners


@sparse_kernel("_sparse_mm_reduce_impl_backward", COMPRESSED)
def reduced_product_backward(
    a: Tensor, grad: Tensor, b: Tensor, reduction: str, winners: Tensor, wanted: Sequence[bool]
) -> tuple[Tensor | None, Tensor | None]:
    (rows, columns), values = entries_of(a)
    shares = (grad / _row_lengths(a) if reduction == "mean" else grad).index_select(0, rows)

    def times(factors: Tensor) -> Tensor:
        """An entry that has lost gets nothing, even if its factor is infinite."""
        if reduction not in _EXTREMES:
            return shares * factors
        turns = torch.arange(len(values), device=b.device).unsqueeze(1)
        return (shares * factors).where(winners.index_select(0, rows) == turns, 0)

    return (
        _with_values(a, times(b.index_select(0, columns)).sum(1)) if wanted[0] else None,
        _summed(times(values.unsqueeze(1)), columns, len(b)) if wanted[1] else None,
    )
