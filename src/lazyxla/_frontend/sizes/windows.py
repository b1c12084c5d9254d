"""Reads and writes a view when it, or its storage, has dynamic sizes.

A storage means the same as on any device: its real elements, dense, in the order of its strides. Its buffer
pads each dimension to its bound. A view that keeps each dynamic dimension apart is a plain strided view of
that buffer. Any other, such as one that merges two dynamic dimensions, is a gather of whole rows.
"""

import math
from typing import Any, NamedTuple

from lazyxla._engine.node import Node
from lazyxla._frontend import storage
from lazyxla._frontend.layout import Layout, layout
from lazyxla._frontend.sizes import expr, sizes
from lazyxla._frontend.sizes.expr import Dim, Expr, bound
from lazyxla._frontend.sizes.geometry import Geometry
from lazyxla._frontend.sizes.strides import Dims


def dynamic_sizes(shape: Dims) -> list[Expr | None]:
    return [size if isinstance(size, Expr) else None for size in shape]


def read(node: Node | None, base: Geometry, view: Geometry, offset: Dim) -> Node:
    if node is None or view.padded.numel == 0 or base.padded.numel == 0:
        return storage.zeros(view.padded)
    if aligned := _on_buffer(base, view, offset):
        return storage.view(node, base.padded, *aligned)
    return sizes.record("xla::gather_view", (node, *_rows(base, view, offset)[1:]), view.padded.leaf_op)


def update(node: Node | None, base: Geometry, view: Geometry, offset: Dim, new: Node) -> Node:
    """The storage's value after a write through the view, whose padding must not reach the storage."""
    node = storage.zeros(base.padded) if node is None else node
    if aligned := _on_buffer(base, view, offset):
        if any(dynamic_sizes(view.shape)):
            old = storage.view(node, base.padded, *aligned)
            new = sizes.record("xla::merge", (new, old, dynamic_sizes(view.shape)), view.padded.leaf_op)
        return storage.update(node, base.padded, aligned[0], aligned[1], new)
    return sizes.record("xla::scatter_view", (node, new, *_rows(base, view, offset)), base.padded.leaf_op)


class _Segment(NamedTuple):
    """Neighbouring dimensions of which only the outermost is dynamic, so that their padding is all at the end."""

    length: Dim
    padded_length: int
    #: The product of its fixed sizes.
    row: int
    #: The distance between its elements, really and in the buffer.
    unit: Dim
    padded_unit: int


@expr.memoised
def _segments(base: Geometry) -> list[_Segment]:
    """Innermost first."""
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


@expr.memoised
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
        reach: Any = start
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
        return next(arg for arg in size.args if arg != 0)
    return size


def _rows(base: Geometry, view: Geometry, offset: Dim) -> tuple[Any, ...]:
    """The arguments of a gather or a scatter that moves the longest runs that are contiguous in both."""
    shape = [view.shape[dim] for dim in view.order]
    stride = [view.stride[dim] for dim in view.order]
    inner = 1
    while shape and isinstance(shape[-1], int) and (shape[-1] == 1 or stride[-1] == inner):
        inner *= shape.pop()  # type: ignore[assignment]
        stride.pop()
    segments = _segments(base)
    factors = [factor for step in (*stride, offset) for factor in expr.terms(step).values()]
    run = math.gcd(inner, segments[0].row, *factors)
    shape, stride = [*shape, inner // run], [*stride, run]
    lengths = [(segment.length, segment.padded_length) for segment in segments]
    return dynamic_sizes(tuple(shape)), base.order, view.order, run, list(map(bound, shape)), stride, offset, lengths
