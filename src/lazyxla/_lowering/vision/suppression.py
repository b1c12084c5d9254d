"""Non-maximum suppression, a tile of boxes at a time, so that it never holds all pairs of boxes."""

import jax
import jax.numpy as jnp
from jax import Array, lax

from lazyxla._lowering.algorithms.ordering import argsort
from lazyxla._lowering.algorithms.subscripts import read_at
from lazyxla._lowering.axes import pad_axis
from lazyxla._lowering.context import Context
from lazyxla._lowering.dtypes import cast
from lazyxla._lowering.padding.call import PaddedCall
from lazyxla._lowering.padding.table import padding_rule
from lazyxla._lowering.padding.values import last_in_order, real, require_fixed
from lazyxla._lowering.registry import lowering
from lazyxla._lowering.rounding import settle

#: An accelerator pays more for each pass of a loop, and less for each pair.
_TILE_ON_THE_CPU, _TILE_ON_AN_ACCELERATOR = 128, 2048


def _rounded_down(threshold: Array, dtype: jnp.dtype) -> Array:
    """The CPU compares in float64. A narrower number exceeds the threshold exactly if it exceeds this one."""
    nearest = settle(cast(threshold, dtype))
    return jnp.where(cast(nearest, threshold.dtype) > threshold, jnp.nextafter(nearest, -jnp.inf), nearest)


def _overlaps(first: Array, second: Array, threshold: Array) -> Array:
    """For each pair, whether its intersection over union is too large. The rows are the four edges and the area."""
    a, b = first[:, :, None], second[:, None, :]
    width, height = (jnp.maximum(jnp.minimum(a[at + 2], b[at + 2]) - jnp.maximum(a[at], b[at]), 0) for at in (0, 1))
    shared = settle(width * height)
    return shared / (a[4] + b[4] - shared) > threshold


def _greedy(overlaps: Array, is_candidate: Array) -> Array:
    """The candidates that no earlier survivor overlaps. Each pass settles one more link of every chain of overlaps."""
    suppresses = jnp.triu(overlaps, 1)

    def refine(state: tuple[Array, Array]) -> tuple[Array, Array]:
        survives = is_candidate & ~(suppresses & state[0][:, None]).any(0)
        return survives, (survives != state[0]).any()

    return lax.while_loop(lambda state: state[1], refine, (is_candidate, jnp.asarray(True)))[0]


@lowering("lazyxla::rank_boxes")
def rank_boxes(
    ctx: Context, boxes: Array, scores: Array, threshold: Array, real_count: int | Array | None = None
) -> tuple[Array, Array]:
    """The boxes' numbers by falling score, and in that order whether each survives."""
    length = boxes.shape[0]
    count = length if real_count is None else real_count
    tile = jax.core.min_dim(length, _TILE_ON_THE_CPU if ctx.platform == "cpu" else _TILE_ON_AN_ACCELERATOR)
    order, threshold = argsort(ctx, scores, 0, descending=True), _rounded_down(threshold, boxes.dtype)
    edges = read_at(boxes, (order,)).T
    area = settle((edges[2] - edges[0]) * (edges[3] - edges[1]))
    columns = pad_axis(jnp.concatenate([edges, area[None]]), 1, 0, -length % tile)

    def part(x: Array, number: Array) -> Array:
        return lax.dynamic_slice_in_dim(x, number * tile, tile, -1)

    def settle_tile(number: Array, survives: Array) -> Array:
        own = part(columns, number)

        def thin_out(earlier: Array, is_candidate: Array) -> Array:
            overlaps = _overlaps(part(columns, earlier), own, threshold)
            return is_candidate & ~(overlaps & part(survives, earlier)[:, None]).any(0)

        is_candidate = lax.fori_loop(0, number, thin_out, part(survives, number))
        kept = _greedy(_overlaps(own, own, threshold), is_candidate)
        return lax.dynamic_update_slice_in_dim(survives, kept, number * tile, 0)

    survives = lax.fori_loop(0, (count + tile - 1) // tile, settle_tile, jnp.arange(columns.shape[1]) < count)
    return order, survives[:length]


@padding_rule("lazyxla::rank_boxes")
def rank_padded_boxes(call: PaddedCall) -> tuple[Array, Array]:
    count, edges = call["boxes"].shape
    require_fixed(edges)
    last = last_in_order(call["scores"].dtype, descending=True)
    return call.masked(last, "scores").run_knowing(real_count=real(count))
