"""The precision of float32 matrix products and convolutions."""

from lazyxla import get_matmul_precision as get_mat_mul_precision
from lazyxla import set_matmul_precision as set_mat_mul_precision

__all__ = ["get_mat_mul_precision", "set_mat_mul_precision"]
