"""Linear algebra that depends on strides, or for which PyTorch would read an error code back from the device."""

import torch
from torch import Tensor

from lazyxla._frontend.kernel_table import composite, decomposition
from lazyxla._frontend.sizes.rule_table import tensor_rule


@composite("linalg_cholesky")
@decomposition("cholesky")
@tensor_rule("cholesky")
def cholesky(a: Tensor, upper: bool = False) -> Tensor:
    return torch.linalg.cholesky_ex(a, upper=upper, check_errors=True)[0]


@composite("linalg_inv")
def inv(a: Tensor) -> Tensor:
    return torch.linalg.inv_ex(a, check_errors=True)[0]


@composite("linalg_tensorinv")
def tensorinv(a: Tensor, ind: int = 2) -> Tensor:
    rows, columns = a.shape[:ind], a.shape[ind:]
    if ind <= 0 or rows.numel() != columns.numel():
        raise RuntimeError(f"linalg.tensorinv: ind={ind} does not split the shape {list(a.shape)} into a square matrix")
    return inv(a.reshape(rows.numel(), columns.numel())).reshape(columns + rows)


@composite("linalg_solve")
def solve(a: Tensor, b: Tensor, *, left: bool = True) -> Tensor:
    return torch.linalg.solve_ex(a, b, left=left, check_errors=True)[0]


@composite("linalg_lu_factor")
def lu_factor(a: Tensor, *, pivot: bool = True) -> tuple[Tensor, Tensor]:
    return torch.linalg.lu_factor_ex(a, pivot=pivot, check_errors=True)[:2]


def _determinant_factors(a: Tensor, name: str) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """The sign and the numbers whose product is the determinant, then the LU factors and pivots."""
    if a.ndim < 2 or a.shape[-1] != a.shape[-2]:
        raise RuntimeError(f"{name}: A must be batches of square matrices, but its shape is {list(a.shape)}")
    if a.dtype not in (torch.float32, torch.float64, torch.complex64, torch.complex128):
        raise RuntimeError(f"{name}: Expected a float, double or complex tensor as input. Got {a.dtype}")
    # Autograd's formulas count on the CPU's habit of factoring the transpose when that saves it a copy.
    packed, pivots, _ = torch.linalg.lu_factor_ex(a.mT if a.is_contiguous() and not a.is_complex() else a)
    swaps = (pivots != torch.arange(1, a.shape[-1] + 1, device=a.device)).sum(-1)
    return 1 - 2 * (swaps % 2), packed.diagonal(dim1=-2, dim2=-1), packed, pivots


@decomposition("_linalg_det")
@tensor_rule("_linalg_det")
def det(a: Tensor) -> tuple[Tensor, ...]:
    sign, diagonal, *factors = _determinant_factors(a, "linalg.det")
    return sign * diagonal.prod(-1), *factors


@decomposition("_linalg_slogdet")
@tensor_rule("_linalg_slogdet")
def slogdet(a: Tensor) -> tuple[Tensor, ...]:
    sign, diagonal, *factors = _determinant_factors(a, "linalg.slogdet")
    return sign * diagonal.sgn().prod(-1), diagonal.abs().log().sum(-1), *factors
