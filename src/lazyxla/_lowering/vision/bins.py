"""Which pixels each bin of a box reads along one axis of an image. The two axes do not depend on one another."""

from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from lazyxla._lowering.dtypes import cast
from lazyxla._lowering.elementwise import exact_divide
from lazyxla._lowering.rounding import settle


class Axis(NamedTuple):
    """One axis of some boxes."""

    #: The boxes' edges in the image's pixels, as columns.
    start: Array
    end: Array
    bins: int
    #: The real length of the image.
    size: int | Array


class Tap(NamedTuple):
    """One pixel for each bin of each box."""

    #: Always inside the image.
    pixel: Array
    weight: Array
    is_used: Array


class Walk(NamedTuple):
    """The pixels of each bin, a step at a time."""

    #: For each box, as a column, the most steps that any of its bins takes.
    steps: Array
    #: For each bin of each box, what its sum is divided by.
    divisor: Array
    #: Takes a column with a step for each box.
    taps: Callable[[Array], list[Tap]]


def _divided(x: Array, by: int | Array) -> Array:
    return settle(exact_divide(x, cast(by, x.dtype)))


def _edges(bin_size: Array, bins: int, shift: int = 0) -> Array:
    return settle(jnp.arange(shift, bins + shift, dtype=bin_size.dtype) * bin_size)


def sampled(axis: Axis, *, ratio: int, is_aligned: bool, least_divisor: int) -> Walk:
    """Interpolates at `ratio` even points in each bin, or if that is not positive at about one point for each pixel."""
    start, end = (axis.start - 0.5, axis.end - 0.5) if is_aligned else (axis.start, axis.end)
    start, length = settle(start), settle(settle(end) - settle(start))
    bin_size = _divided(length if is_aligned else jnp.maximum(length, 1), axis.bins)
    corner, size = settle(start + _edges(bin_size, axis.bins)), cast(axis.size, start.dtype)
    if ratio > 0:
        points, skipped = jnp.full_like(start, ratio), jnp.zeros_like(corner)
        steps = points
    else:
        # Points lie at least half a pixel apart, so even a huge box has few of them inside the image.
        points = jnp.where(jnp.isfinite(bin_size), jnp.ceil(bin_size), 0)
        skipped = jnp.where(points > 1, jnp.maximum(jnp.floor((-1 - corner) * points / bin_size) - 1, 0), 0)
        steps = jnp.clip(points, 0, 2 * size + 6)

    def taps(step: Array) -> list[Tap]:
        point = skipped + cast(step, start.dtype)
        place = settle(corner + _divided(settle((point + 0.5) * bin_size), points))
        is_used = (point < points) & ~(place < -1) & ~(place > size)
        place = jnp.clip(place, 0, size - 1)
        low = cast(jnp.where(place > 0, place, 0), jnp.int32)
        high, past = jnp.minimum(low + 1, cast(axis.size, jnp.int32) - 1), place - cast(low, place.dtype)
        return [Tap(jnp.maximum(low, 0), 1 - past, is_used), Tap(jnp.maximum(high, 0), past, is_used)]

    divisor = jnp.maximum(points, least_divisor) if least_divisor else points
    return Walk(cast(steps, jnp.int32), jnp.broadcast_to(divisor, corner.shape), taps)


def whole_pixels(axis: Axis, *, includes_end: bool, margin: int = 0) -> Walk:
    """Takes each pixel that a bin touches, once the box is rounded to pixels. The last `margin` pixels are left out."""
    start, end = (lax.round(edge, lax.RoundingMethod.AWAY_FROM_ZERO) for edge in (axis.start, axis.end))
    bin_size = _divided(jnp.maximum(end - start + includes_end, 1), axis.bins)
    limit = cast(axis.size, jnp.int32) - margin
    first = jnp.clip(cast(jnp.floor(_edges(bin_size, axis.bins)) + start, jnp.int32), 0, limit)
    last = jnp.clip(cast(jnp.ceil(_edges(bin_size, axis.bins, 1)) + start, jnp.int32), 0, limit)

    def taps(step: Array) -> list[Tap]:
        is_used = first + step < last
        return [Tap(jnp.where(is_used, first + step, 0), jnp.ones(first.shape, start.dtype), is_used)]

    return Walk((last - first).max(1, keepdims=True), cast(jnp.maximum(last - first, 1), start.dtype), taps)
