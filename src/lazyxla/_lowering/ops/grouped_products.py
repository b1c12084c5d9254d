"""Products in which each group of rows has its own matrix, as the experts of a mixture have.

The groups' sizes are known only at run time, so a loop takes each group in tiles of a fixed number of rows. The work is
then that of the real rows and of one more tile for each group at most. `lax.ragged_dot` multiplies every row by every
matrix on the CPU and on a GPU, so only a TPU, which has a kernel for it, uses that.
"""

from collections.abc import Callable

import jax.numpy as jnp
from jax import Array, lax

from lazyxla._lowering.algorithms.products import keep_transpose, multiplied_as, precision_for, wide_matmul
from lazyxla._lowering.axes import positions
from lazyxla._lowering.context import Context
from lazyxla._lowering.dtypes import cast, opmath
from lazyxla._lowering.ops.matmul import mm
from lazyxla._lowering.registry import Unsupported, lowering

#: The limits on the rows of a tile. A larger tile wastes more on the end of each group.
_LEAST_TILE, _MOST_TILE = 16, 128

#: Adds a tile to a result. It gets the tile's first row, a column that marks the group's own rows, and the result.
AddTile = Callable[[Array, Array, Array], Array]


def _tile_size(rows: int, groups: int) -> int:
    """Somewhat more than an even share, since each tile costs a pass over its group's matrix."""
    wanted = -(-5 * rows // (4 * groups))
    return min(rows, _MOST_TILE, -(-wanted // _LEAST_TILE) * _LEAST_TILE)


def group_ends(offsets: Array, rows: int | Array) -> Array:
    """As on the CPU, offsets count as the ends of a slice do."""
    return jnp.clip(jnp.where(offsets < 0, offsets + rows, offsets), 0, rows)


def _bounds(offsets: Array, rows: int) -> Array:
    """Where each group starts, and the last ends."""
    return jnp.pad(group_ends(offsets, rows), (1, 0))


def check_depth(ctx: Context, offsets: Array, depth: int | Array) -> None:
    """The CPU takes two matrices of unequal depth, as long as the groups end within both."""
    outside = (offsets < 0) | (offsets > depth)
    ctx.check(outside, offsets, RuntimeError, f"{ctx.name}: the offset {{value}} is not within both matrices")


def _over_tiles(start: Array, stop: Array, tile: int, rows: int, add: AddTile, result: Array) -> Array:
    def step(number: Array, result: Array) -> Array:
        wanted = start + number * tile
        first = jnp.minimum(wanted, rows - tile)
        row = first + jnp.arange(tile, dtype=first.dtype)[:, None]
        return add(first, (row >= wanted) & (row < stop), result)

    total: Array = lax.fori_loop(jnp.int32(0), (stop - start + tile - 1) // tile, step, result)
    return total


def _rows_by_group(x: Array, weights: Array, offsets: Array, is_transposed: bool) -> Array:
    """Each row of `x` times its group's matrix, or that matrix's transpose. The rows of no group are zero."""
    rows, groups = len(x), len(weights)
    tile, bounds = _tile_size(rows, groups), _bounds(offsets, rows)
    # Taking a matrix out of the weights copies it, so the loop leaves out the groups that have no rows.
    is_used = bounds[1:] > bounds[:-1]
    (used,) = jnp.nonzero(is_used, size=groups)

    def add_group(number: Array, result: Array) -> Array:
        group = used[number]
        matrix = weights[group]

        def add(first: Array, is_own: Array, result: Array) -> Array:
            part = lax.dynamic_slice_in_dim(x, first, tile)
            product = wide_matmul(part, matrix.T if is_transposed else matrix)
            merged = jnp.where(is_own, cast(product, x.dtype), lax.dynamic_slice_in_dim(result, first, tile))
            return lax.dynamic_update_slice_in_dim(result, merged, first, 0)

        return _over_tiles(bounds[group], bounds[group + 1], tile, rows, add, result)

    zeros = jnp.zeros((rows, weights.shape[1 if is_transposed else 2]), x.dtype)
    total: Array = lax.fori_loop(0, is_used.sum(), add_group, zeros)
    return total


def _sums_by_group(ctx: Context, a: Array, b: Array, offsets: Array) -> Array:
    """For each group, its columns of `a` times its rows of `b`. This is the gradient of the experts' weights."""
    rows = len(b)
    tile, bounds = _tile_size(rows, len(offsets)), _bounds(offsets, rows)

    def add(first: Array, is_own: Array, total: Array) -> Array:
        # Both sides are masked, since zero times another group's NaN would be NaN.
        left = jnp.where(is_own.T, lax.dynamic_slice_in_dim(a, first, tile, 1), 0)
        right = jnp.where(is_own, lax.dynamic_slice_in_dim(b, first, tile), 0)
        return total + wide_matmul(keep_transpose(ctx, left), right)

    def of_group(ends: tuple[Array, Array]) -> Array:
        return cast(_over_tiles(*ends, tile, rows, add, jnp.zeros(ctx.out.shape[1:], opmath(a.dtype))), a.dtype)

    sums: Array = lax.map(of_group, (bounds[:-1], bounds[1:]))
    return sums


def _ragged(ctx: Context, a: Array, b: Array, offsets: Array) -> Array:
    """For a matrix `a`. With a batch `b` the groups divide the rows of `a`, and otherwise its columns."""
    a, b = (multiplied_as(ctx.options.precision.products, x) for x in (a, b))
    ends = group_ends(offsets, a.shape[0 if b.ndim == 3 else 1])
    has_fallen = jnp.diff(ends, prepend=jnp.int32(0)) < 0
    ctx.check(has_fallen, offsets, RuntimeError, f"{ctx.name}: on a TPU the offsets cannot fall, as {{value}} does")
    # The check raises only after the program has run, and the kernel must get no negative size until then.
    sizes = jnp.diff(lax.cummax(ends), prepend=jnp.int32(0))
    precision, wide = precision_for(a.dtype), opmath(a.dtype)
    if b.ndim == 2:
        by_column = lax.RaggedDotDimensionNumbers((([1], [0]), ([], [])), [1], [])
        return lax.ragged_dot_general(a, b, sizes, by_column, precision, wide)
    product = lax.ragged_dot(a, b, sizes, precision, wide)
    return jnp.where(positions(product.shape, 0) < ends[-1], product, 0)


@lowering("_grouped_mm")
def grouped_mm(ctx: Context, a: Array, b: Array, offsets: Array | None, bias: Array | None, out_dtype: object) -> Array:
    if bias is not None:
        raise Unsupported("the CPU has no bias yet")
    if offsets is None:
        return mm(ctx, a, b)
    if a.shape[-1] != b.shape[-2]:
        depth = min(a.shape[-1], b.shape[-2])
        check_depth(ctx, offsets, depth)
        a, b = a[:, :depth], b[:depth]
    if 0 in (a.size, b.size, offsets.size):
        return jnp.zeros(ctx.out.shape, a.dtype)
    if ctx.platform == "tpu" and ctx.options.chip and not ctx.options.is_partitioned:
        return _ragged(ctx, b.T, a.mT, offsets).T if a.ndim == 3 else _ragged(ctx, a, b, offsets)
    if b.ndim == 3:
        return _rows_by_group(a, b, offsets, is_transposed=False)
    if a.ndim == 3:
        return _rows_by_group(b.T, a, offsets, is_transposed=True).T
    return _sums_by_group(ctx, a, b, offsets)
