"""Reads and writes a view when it, or its storage, has dynamic sizes.

A storage means the same as on any device: its real elements, dense, in the order of its strides. Its buffer
pads each dimension to its bound. A view that keeps each dynamic dimension apart is a plain strided view of
that buffer. Any other, such as one that merges two dynamic dimensions, is a gather of whole rows.
"""

import math
from typing import NamedTuple

from lazyxla._engine.node import Node
from lazyxla._frontend import storage
from lazyxla._frontend.layout import Layout, layout
from lazyxla._frontend.sizes import expr, in_graph
from lazyxla._frontend.sizes.expr import Dim, Dims, Expr, bound, has_dynamic
from lazyxla._frontend.sizes.geometry import Geometry
from lazyxla._frontend.sizes.memo import memoised


def read(node: Node | None, base: Geometry, view: Geometry, offset: Dim) -> Node:
    """The padded value of a view, on a storage whose value is `node`."""
    if node is None or view.padded.numel == 0 or base.padded.numel == 0:
        return storage.zeros(view.padded)
    if aligned := _on_buffer(base, view, offset):
        return storage.view(node, base.padded, *aligned)
    _, rows = _rows(base, view, offset)
    return in_graph.record("xla::gather_view", (node, *rows), view.padded.leaf_op)


def update(node: Node | None, base: Geometry, view: Geometry, offset: Dim, new: Node) -> Node:
    """The storage's value after a write through the view, whose padding must not reach the storage."""
    node = storage.zeros(base.padded) if node is None else node
    if aligned := _on_buffer(base, view, offset):
        if has_dynamic(view.shape):
            old = storage.view(node, base.padded, *aligned)
            new = in_graph.record("xla::merge", (new, old, in_graph.dynamic_only(view.shape)), view.padded.leaf_op)
        return storage.update(node, base.padded, *aligned, new)
    shape, rows = _rows(base, view, offset)
    return in_graph.record("xla::scatter_view", (node, new, in_graph.dynamic_only(shape), *rows), base.padded.leaf_op)


class _Segment(NamedTuple):
    """Neighbouring dimensions of which only the outermost is dynamic, so that their padding is all at the end."""

    length: Dim
    padded_length: int
    #: The product of its fixed sizes.
    row: int
    #: The distance between its elements, really and in the buffer.
    unit: Dim
    padded_unit: int


@memoised
def _segments(base: Geometry) -> list[_Segment]:
    """The storage's segments, innermost first. `(n, 3, m, 2)` has two: `(m, 2)` and `(n, 3)`."""
    segments: list[_Segment] = []
    unit: Dim = 1
    padded_unit = row = 1
    for dim in reversed(base.order):
        size = base.shape[dim]
        if isinstance(size, int):
            row *= size
        else:
            segments.append(_Segment(size * row, bound(size) * row, row, unit, padded_unit))
            unit, padded_unit, row = unit * size * row, padded_unit * bound(size) * row, 1
    if row > 1 or not segments:
        segments.append(_Segment(row, row, row, unit, padded_unit))
    return segments


@memoised
def _on_buffer(base: Geometry, view: Geometry, offset: Dim) -> tuple[Layout, int] | None:
    """The view as a layout and an offset on the padded buffer, if no index of it carries between segments."""
    segments = _segments(base)
    padded_stride = [0] * len(view.shape)
    unplaced = {dim for dim, size in enumerate(view.shape) if size != 1 and view.stride[dim] != 0}
    padded_offset = 0
    for segment in reversed(segments):
        start, offset = expr.divide(offset, segment.unit)
        if not isinstance(start, int) or start < 0:
            return None
        reach: Dim = start
        padded_reach = start
        for dim in list(unplaced):
            step, rest = expr.divide(view.stride[dim], segment.unit)
            if rest == 0 and isinstance(step, int):
                unplaced.remove(dim)
                padded_stride[dim] = step * segment.padded_unit
                reach += (_if_positive(view.shape[dim]) - 1) * step
                padded_reach += (bound(view.shape[dim]) - 1) * step
        stays_inside = segment is segments[-1] or padded_reach < segment.row or expr.span(segment.length - reach)[0] > 0
        if not stays_inside or padded_reach >= segment.padded_length:
            return None
        padded_offset += start * segment.padded_unit
    return None if unplaced else (layout(view.padded.shape, padded_stride, view.dtype), padded_offset)


def _if_positive(size: Dim) -> Dim:
    """A simpler form of a slice's length, for when the slice has elements."""
    if isinstance(size, Expr) and size.op == "max" and 0 in size.args:
        return next(arg for arg in size.args if isinstance(arg, Expr))
    return size


def _rows(base: Geometry, view: Geometry, offset: Dim) -> tuple[Dims, tuple[object, ...]]:
    """The view's shape in rows, the longest runs that are contiguous in both, and the arguments that locate them."""
    shape = [view.shape[dim] for dim in view.order]
    stride = [view.stride[dim] for dim in view.order]
    inner = 1
    while shape and isinstance(size := shape[-1], int) and (size == 1 or stride[-1] == inner):
        inner *= size
        del shape[-1], stride[-1]
    segments = _segments(base)
    factors = [factor for step in (*stride, offset) for factor in expr.terms(step).values()]
    run = math.gcd(inner, segments[0].row, *factors)
    shape, stride = [*shape, inner // run], [*stride, run]
    lengths = [(segment.length, segment.padded_length) for segment in segments]
    return tuple(shape), (base.order, view.order, run, list(map(bound, shape)), stride, offset, lengths)
