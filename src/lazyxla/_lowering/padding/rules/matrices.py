"""Factorisations, linear systems and Fourier transforms."""

from typing import Any

import jax.numpy as jnp
from jax import Array

from lazyxla._lowering.padding.call import PaddedCall
from lazyxla._lowering.padding.table import padding_rule
from lazyxla._lowering.padding.values import (
    Dim,
    Padded,
    bound,
    fitted,
    is_dynamic,
    line,
    real,
    require_fixed,
    with_length,
)
from lazyxla._lowering.registry import Unsupported

#: For each op that takes a square matrix, its name. Such an op treats the blocks of a block-diagonal matrix apart.
_SQUARE = {
    "linalg_solve_triangular": "self",
    "triangular_solve": "A",
    "linalg_cholesky_ex": "self",
    "cholesky_solve": "input2",
    "_cholesky_solve_helper": "A",
    "cholesky_inverse": "self",
    "linalg_lu_factor_ex": "A",
    "linalg_lu": "A",
    "linalg_lu_solve": "LU",
    "lu_unpack": "LU_data",
    "_linalg_solve_ex": "A",
    "linalg_inv_ex": "A",
    "linalg_matrix_exp": "self",
}


@padding_rule("_linalg_eigh", "linalg_eig", "_linalg_eigvals")
def of_fixed_matrices(call: PaddedCall) -> Any:
    require_fixed(*call.args[0].shape[-2:])
    return call.masked(0).run()


@padding_rule("_linalg_svd")
def svd(call: PaddedCall) -> Any:
    if call["compute_uv"]:
        return of_fixed_matrices(call)  # The vectors of a singular value of zero could point into the padding.
    return call.as_results(*call.masked(0).run())


@padding_rule("linalg_qr", "geqrf")
def qr(call: PaddedCall) -> Any:
    """Rows and columns of zeros change no reflection, and add only those that reflect nothing."""
    return call.as_results(*call.masked(0).run())


def _with_reflections(call: PaddedCall, name: str, scales_name: str, rows: int, columns: int) -> PaddedCall:
    """LAPACK wants no more reflections than columns, and no more columns than rows, of the buffers too."""
    call = call.masked(0)
    reflectors, scales = call[name].array, call[scales_name].array
    reflectors = fitted(reflectors, [*reflectors.shape[:-2], rows, columns])
    return call.with_args(**{name: reflectors, scales_name: with_length(scales, -1, min(scales.shape[-1], columns))})


@padding_rule("linalg_householder_product")
def householder_product(call: PaddedCall) -> Array:
    rows, columns = call.out.array.shape[-2:]
    return fitted(_with_reflections(call, "input", "tau", max(rows, columns), columns).run(), call.out.array.shape)


@padding_rule("ormqr")
def ormqr(call: PaddedCall) -> Array:
    rows = call["self"].array.shape[-2]
    return _with_reflections(call, "self", "input2", rows, min(rows, call["input2"].array.shape[-1])).run()


@padding_rule("linalg_lstsq")
def least_squares(call: PaddedCall) -> Any:
    """Rows of zeros add no error, and the solution of least norm has nothing for columns of zeros."""
    a = call["self"]
    if call["rcond"] is None:
        call = call.with_args(rcond=jnp.finfo(a.dtype).eps * jnp.maximum(*map(real, a.shape[-2:])))
    if (call["driver"] or "gelsy").lower() != "gelsy":
        require_fixed(*a.shape[-2:])  # The other drivers give residuals only for a tall matrix.
    return call.masked(0).run()


@padding_rule(*_SQUARE)
def with_identity_in_the_padding(call: PaddedCall) -> Any:
    name = _SQUARE[call.name]
    matrix: Padded = call[name]
    rows, columns = matrix.shape[-2:]
    if is_dynamic(rows, columns) and rows != columns:
        raise Unsupported("only a square matrix can be extended by the identity")
    changes = {name: matrix.masked(jnp.eye(bound(rows), bound(columns)))}
    for argument in ("pivots", "LU_pivots"):
        if argument in call and call[argument].array.size and call.get("unpack_pivots") is not False:
            changes[argument] = _without_padded_swaps(call, call[argument], rows)
    if call.name == "_linalg_solve_ex" and call["B"].ndim + 1 == matrix.ndim == call.out.ndim:
        # The lowering would take matrices for a batch of vectors if their bounds happened to fit.
        right = call["B"].masked(0)
        changes["B"] = Padded(right.array[None], (1, *right.shape))
    return call.masked(0).run(**changes)


def _without_padded_swaps(call: PaddedCall, pivots: Padded, rows: Dim) -> Padded:
    if is_dynamic(rows):
        message = f"{call.name}: pivots must be between 1 and {{size}} inclusive, but one is {{value}}"
        call.ctx.check(pivots.masked(0).array > real(rows), pivots.array, RuntimeError, message, real(rows))
    return pivots.masked(line(pivots.array.shape[-1]) + 1)


@padding_rule("_fft_c2c", "_fft_r2c", "_fft_c2r")
def fft(call: PaddedCall) -> Any:
    require_fixed(*(x.shape[dim] for x in (call["self"], call.out) for dim in call["dim"]))
    return call.run()
