"""Attention in tiles, each of a few heads and a run of queries, so that few scores exist at a time."""

import functools
import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
from jax import Array, lax

from lazyxla._lowering.algorithms.attention import tiles
from lazyxla._lowering.algorithms.attention.problem import (
    BATCH,
    HEADS,
    ROWS,
    Afterwards,
    Gradients,
    Operands,
    Options,
    Outcome,
)
from lazyxla._lowering.axes import is_symbolic, pad_axis
from lazyxla._lowering.context import Context
from lazyxla._lowering.dtypes import cast, opmath
from lazyxla._lowering.fusion import unfused

Tree = TypeVar("Tree")

#: With more scores than this, a loop takes them in parts. That costs a copy of each operand.
_MOST_SCORES = 1 << 24
#: The scores of the heads of one part. The CPU's fit its cache, and an accelerator's keep its cores busy.
_SCORES_ON_THE_CPU, _SCORES_ON_AN_ACCELERATOR = 1 << 21, _MOST_SCORES
#: Causal attention is cut into bands of queries, which skip the keys that they cannot see. Each has its own kernels.
_LEAST_BAND, _MOST_BANDS = 256, 4
#: With fewer queries in a tile, its products would be slow.
_LEAST_ROWS = 128
_KEYS = 3


class _Run(NamedTuple):
    """Some tiles, one after another, of `rows` queries each. They see the first `keys` keys."""

    start: int
    rows: int
    tiles: int
    keys: int


def forward(ctx: Context, operands: Operands, options: Options) -> Outcome:
    def of_tile(tile: Operands, first: int | Array, _: None) -> tuple[Outcome, None]:
        output, logsumexp = tiles.forward(ctx, tile, options, first)
        return Outcome(_stored(ctx, output, tile.query), logsumexp), None

    def of_heads(heads: Operands, _: None) -> tuple[Outcome, None]:
        return _by_queries(ctx, of_tile, heads, options, None)

    def whole(query: Array) -> Outcome:
        outcome: Outcome = _by_heads(ctx, of_heads, operands._replace(query=query), None, None)[0]
        return outcome

    return unfused(ctx, whole, operands.query, operands.score_count)


def backward(ctx: Context, operands: Operands, options: Options, after: Afterwards, wants_mask: bool) -> Gradients:
    def of_tile(tile: Operands, first: int | Array, after: Afterwards) -> tuple[object, object]:
        query, key, value, mask = tiles.backward(ctx, tile, options, first, after, wants_mask)
        key, value = (_with_length(x, ROWS, key_count) for x in (key, value))
        if mask is None or operands.mask is None:
            return (_stored(ctx, query, tile.query), None), (key, value, None)
        mask = _with_length(mask, _KEYS, operands.mask.shape[_KEYS])
        by_row, shared = (None, mask) if operands.mask.shape[ROWS] == 1 else (mask, None)
        return (_stored(ctx, query, tile.query), by_row), (key, value, shared)

    def of_heads(heads: Operands, after: Afterwards) -> tuple[object, Array | None]:
        (query, by_row), (key, value, shared) = _by_queries(ctx, of_tile, heads, options, after)
        return (query, *(_stored(ctx, x, heads.key) for x in (key, value))), shared if by_row is None else by_row

    def whole(grad: Array) -> Gradients:
        mask = operands.mask if wants_mask else None
        zeros = None if mask is None else jnp.zeros(mask.shape, opmath(operands.query.dtype))
        (query, key, value), grad_mask = _by_heads(ctx, of_heads, operands, after._replace(grad=grad), zeros)
        return Gradients(query, key, value, grad_mask)

    key_count = operands.key.shape[ROWS]
    return unfused(ctx, whole, after.grad, operands.score_count)


def _stored(ctx: Context, result: Array, like: Array) -> Array:
    """An accelerator keeps the parts of a result narrow. On the CPU a cast would slow the kernel that it follows."""
    return result if ctx.platform == "cpu" else cast(result, like.dtype)


def _with_length(x: Array, axis: int, length: int) -> Array:
    return x if x.shape[axis] == length else pad_axis(x, axis, 0, length - x.shape[axis])


def _largest_divisor(count: int, limit: int) -> int:
    return next(part for part in range(max(min(count, limit), 1), 0, -1) if count % part == 0)


def _by_heads(
    ctx: Context,
    function: Callable[[Operands, Tree], tuple[Any, Array | None]],
    operands: Operands,
    others: Tree,
    total: Array | None,
) -> tuple[Any, Array | None]:
    """Calls `function` for a few heads at a time. Its first results are joined, and its second added to `total`."""
    batch, heads = operands.key.shape[:ROWS]
    # Under SPMD the devices divide the heads, and a loop over them would gather them all.
    if operands.score_count <= _MOST_SCORES or (ctx.options.is_partitioned and ctx.platform != "cpu"):
        return function(operands, others)
    at_a_time = _SCORES_ON_THE_CPU if ctx.platform == "cpu" else _SCORES_ON_AN_ACCELERATOR
    fitting = at_a_time * batch * heads // operands.score_count
    parts = batch // _largest_divisor(batch, fitting // heads), heads // _largest_divisor(heads, fitting)

    def starts(x: Array, index: Array) -> Iterator[tuple[int, Array, int]]:
        """For each axis that is divided, where the part starts in `x`, and its size."""
        for axis, position in zip((BATCH, HEADS), divmod(index, parts[HEADS])):
            if x.shape[axis] > 1:
                yield axis, position * (size := x.shape[axis] // parts[axis]), size

    def part_of(x: Array, index: Array) -> Array:
        for axis, start, size in list(starts(x, index)):
            x = lax.dynamic_slice_in_dim(x, start, size, axis, allow_negative_indices=False)
        return x

    def for_part(total: Array | None, index: Array) -> tuple[Array | None, Any]:
        joined, term = function(*jax.tree.map(lambda x: part_of(x, index), (operands, others)))
        if total is not None and term is not None:
            corner = {axis: start for axis, start, _ in starts(total, index)}
            place = [corner.get(axis, jnp.int32(0)) for axis in range(total.ndim)]
            total = lax.dynamic_update_slice(total, part_of(total, index) + term, place)
        return total, joined

    total, stacked = lax.scan(for_part, total, jnp.arange(math.prod(parts), dtype=jnp.int32))
    return jax.tree.map(lambda x: x.reshape(batch, -1, *x.shape[3:]), stacked), total


def _runs(ctx: Context, operands: Operands, is_causal: bool) -> Iterator[_Run]:
    batch, heads, length, keys = operands.scores_shape
    if not operands.score_count:
        yield _Run(0, length, 1, keys)
        return
    is_worth_bands = ctx.platform == "cpu" or 2 * operands.score_count > _MOST_SCORES
    bands = max(1, min(length // _LEAST_BAND, _MOST_BANDS)) if is_causal and is_worth_bands else 1
    for start, end in itertools.pairwise(length * band // bands for band in range(bands + 1)):
        seen = min(end, keys) if bands > 1 else keys
        rows = min(end - start, max(1, _MOST_SCORES // (batch * heads * seen * _LEAST_ROWS)) * _LEAST_ROWS)
        count, rest = divmod(end - start, rows)
        yield _Run(start, rows, count, seen)
        if rest:
            yield _Run(end - rest, rest, 1, seen)


def _by_queries(
    ctx: Context,
    function: Callable[[Operands, int | Array, Tree], tuple[Any, Any]],
    operands: Operands,
    options: Options,
    by_query: Tree,
) -> tuple[Any, Any]:
    """Calls `function` for each tile. Its first results are joined along the rows, and its second are summed."""

    def of_tile(run: _Run, first: int | Array) -> tuple[Any, Any]:
        def rows(x: Any) -> Any:
            return jax.tree.map(lambda x: _part(x, ROWS, first, run.rows), x)

        def columns(x: Any) -> Any:
            return jax.tree.map(lambda x: _part(x, _KEYS, 0, run.keys), x)

        query, key, value, mask, query_segments, key_segments, row_numbers = operands
        key, value = (_part(x, ROWS, 0, run.keys) for x in (key, value))
        tile = rows(query), key, value, rows(columns(mask)), rows(query_segments), columns(key_segments)
        return function(Operands(*tile, rows(row_numbers)), first, rows(by_query))

    def of_run(run: _Run) -> tuple[Any, Any]:
        if run.tiles == 1:
            return of_tile(run, run.start)

        def step(sums: Any, first: Array) -> tuple[Any, Any]:
            joined, terms = of_tile(run, first)
            return _sum([sums, terms]), joined

        zeros = jax.tree.map(jnp.zeros_like, jax.eval_shape(lambda: of_tile(run, run.start)[1]))
        sums, stacked = lax.scan(step, zeros, run.start + run.rows * jnp.arange(run.tiles, dtype=jnp.int32))
        return jax.tree.map(lambda x: lax.collapse(jnp.moveaxis(x, 0, ROWS), ROWS, ROWS + 2), stacked), sums

    joined, sums = zip(*map(of_run, _runs(ctx, operands, options.is_causal)))
    return jax.tree.map(lambda *parts: jnp.concatenate(parts, ROWS), *joined), _sum(sums)


def _part(x: Array, axis: int, start: int | Array, size: int) -> Array:
    """All of an axis that is broadcast."""
    if is_symbolic(x.shape[axis]) or x.shape[axis] in (1, size):
        return x
    if isinstance(start, int):
        return lax.slice_in_dim(x, start, start + size, axis=axis)
    return lax.dynamic_slice_in_dim(x, start, size, axis, allow_negative_indices=False)


def _sum(trees: Sequence[Tree]) -> Tree:
    total: Tree = jax.tree.map(lambda *terms: functools.reduce(jnp.add, terms), *trees)
    return total
