"""Distances between the rows of matrices, and their gradients."""

import math
from collections.abc import Callable
from functools import partial

import jax
import jax.numpy as jnp
from jax import Array, lax

from lazyxla._lowering.algorithms.products import wide_einsum
from lazyxla._lowering.axes import is_symbolic, positions, surely_at_most
from lazyxla._lowering.context import Context
from lazyxla._lowering.dtypes import widen
from lazyxla._lowering.elementwise import nan_safe_max, nan_safe_min
from lazyxla._lowering.registry import lowering

#: PyTorch's `compute_mode`s that may use a matrix product, and the row count above which the default one does.
_PRODUCT_IF_LARGE, _PRODUCT_ALWAYS, _MANY_ROWS = 0, 1, 25
#: About as many elements as stay in the CPU's cache.
_CACHED_ELEMENTS = 1 << 17


def _by_row(ctx: Context, function: Callable[..., Array], a: Array, b: Array, *per_pair: Array) -> Array:
    """For each row of `a`, `function` of its differences from the rows of `b` and of its row in each of `per_pair`."""
    if ctx.platform != "cpu":
        return jax.vmap(lambda row, *rest: function(row[..., None, :] - b, *rest), -2, -2)(a, *per_pair)
    rows, batch = a.shape[-2], jnp.broadcast_shapes(a.shape[:-2], b.shape[:-2])
    # XLA:CPU stores all the differences before it reduces them, so it gets only as many as stay in the cache.
    at_once = _CACHED_ELEMENTS // max(math.prod((*batch, *b.shape[-2:])), 1)
    results = lax.map(
        lambda row: function(row[0][..., None, :] - b, *row[1:]),
        [jnp.moveaxis(x, -2, 0) for x in (a, *per_pair)],
        batch_size=max(min(at_once, rows), 1),
    )
    return jnp.moveaxis(results, 0, -2)


def _norm(p: float, differences: Array) -> Array:
    gaps = jnp.abs(differences)
    if p == 0:
        return nan_safe_min(jnp.ceil(gaps), 1).sum(-1)
    if p == math.inf:
        # XLA's maximum may drop a NaN.
        return jnp.where(jnp.isnan(gaps).any(-1), jnp.nan, gaps.max(-1, initial=0))
    return jnp.sqrt((gaps * gaps).sum(-1)) if p == 2 else (gaps**p).sum(-1) ** (1 / p)


def _norm_backward(p: float, differences: Array, grad: Array, norm: Array) -> Array:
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


def _row_gradients(ctx: Context, grad: Array, a: Array, b: Array, p: float, distances: Array) -> Array:
    return _by_row(ctx, lambda *row: _norm_backward(p, *row).sum(-2), a, b, grad, distances)


@lowering("_euclidean_dist")
def euclidean_dist(ctx: Context, a: Array, b: Array) -> Array:
    squares = jnp.square(widen(a)).sum(-1)[..., :, None] + jnp.square(widen(b)).sum(-1)[..., None, :]
    return jnp.sqrt(nan_safe_max(squares - 2 * wide_einsum("...ik,...jk->...ij", a, b), 0))


@lowering("_cdist_forward", static=("p",))
def cdist(ctx: Context, a: Array, b: Array, p: float, mode: int | None) -> Array:
    large = any(surely_at_most(_MANY_ROWS + 1, x.shape[-2]) for x in (a, b))
    if p == 2 and (mode == _PRODUCT_ALWAYS or (mode in (None, _PRODUCT_IF_LARGE) and large)):
        return euclidean_dist(ctx, a, b)
    return _by_row(ctx, partial(_norm, p), widen(a), widen(b))


@lowering("_cdist_backward", static=("p",))
def cdist_backward(ctx: Context, grad: Array, a: Array, b: Array, p: float, distances: Array) -> Array:
    if grad.size == 0:
        return jnp.zeros(())
    return _row_gradients(ctx, grad, a, b, p, distances).reshape(ctx.out.shape)


def place_of_pair(first: Array, second: Array, rows: int | Array) -> Array:
    """Where `pdist` puts the distance from a row to a later one."""
    return first * rows - (first + 1) * (first + 2) // 2 + second


@lowering("_pdist_forward", static=("p",))
def pdist(ctx: Context, x: Array, p: float) -> Array:
    distances = _by_row(ctx, partial(_norm, p), x, x)
    if not is_symbolic(x.shape[0]):
        return distances[jnp.triu_indices(len(x), 1)]
    row, column = (positions(distances.shape, axis).astype(jnp.int64) for axis in (0, 1))
    place = jnp.where(column > row, place_of_pair(row, column, x.shape[0]), ctx.out.size)
    return jnp.zeros(ctx.out.shape, x.dtype).at[place].set(distances, mode="drop")


@lowering("_pdist_backward", static=("p",))
def pdist_backward(ctx: Context, grad: Array, x: Array, p: float, distances: Array) -> Array:
    def symmetric(pairs: Array) -> Array:
        upper = jnp.zeros((len(x), len(x)), pairs.dtype).at[jnp.triu_indices(len(x), 1)].set(pairs)
        return upper + upper.T

    return _row_gradients(ctx, symmetric(grad), x, x, p, symmetric(distances))
