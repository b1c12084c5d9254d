"""Orthogonal and spectral factorisations, the matrix exponential and the cross product."""

import math

import jax.numpy as jnp
import torch
from jax import Array, lax

from lazyxla._lowering.context import Context
from lazyxla._lowering.dtypes import cast, widen
from lazyxla._lowering.registry import Unsupported, lowering

_TAYLOR_DEGREE = 19
#: By the width of a real number, the largest 1-norm at which that many terms are exact to rounding.
_TAYLOR_RADIUS = {32: 3.0, 64: 1.09}


def _absent() -> Array:
    """What PyTorch returns for a factor that was not asked for."""
    return jnp.zeros(0)


@lowering("linalg_qr")
def qr(ctx: Context, a: Array, mode: str) -> tuple[Array, Array]:
    q, r = lax.linalg.qr(a, full_matrices=mode == "complete")
    return _absent() if mode == "r" else q, r


@lowering("geqrf")
def geqrf(ctx: Context, a: Array) -> tuple[Array, Array]:
    reflectors, scales = jnp.linalg.qr(a, mode="raw")
    return reflectors.mT, scales


@lowering("linalg_householder_product")
def householder_product(ctx: Context, reflectors: Array, scales: Array) -> Array:
    if scales.size == 0:
        return jnp.eye(reflectors.shape[-2], reflectors.shape[-1])
    return lax.linalg.householder_product(reflectors, scales)


@lowering("ormqr")
def ormqr(ctx: Context, reflectors: Array, scales: Array, other: Array, left: bool, transpose: bool) -> Array:
    if scales.size == 0:
        return other
    return lax.linalg.ormqr(reflectors[..., : scales.shape[-1]], scales, other, left=left, transpose=transpose)


def _zero_unless_finite(a: Array) -> tuple[Array, Array]:
    """`a` with zeros for each matrix that is not finite, since LAPACK may never converge, and which were finite."""
    finite = jnp.isfinite(a).all((-2, -1), keepdims=True)
    return jnp.where(finite, a, 0), finite


@lowering("_linalg_svd")
def svd(ctx: Context, a: Array, full_matrices: bool, compute_uv: bool, driver: str | None) -> tuple[Array, ...]:
    message = "linalg.svd: The algorithm failed to converge because the input matrix contained non-finite values."
    ctx.check(jnp.isnan(a), 0, torch.linalg.LinAlgError, message)
    a, finite = _zero_unless_finite(a)
    if not compute_uv:
        return _absent(), jnp.where(finite[..., 0], lax.linalg.svd(a, compute_uv=False), jnp.nan), _absent()
    u, s, vh = lax.linalg.svd(a, full_matrices=full_matrices)
    return jnp.where(finite, u, jnp.nan), jnp.where(finite[..., 0], s, jnp.nan), jnp.where(finite, vh, jnp.nan)


@lowering("linalg_lstsq")
def lstsq(ctx: Context, a: Array, b: Array, rcond: Array | None, driver: str | None) -> tuple[Array, ...]:
    rows, columns = a.shape[-2:]
    driver = (driver or "gelsy").lower()
    if driver == "gels" or (driver != "gelsy" and rows > columns) or not (a.size and b.size):
        raise Unsupported("Whether there are residuals, or an error, depends on the rank")
    a, finite = _zero_unless_finite(a)
    ctx.check(~finite, 0, RuntimeError, "linalg.lstsq: input tensor should not contain infs or NaNs.")
    u, s, vh = lax.linalg.svd(a, full_matrices=False)
    epsilon = jnp.finfo(s.dtype).eps
    cutoff = epsilon * max(rows, columns) if rcond is None else cast(rcond, s.dtype)
    if driver != "gelsy":
        cutoff = jnp.where(cutoff < 0, epsilon, cutoff)
    kept = s > cutoff * s[..., :1]
    is_vector = ctx.out.ndim < a.ndim
    projected = u.mT.conj() @ (b[..., None] if is_vector else b)
    x = vh.mT.conj() @ (cast(jnp.where(kept, 1 / s, 0), a.dtype)[..., None] * projected)
    return x[..., 0] if is_vector else x, _absent(), kept.sum(-1), _absent() if driver == "gelsy" else s


@lowering("_linalg_eigh")
def eigh(ctx: Context, a: Array, triangle: str, compute_v: bool) -> tuple[Array, Array]:
    vectors, values = lax.linalg.eigh(a, lower=triangle.upper() == "L", symmetrize_input=False)
    return values, vectors if compute_v else _absent()


def _eig(ctx: Context, a: Array, with_vectors: bool) -> list[Array]:
    if ctx.platform == "tpu":
        raise Unsupported("XLA has no general eigendecomposition for TPUs")
    a, finite = _zero_unless_finite(a)
    ctx.check(~finite, 0, RuntimeError, "linalg.eig: input tensor should not contain infs or NaNs.")
    return list(lax.linalg.eig(a, compute_left_eigenvectors=False, compute_right_eigenvectors=with_vectors))


@lowering("linalg_eig")
def eig(ctx: Context, a: Array) -> tuple[Array, ...]:
    return tuple(_eig(ctx, a, True))


@lowering("_linalg_eigvals")
def eigvals(ctx: Context, a: Array) -> Array:
    return _eig(ctx, a, False)[0]


def _exp_taylor(a: Array) -> Array:
    """Horner's rule in the fourth power of `a` (Paterson and Stockmeyer), which takes 7 products instead of 19."""
    square = a @ a
    powers, fourth = [jnp.eye(a.shape[-1], dtype=a.dtype), a, square, square @ a], square @ square
    total, *lower = (
        sum((power * (1 / math.factorial(start + k)) for k, power in enumerate(powers)), jnp.zeros_like(a))
        for start in reversed(range(0, _TAYLOR_DEGREE, len(powers)))
    )
    for terms in lower:
        total = total @ fourth + terms
    return total


@lowering("linalg_matrix_exp")
def matrix_exp(ctx: Context, a: Array) -> Array:
    a = widen(a)
    if a.shape[-1] == 1:
        return jnp.exp(a)
    a, finite = _zero_unless_finite(a)
    norm = jnp.abs(a).sum(-2, keepdims=True).max(-1, keepdims=True)
    limits = jnp.finfo(a.dtype)
    halvings = cast(jnp.clip(jnp.ceil(jnp.log2(norm / _TAYLOR_RADIUS[limits.bits])), 0, limits.maxexp), jnp.int32)
    root = _exp_taylor(a * jnp.ldexp(jnp.ones_like(norm), -halvings))
    power = lax.fori_loop(0, halvings.max(), lambda done, x: jnp.where(done < halvings, x @ x, x), root)
    return jnp.where(finite, power, jnp.nan)


@lowering("linalg_cross")
def cross(ctx: Context, a: Array, b: Array, dim: int) -> Array:
    (a0, a1, a2), (b0, b1, b2) = (jnp.split(widen(x), 3, dim) for x in (a, b))
    return jnp.concatenate([a1 * b2 - a2 * b1, a2 * b0 - a0 * b2, a0 * b1 - a1 * b0], dim)
