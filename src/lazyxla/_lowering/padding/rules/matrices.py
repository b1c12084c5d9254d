"""Factorisations, linear systems and Fourier transforms."""

from typing import Any

import jax.numpy as jnp

from lazyxla._lowering.padding.call import PaddedCall
from lazyxla._lowering.padding.table import padding_rule
from lazyxla._lowering.padding.values import Padded, bound, is_dynamic, line, require_fixed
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


def _for_each_matrix(call: PaddedCall, batch: int) -> PaddedCall:
    """A padded matrix of the batch is a copy of the first, which passes every check that the real ones do."""
    return call.with_each(lambda x: x.repeating_first(range(min(batch, x.ndim))))


@padding_rule("linalg_qr", "geqrf", "linalg_householder_product", "ormqr")
@padding_rule("_linalg_svd", "_linalg_eigh", "linalg_eig", "_linalg_eigvals")
def of_fixed_matrices(call: PaddedCall) -> Any:
    batch = call.args[0].ndim - 2
    require_fixed(*(size for x in call.tensors() for size in x.shape[batch:]))
    return _for_each_matrix(call, batch).run()


@padding_rule(*_SQUARE)
def with_identity_in_the_padding(call: PaddedCall) -> Any:
    name = _SQUARE[call.name]
    matrix: Padded = call[name]
    rows, columns = matrix.shape[-2:]
    if is_dynamic(rows, columns) and rows != columns:
        raise Unsupported("only a square matrix can be extended by the identity")
    if call.name == "_linalg_solve_ex" and _may_be_vectors(matrix, call["B"]):
        raise Unsupported("whether the right-hand side is a batch of vectors depends on the sizes")
    identity = jnp.eye(bound(rows), bound(columns))
    changes = {name: matrix.repeating_first(range(matrix.ndim - 2)).masked(identity, [-2, -1])}
    for pivots in ("pivots", "LU_pivots"):
        if pivots in call and call[pivots].array.size:
            changes[pivots] = call[pivots].masked(line(call[pivots].array.shape[-1]) + 1)
    return call.with_each(lambda x: x.masked(0)).run(**changes)


def _may_be_vectors(matrix: Padded, right: Padded) -> bool:
    """PyTorch decides by comparing sizes, which two different variables leave open."""
    pairs = list(zip(matrix.shape[:-1], right.shape))
    differ = [(a, b) for a, b in pairs if a != b]
    return 1 < right.ndim == matrix.ndim - 1 and bool(differ) and all(is_dynamic(a, b) for a, b in differ)


@padding_rule("_fft_c2c", "_fft_r2c", "_fft_c2r")
def fft(call: PaddedCall) -> Any:
    require_fixed(*(x.shape[dim] for x in (call["self"], call.out) for dim in call["dim"]))
    return call.run()
