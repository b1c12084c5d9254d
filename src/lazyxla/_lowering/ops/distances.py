"""Distances between the rows of matrices, and their gradients."""

import math

import jax.numpy as jnp
from jax import Array

from lazyxla._lowering.context import Context
from lazyxla._lowering.dtypes import widen
from lazyxla._lowering.ops.matmul import contract
from lazyxla._lowering.registry import lowering

# PyTorch's `compute_mode`s that may use a matrix product, and the row count above which the default one does.
_PRODUCT_IF_LARGE, _PRODUCT_ALWAYS, _LARGE = 0, 1, 25


def _differences(a: Array, b: Array) -> Array:
    return a[..., :, None, :] - b[..., None, :, :]


def _norm(differences: Array, p: float) -> Array:
    gaps = jnp.abs(differences)
    if p == 0:
        return jnp.minimum(jnp.ceil(gaps), 1).sum(-1)
    if p == math.inf:
        # XLA's maximum may drop a NaN.
        return jnp.where(jnp.isnan(gaps).any(-1), jnp.nan, gaps.max(-1, initial=0))
    return jnp.sqrt((gaps * gaps).sum(-1)) if p == 2 else (gaps**p).sum(-1) ** (1 / p)


def _norm_backward(grad: Array, differences: Array, p: float, norm: Array) -> Array:
    grad, norm, gaps, signs = grad[..., None], norm[..., None], jnp.abs(differences), jnp.sign(differences)
    if p == 0:
        return jnp.zeros_like(differences)
    if p == 1:
        return grad * signs
    if p == math.inf:
        return grad * signs * (gaps == norm)
    if p == 2:
        return jnp.where(norm == 0, 0, differences * (grad / norm))
    return jnp.where((norm == 0) | (gaps == 0), 0, signs * gaps ** (p - 1) * (grad / norm ** (p - 1)))


@lowering("_euclidean_dist")
def euclidean_dist(ctx: Context, a: Array, b: Array) -> Array:
    squares = jnp.square(widen(a)).sum(-1)[..., :, None] + jnp.square(widen(b)).sum(-1)[..., None, :]
    return jnp.sqrt(jnp.maximum(squares - 2 * contract("...ik,...jk->...ij", a, b), 0))


@lowering("_cdist_forward", static=("p",))
def cdist(ctx: Context, a: Array, b: Array, p: float, mode: int | None) -> Array:
    large = max(a.shape[-2], b.shape[-2]) > _LARGE
    if p == 2 and (mode == _PRODUCT_ALWAYS or (mode in (None, _PRODUCT_IF_LARGE) and large)):
        return euclidean_dist(ctx, a, b)
    return _norm(_differences(widen(a), widen(b)), p)


@lowering("_cdist_backward", static=("p",))
def cdist_backward(ctx: Context, grad: Array, a: Array, b: Array, p: float, distances: Array) -> Array:
    return _norm_backward(grad, _differences(a, b), p, distances).sum(-2).reshape(ctx.out.shape)


@lowering("_pdist_forward", static=("p",))
def pdist(ctx: Context, x: Array, p: float) -> Array:
    return _norm(_differences(x, x), p)[jnp.triu_indices(len(x), 1)]


@lowering("_pdist_backward", static=("p",))
def pdist_backward(ctx: Context, grad: Array, x: Array, p: float, distances: Array) -> Array:
    def symmetric(pairs: Array) -> Array:
        upper = jnp.zeros((len(x), len(x)), pairs.dtype).at[jnp.triu_indices(len(x), 1)].set(pairs)
        return upper + upper.T

    return _norm_backward(symmetric(grad), _differences(x, x), p, symmetric(distances)).sum(-2)
