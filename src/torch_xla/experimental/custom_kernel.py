"""Kernels that were written for a TPU, and here run on every platform."""

from torch import Tensor

from lazyxla.kernels import flash_attention, gmm, make_kernel_from_pallas, tgmm
from torch_xla import _left_out

__all__ = ["GMM", "flash_attention", "gmm", "gmm_backward", "jax_import_guard", "make_kernel_from_pallas", "tgmm"]

__getattr__ = _left_out.attributes_of(__name__)


def jax_import_guard() -> None:
    """Cannot matter. PyTorch/XLA must claim the TPU before JAX does, where lazyxla shares JAX's runtime."""


def gmm_backward(
    grad: Tensor, lhs: Tensor, rhs: Tensor, group_sizes: Tensor, tiling: object = None
) -> tuple[Tensor, Tensor]:
    """The gradients of `gmm`'s two operands."""
    return gmm(grad, rhs, group_sizes, transpose_rhs=True), tgmm(lhs.T, grad, group_sizes)


class GMM:
    """`GMM.apply` is `gmm`, which has a gradient of its own here."""

    apply = staticmethod(gmm)
