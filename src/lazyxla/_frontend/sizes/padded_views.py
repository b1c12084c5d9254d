"""Reads and writes a view when it, or its storage, has dynamic sizes.

A storage means the same as on any device: its real elements, dense, in the order of its strides. Its buffer pads each
dimension to its bound. A view is recorded as the padded op that automatic padding would make of it.
"""

import functools
from collections.abc import Sequence

from lazyxla._engine.engine import engine
from lazyxla._engine.node import Node
from lazyxla._frontend import scalars, storage
from lazyxla._frontend.sizes import expr, in_graph, strides
from lazyxla._frontend.sizes.expr import Dim, Dims, Expr
from lazyxla._frontend.sizes.geometry import Geometry
from lazyxla._frontend.sizes.memo import memoised
from lazyxla._ir.op import Op
from lazyxla._ir.padding import VARIABLE, Extent, PaddedSpec, Padding, Variable, padded_op
from lazyxla._ir.window import Carving, Group
from lazyxla._tables import TABLE_LIMIT

_READ, _WRITE = "xla::view", "xla::update_view"
_OFFSET = PaddedSpec((), VARIABLE.dtype)

_padded_op = functools.lru_cache(TABLE_LIMIT)(padded_op)


def read(node: Node | None, base: Geometry, view: Geometry, offset: Dim) -> Node:
    """The padded value of a view, on a storage whose value is `node`."""
    if node is None or view.padded.numel == 0 or base.padded.numel == 0:
        return storage.zeros(view.padded)
    return _record(_READ, base, view, offset, node)


def update(node: Node | None, base: Geometry, view: Geometry, offset: Dim, new: Node) -> Node:
    """The storage's value after a write through the view, whose padding does not reach the storage."""
    return _record(_WRITE, base, view, offset, storage.zeros(base.padded) if node is None else node, new)


def _record(name: str, base: Geometry, view: Geometry, offset: Dim, node: Node, *new: Node) -> Node:
    op, sizes = _op(name, base, view, offset)
    start = [in_graph.node_of(offset) if isinstance(offset, Expr) else scalars.number(offset, scalars.INDEX)]
    return engine.record(op, [node, *(start if offset != 0 else ()), *new, *map(in_graph.node_of, sizes)])


@memoised
def _op(name: str, base: Geometry, view: Geometry, offset: Dim) -> tuple[Op, list[Expr]]:
    """The padded op, and the dynamic sizes that it takes."""
    carving, steps = _carve(base, view, offset)
    dynamic = list(dict.fromkeys(size for size in (*base.shape, *view.shape, *steps) if isinstance(size, Expr)))

    def extents(sizes: Sequence[Dim]) -> tuple[Extent, ...]:
        return tuple(size if isinstance(size, int) else Variable(dynamic.index(size), bound(size)) for size in sizes)

    def bound(size: Expr) -> int | None:
        return expr.bound(size) if size in base.shape or size in view.shape else None

    whole, part = (PaddedSpec(extents(each.shape), each.dtype) for each in (base, view))
    args = whole, carving, extents(steps), _OFFSET if offset != 0 else 0
    op, indices = _padded_op(name, Padding(args, (part,)) if name == _READ else Padding((*args, part), (whole,)))
    return op, [dynamic[index] for index in indices]


def _carve(base: Geometry, view: Geometry, offset: Dim) -> tuple[Carving, Dims]:
    """Parts the base wherever the expressions prove that no index carries, as `find_window` does with numbers."""
    moving = [dim for dim in strides.order_of(view.stride) if view.shape[dim] != 1 and view.stride[dim] != 0]
    groups, of_base, steps = [], [], list[Dim]([0] * len(view.shape))
    for dim in (each for each in base.order if base.shape[each] != 1):
        of_base.append(dim)
        unit = base.stride[dim]
        outer = {each: step for each in moving if (step := _exact_quotient(view.stride[each], unit)) is not None}
        inner = [each for each in moving if each not in outer]
        start = expr.divide(offset, unit)[1]
        reach = start + sum((_if_positive(view.shape[each]) - 1) * view.stride[each] for each in inner)
        if unit == 1 or (expr.span(start)[0] >= 0 and expr.span(unit - reach)[0] > 0):
            groups.append(Group(tuple(of_base), tuple(outer)))
            for each, step in outer.items():
                steps[each] = step
            of_base, moving = [], inner
    return Carving(tuple(groups)), tuple(steps)


def _exact_quotient(stride: Dim, unit: Dim) -> int | Expr | None:
    quotient, rest = expr.divide(stride, unit)
    return quotient if rest == 0 else None


def _if_positive(size: Dim) -> Dim:
    """A simpler form of a slice's length, for when the slice has elements."""
    if isinstance(size, Expr) and size.op == "max" and 0 in size.args:
        return next(arg for arg in size.args if isinstance(arg, Expr))
    return size
