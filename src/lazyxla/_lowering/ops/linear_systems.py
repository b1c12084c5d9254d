"""Triangular, Cholesky and LU factors, and the linear systems that they solve."""

import jax
import jax.numpy as jnp
import torch
from jax import Array, lax

from lazyxla._lowering.context import Context
from lazyxla._lowering.dtypes import cast
from lazyxla._lowering.registry import lowering

_SINGULAR = "The diagonal element {value} is zero, the operation could not be completed because the matrix is singular."
_INDEFINITE = (
    "The factorization could not be completed because the input is not positive-definite "
    "(the leading minor of order {value} is not positive-definite)."
)


def _adjoint(a: Array) -> Array:
    return a.mT.conj()


def _diagonal(a: Array) -> Array:
    return jnp.diagonal(a, axis1=-2, axis2=-1)


def _identity(a: Array) -> Array:
    return jnp.broadcast_to(jnp.eye(a.shape[-2], a.shape[-1], dtype=a.dtype), a.shape)


def _first_failure(failed: Array) -> Array:
    """LAPACK's `info`: the position of the first failure, counting from 1, or 0 if there is none."""
    count = failed.shape[-1]
    first = jnp.where(failed, jnp.arange(count, dtype=jnp.int32), count).min(-1, initial=count)
    return jnp.where(first < count, first + 1, 0)


def _check_info(ctx: Context, info: Array, name: str, message: str) -> None:
    ctx.check(info != 0, info, torch.linalg.LinAlgError, f"{name}: {message}")


def _substitute(a: Array, b: Array, *, lower: bool, adjoint: bool = False, unit: bool = False) -> Array:
    """Solves `a @ x = b` for a triangular `a`, broadcasting the batch."""
    batch = jnp.broadcast_shapes(a.shape[:-2], b.shape[:-2])
    a, b = (jnp.broadcast_to(x, batch + x.shape[-2:]) for x in (a, b))
    return lax.linalg.triangular_solve(
        a, b, left_side=True, lower=lower, transpose_a=adjoint, conjugate_a=adjoint, unit_diagonal=unit
    )


@lowering("linalg_solve_triangular")
def solve_triangular(ctx: Context, a: Array, b: Array, upper: bool, left: bool, unit: bool) -> Array:
    a, b = cast(a, ctx.out.dtype), cast(b, ctx.out.dtype)
    if left:
        return _substitute(a, b, lower=not upper, unit=unit)
    return _substitute(a.mT, b.mT, lower=upper, unit=unit).mT


@lowering("triangular_solve")
def triangular_solve(ctx: Context, b: Array, a: Array, upper: bool, transpose: bool, unit: bool) -> tuple[Array, Array]:
    return _substitute(a.mT if transpose else a, b, lower=upper == transpose, unit=unit), a


def _cholesky_by_columns(a: Array) -> tuple[Array, Array]:
    """Factors one matrix up to its first minor that is not positive definite, and gives that minor's order."""
    index = jnp.arange(len(a))

    def eliminate(column: Array, state: tuple[Array, Array]) -> tuple[Array, Array]:
        a, info = state
        pivot = a[column, column].real
        info = jnp.where((info == 0) & ~(pivot > 0), cast(column + 1, info.dtype), info)
        factor = jnp.where(index == column, pivot, a[:, column]) / jnp.sqrt(pivot)
        remainder = jnp.where(index > column, a - jnp.outer(factor, factor.conj()), a)
        return jnp.where(info == 0, remainder.at[:, column].set(factor), a), info

    a, info = lax.fori_loop(0, len(a), eliminate, (a, jnp.int32(0)))
    return jnp.tril(a), info


@lowering("linalg_cholesky_ex")
def cholesky_ex(ctx: Context, a: Array, upper: bool, check_errors: bool) -> tuple[Array, Array]:
    info = jnp.zeros(a.shape[:-2], jnp.int32)
    if a.size == 0:
        return a, info
    a = _adjoint(a) if upper else a
    factor = lax.linalg.cholesky(a, symmetrize_input=False)
    # XLA answers a failure with NaN and does not say where it happened, so a failure is factored again, slowly.
    slowly = jnp.vectorize(_cholesky_by_columns, signature="(n,n)->(n,n),()")
    factor, info = lax.cond(jnp.isnan(_diagonal(factor)).any(), lambda: slowly(a), lambda: (factor, info))
    if check_errors:
        _check_info(ctx, info, "linalg.cholesky", _INDEFINITE)
    return _adjoint(factor) if upper else factor, info


@lowering("cholesky_solve", "_cholesky_solve_helper")
def cholesky_solve(ctx: Context, b: Array, factor: Array, upper: bool) -> Array:
    halfway = _substitute(factor, b, lower=not upper, adjoint=upper)
    return _substitute(factor, halfway, lower=not upper, adjoint=not upper)


@lowering("cholesky_inverse")
def cholesky_inverse(ctx: Context, factor: Array, upper: bool) -> Array:
    _check_info(ctx, _first_failure(_diagonal(factor) == 0), "cholesky_inverse", _SINGULAR)
    return cholesky_solve(ctx, _identity(factor), factor, upper)


def _lu(a: Array) -> tuple[Array, Array, Array]:
    """The packed factors, LAPACK's pivots, which count from 1, and its `info`."""
    if a.size == 0:
        return a, jnp.zeros((*a.shape[:-2], min(a.shape[-2:])), jnp.int32), jnp.zeros(a.shape[:-2], jnp.int32)
    packed, pivots, _ = lax.linalg.lu(a)
    return packed, pivots + 1, _first_failure(_diagonal(packed) == 0)


def _row_order(pivots: Array, rows: int) -> Array:
    if pivots.size == 0:
        return lax.broadcasted_iota(jnp.int32, (*pivots.shape[:-1], rows), pivots.ndim - 1)
    return lax.linalg.lu_pivots_to_permutation(jnp.clip(pivots - 1, 0, rows - 1), rows)


def _check_pivots(ctx: Context, pivots: Array, rows: int, name: str) -> None:
    message = f"{name}: pivots must be between 1 and {rows} inclusive, but one is {{value}}"
    ctx.check((pivots < 1) | (pivots > rows), pivots, RuntimeError, message)


def _lu_solve(packed: Array, pivots: Array, b: Array, left: bool = True, adjoint: bool = False) -> Array:
    if not left:
        return _adjoint(_lu_solve(packed, pivots, _adjoint(b), adjoint=not adjoint))
    b = jnp.broadcast_to(b, jnp.broadcast_shapes(packed.shape[:-2], b.shape[:-2]) + b.shape[-2:])
    if b.size == 0:
        return b
    order = jnp.broadcast_to(_row_order(pivots, b.shape[-2]), b.shape[:-1])
    if adjoint:
        x = _substitute(packed, _substitute(packed, b, lower=False, adjoint=True), lower=True, adjoint=True, unit=True)
        return jnp.take_along_axis(x, jnp.argsort(order)[..., None], -2)
    b = jnp.take_along_axis(b, order[..., None], -2)
    return _substitute(packed, _substitute(packed, b, lower=True, unit=True), lower=False)


@lowering("linalg_lu_factor_ex")
def lu_factor_ex(ctx: Context, a: Array, pivot: bool, check_errors: bool) -> tuple[Array, Array, Array]:
    packed, pivots, info = _lu(a)
    if check_errors:
        message = "linalg.lu_factor: U[{value},{value}] is zero and using it on lu_solve would divide by zero."
        ctx.check(info != 0, info, RuntimeError, message)
    return packed, pivots, info


@lowering("linalg_lu_solve")
def lu_solve(ctx: Context, packed: Array, pivots: Array, b: Array, left: bool, adjoint: bool) -> Array:
    _check_pivots(ctx, pivots, packed.shape[-1], "linalg.lu_solve")
    return _lu_solve(packed, pivots, b, left, adjoint)


def _unpack(packed: Array, pivots: Array) -> tuple[Array, Array, Array]:
    rows, rank = packed.shape[-2], min(packed.shape[-2:])
    permutation = jax.nn.one_hot(_row_order(pivots, rows), rows, dtype=packed.dtype, axis=-2)
    lower = packed[..., :rank]
    return permutation, jnp.tril(lower, -1) + _identity(lower), jnp.triu(packed[..., :rank, :])


@lowering("lu_unpack")
def lu_unpack(ctx: Context, packed: Array, pivots: Array, with_data: bool, with_pivots: bool) -> tuple[Array, ...]:
    if with_pivots:
        _check_pivots(ctx, pivots, packed.shape[-2], "lu_unpack")
    else:
        pivots = jnp.zeros(0, jnp.int32)
    wanted = (with_pivots, with_data, with_data)
    return tuple(part if asked else jnp.zeros(0) for part, asked in zip(_unpack(packed, pivots), wanted))


@lowering("linalg_lu")
def lu(ctx: Context, a: Array, pivot: bool) -> tuple[Array, Array, Array]:
    return _unpack(*_lu(a)[:2])


@lowering("_linalg_solve_ex")
def solve_ex(ctx: Context, a: Array, b: Array, left: bool, check_errors: bool) -> tuple[Array, Array, Array, Array]:
    packed, pivots, info = _lu(a)
    if check_errors:
        _check_info(ctx, info, "linalg.solve", _SINGULAR)
    if b.ndim == 1 or b.shape == a.shape[:-1]:
        return _lu_solve(packed, pivots, b[..., None], left)[..., 0], packed, pivots, info
    return _lu_solve(packed, pivots, b, left), packed, pivots, info


@lowering("linalg_inv_ex")
def inv_ex(ctx: Context, a: Array, check_errors: bool) -> tuple[Array, Array]:
    packed, pivots, info = _lu(a)
    if check_errors:
        _check_info(ctx, info, "linalg.inv", _SINGULAR)
    return _lu_solve(packed, pivots, _identity(a)), info
