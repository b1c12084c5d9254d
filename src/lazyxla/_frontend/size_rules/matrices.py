"""Rules for factorisations, linear systems, distances and Fourier transforms."""

from lazyxla._frontend.size_rules.arithmetic import Ints, Shape, Size, fixed, larger, replaced, require, same, smaller
from lazyxla._frontend.size_rules.table import size_rule


@size_rule("linalg_qr geqrf _linalg_svd linalg_lu_factor_ex linalg_lu")
def factorise(a: Shape) -> Shape:
    """The factors, or the pivots, have the shorter side of the matrix among their sizes."""
    return (smaller(a[-2], a[-1]),)


@size_rule("lu_unpack")
def lu_unpack(packed: Shape, pivots: Shape, *, unpack_pivots: bool) -> Shape:
    if unpack_pivots:
        # The CPU also takes longer pivots, so this is no check for the program.
        require(pivots == (*packed[:-2], *factorise(packed)))
    return factorise(packed)


@size_rule("linalg_householder_product")
def householder_product(a: Shape, scales: Shape) -> None:
    require(a[-1] <= a[-2], "input.shape[-2] must be greater than or equal to input.shape[-1]")
    require(scales[-1] <= a[-1], "input.shape[-1] must be greater than or equal to tau.shape[-1]")


@size_rule("_linalg_solve_ex")
def solve(a: Shape, b: Shape) -> None:
    if len(b) == len(a) - 1 > 1 and b != a[:-1]:
        fixed(*a, *b)  # Otherwise `b` would turn into a batch of vectors at some values of the sizes.


@size_rule("linalg_cross")
def cross(a: Shape, b: Shape, *, dim: int) -> None:
    same((a[dim], b[dim]), (3, 3))


@size_rule("_pdist_forward")
def pdist(x: Shape) -> Shape:
    return (x[0] * larger(x[0] - 1, 0) // 2,)


@size_rule("_pdist_backward")
def pdist_backward(grad: Shape, x: Shape, p: float, distances: Shape) -> None:
    same(grad, pdist(x))
    same(distances, grad)


@size_rule("_fft_r2c")
def fft_from_real(x: Shape, dims: Ints, normalization: int, onesided: bool) -> Shape:
    return replaced(x, dims[-1], x[dims[-1]] // 2 + 1) if onesided else x


@size_rule("_fft_c2r", sizes=("last_dim_size",))
def fft_to_real(x: Shape, dims: Ints, normalization: int, length: Size) -> Shape:
    fixed(x[dims[-1]], length)
    same(x[dims[-1]], length // 2 + 1)
    return replaced(x, dims[-1], length)
