"""The intersection over union of rotated boxes, in closed form for each pair."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from lazyxla._lowering.context import Context
from lazyxla._lowering.padding.call import PaddedCall
from lazyxla._lowering.padding.table import padding_rule
from lazyxla._lowering.padding.values import require_fixed
from lazyxla._lowering.registry import lowering

#: torchvision takes a box with less area for empty.
_LEAST_AREA = 1e-14


class _Boxes(NamedTuple):
    x: Array
    y: Array
    #: Half of each side.
    across: Array
    down: Array
    cos: Array
    sin: Array

    @classmethod
    def of(cls, rows: Array) -> "_Boxes":
        x, y, width, height, degrees = jnp.moveaxis(rows, -1, 0)
        angle = jnp.deg2rad(jnp.fmod(degrees, 360))
        return cls(x, y, abs(width) / 2, abs(height) / 2, jnp.cos(angle), jnp.sin(angle))

    def seen_from(self, other: "_Boxes") -> "_Boxes":
        """In the frame in which `other` is upright and at the origin."""
        x, y = self.x - other.x, self.y - other.y
        cos, sin = self.cos * other.cos + self.sin * other.sin, self.sin * other.cos - self.cos * other.sin
        return _Boxes(x * other.cos - y * other.sin, x * other.sin + y * other.cos, self.across, self.down, cos, sin)

    def corners(self) -> list[tuple[Array, Array]]:
        sides = ((u * self.across, v * self.down) for u, v in ((1, 1), (-1, 1), (-1, -1), (1, -1)))
        return [(self.x + u * self.cos + v * self.sin, self.y - u * self.sin + v * self.cos) for u, v in sides]


def _lies_beside(a: _Boxes, b: _Boxes) -> Array:
    """Whether a side of `a` parts the two."""
    b = b.seen_from(a)
    reach_x, reach_y = b.across * abs(b.cos) + b.down * abs(b.sin), b.across * abs(b.sin) + b.down * abs(b.cos)
    return (abs(b.x) >= a.across + reach_x) | (abs(b.y) >= a.down + reach_y)


def _share(part: Array, whole: Array) -> Array:
    return jnp.clip(part / jnp.where(whole == 0, 1, whole), 0, 1)


def _area_under(start: tuple[Array, Array], end: tuple[Array, Array], box: _Boxes) -> Array:
    """The integral of y over x along an edge, once the edge is pressed into an upright box at the origin."""
    left, right = (jnp.clip(x, -box.across, box.across) for x, _ in (start, end))
    a, b = (start[1] + _share(x - start[0], end[0] - start[0]) * (end[1] - start[1]) for x in (left, right))
    low, high = jnp.minimum(a, b), jnp.maximum(a, b)
    below, above = _share(-box.down - low, high - low), _share(high - box.down, high - low)
    bottom, top = jnp.clip(low, -box.down, box.down), jnp.clip(high, -box.down, box.down)
    return (right - left) * (below * bottom + above * top + (1 - below - above) * (bottom + top) / 2)


@lowering("torchvision::box_iou_rotated")
def box_iou_rotated(ctx: Context, first: Array, second: Array) -> Array:
    first, second = first[:, None], second[None]
    a, b = _Boxes.of(first), _Boxes.of(second)
    corners = b.seen_from(a).corners()
    shared = jnp.abs(sum(_area_under(corners[at - 1], corners[at], a) for at in range(4)))
    areas = [rows[..., 2] * rows[..., 3] for rows in (first, second)]
    is_zero = _lies_beside(a, b) | _lies_beside(b, a) | (areas[0] < _LEAST_AREA) | (areas[1] < _LEAST_AREA)
    return jnp.where(is_zero, 0, jnp.minimum(shared / (areas[0] + areas[1] - shared), 1))


@padding_rule("torchvision::box_iou_rotated")
def padded_box_iou_rotated(call: PaddedCall) -> Array:
    require_fixed(*(boxes.shape[1] for boxes in call.tensors()))
    return call.run()
