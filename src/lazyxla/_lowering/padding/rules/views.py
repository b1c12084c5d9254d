"""Views of a padded storage. Each group of a `Window` is a slice if it can be, or else a gather along one axis."""

import itertools
import math
import operator
from collections.abc import Sequence
from dataclasses import dataclass, replace

import jax.numpy as jnp
from jax import Array, lax

from lazyxla._ir.op import Spec
from lazyxla._ir.window import Carving, Group, Window, storage_order
from lazyxla._lowering.axes import from_order
from lazyxla._lowering.dtypes import cast
from lazyxla._lowering.ops import storage_views
from lazyxla._lowering.padding.call import PaddedCall
from lazyxla._lowering.padding.moving import flattened, in_buffer, pasted, sliced, taken
from lazyxla._lowering.padding.table import Template, padding_rule
from lazyxla._lowering.padding.values import Padded, Shape, bound, bounds, count, is_dynamic, line, product, real

#: The position of the steps among the restated arguments.
_STEPS = 2


def _restate(args: Template) -> Template:
    base, stride, window, *rest = args
    assert isinstance(window, Window)
    steps = [0] * len(window.shape)
    for group in window.groups:
        for dim in group.of_view:
            steps[dim] = window.stride[dim] // stride[group.of_base[-1]]
    return base, Carving(window.groups, window.extents is not None), tuple(steps), *rest


def _restate_like(args: Template, model: Template) -> Template | None:
    """The view in the groups of another, which must be its own once the dimensions of size 1 are left out."""
    base, carving, steps, *rest = _restate(args)
    _, general, general_steps, *_ = _restate(model)
    shape = args[2].shape
    if (len(base.shape), len(shape)) != (len(model[0].shape), len(general_steps)):
        return None
    reduced = (Group(_longer(base.shape, of_base), _longer(shape, of_view)) for of_base, of_view in general.groups)
    if replace(general, groups=tuple(filter(any, reduced))) != carving:
        return None
    # Nothing moves along a dimension of size 1, so any step will do.
    return (
        base,
        general,
        tuple(own if size > 1 else other for size, own, other in zip(shape, steps, general_steps)),
        *rest,
    )


def _longer(shape: Sequence[int], dims: Sequence[int]) -> tuple[int, ...]:
    return tuple(dim for dim in dims if shape[dim] > 1)


@dataclass(frozen=True)
class _Axis:
    """One group, with the storage's dimensions in it merged. The view takes `start + sum(index * step)` along it."""

    base: Shape
    sizes: Shape
    steps: Shape
    start: int | Array

    @property
    def length(self) -> int:
        return math.prod(bounds(self.base))

    @property
    def is_whole(self) -> bool:
        return self.sizes == self.base and len(self.sizes) == 1

    def rows(self) -> list[int] | None:
        """The shape of which the view is a corner, if there is one whose only padding is at its end."""
        if is_dynamic(*self.base[1:], *self.sizes[1:], *self.steps):
            return None
        steps = [*bounds(self.steps), 1]
        rows = [
            bound(self.sizes[0]) if self.sizes else 1,
            *(outer // inner for outer, inner in itertools.pairwise(steps)),
        ]
        is_nested = not any(outer % inner for outer, inner in itertools.pairwise(steps))
        return rows if is_nested and all(map(operator.le, bounds(self.sizes), rows)) else None

    @property
    def is_run(self) -> bool:
        """Whether the view's elements are neighbours in the buffer."""
        rows = self.rows()
        return rows is not None and math.prod(rows) == math.prod(bounds(self.sizes))

    def places(self) -> Array:
        """Where each element of the view lies along the axis of the buffer."""
        dtype, rank = line(self.length).dtype, len(self.sizes)
        moves = (
            cast(line(bound(size), axis, rank), dtype) * cast(real(step), dtype)
            for axis, (size, step) in enumerate(zip(self.sizes, self.steps))
        )
        return in_buffer(sum(moves, cast(self.start, dtype)), self.base)

    def read(self, x: Array, axis: int) -> Array:
        if self.is_whole:
            return x
        if (rows := self.rows()) is None:
            return taken(x, axis, self.places())
        before, after = x.shape[:axis], x.shape[axis + 1 :]
        if is_dynamic(*self.sizes) or math.prod(rows) > math.prod(bounds(self.sizes)):
            part = sliced(x, axis, self.start, math.prod(rows))
        else:
            part = lax.dynamic_slice_in_dim(x, self.start, math.prod(rows), axis, allow_negative_indices=False)
        corner = (*[slice(None)] * axis, *map(slice, bounds(self.sizes)), 0)
        return part.reshape(*before, *rows, *after)[corner]


def _axes(base: Padded, view: Shape, groups: Sequence[Group], steps: Shape, offset: Padded | int) -> list[_Axis]:
    axes, rest = [], offset if isinstance(offset, int) else cast(offset.array, jnp.int64)
    for of_base, of_view in reversed(groups):
        merged, sizes = tuple(base.shape[dim] for dim in of_base), tuple(view[dim] for dim in of_view)
        rest, start = (0, 0) if isinstance(rest, int) else divmod(rest, count(merged))
        axis = _Axis(merged, sizes, tuple(steps[dim] for dim in of_view), start)
        axes.append(replace(axis, start=0) if axis.is_whole else axis)
    return axes[::-1]


def _order(listed: Sequence[Sequence[int]], rank: int) -> list[int]:
    """All dimensions: those of each group in turn, and then those of size 1 or with no stride."""
    return list(dict.fromkeys([*(dim for dims in listed for dim in dims), *range(rank)]))


def _merged(base: Padded, groups: Sequence[Group], axes: Sequence[_Axis]) -> Array:
    order = _order([group.of_base for group in groups], base.ndim)
    return base.array.transpose(order).reshape([axis.length for axis in axes])


@padding_rule("xla::view", varying=(_STEPS,), restate=_restate, restate_like=_restate_like)
def view(call: PaddedCall) -> Array:
    base, carving, steps, offset = call.args
    shape, axes = call.out.shape, _axes(base, call.out.shape, carving.groups, steps, offset)
    part = _merged(base, carving.groups, axes)
    for index in reversed(range(len(axes))):
        part = axes[index].read(part, index)
    distinct = [1 if step == 0 else bound(size) for size, step in zip(shape, steps)]
    return from_order(part, distinct, _order([group.of_view for group in carving.groups], len(shape)))


@padding_rule("xla::update_view", varying=(_STEPS,), restate=_restate, restate_like=_restate_like)
def update_view(call: PaddedCall) -> Array:
    base, carving, steps, offset, new = call.args
    axes = _axes(base, new.shape, carving.groups, steps, offset)
    distinct = [1 if step == 0 else bound(size) for size, step in zip(new.shape, steps)]
    order = _order([group.of_view for group in carving.groups], new.ndim)
    part = lax.slice(new.array, [0] * new.ndim, distinct).transpose(order)
    part = part.reshape([math.prod(bounds(axis.sizes)) for axis in axes])
    whole = _merged(base, carving.groups, axes)
    if all(axis.is_run for axis in axes):
        sizes = tuple(product(axis.sizes) for axis in axes)
        whole = pasted(whole, Padded(part, sizes), [axis.start for axis in axes], call.ctx.stop)
    else:
        whole = _scattered(whole, part, axes, call.ctx.stop)
    return from_order(whole, base.array.shape, _order([group.of_base for group in carving.groups], base.ndim))


def _scattered(whole: Array, part: Array, axes: Sequence[_Axis], is_skipped: Array | None) -> Array:
    """Writes along the axes that the view does not take whole. Its padding is sent past the end."""
    partial = [index for index, axis in enumerate(axes) if not axis.is_whole]
    targets = []
    for axis in map(axes.__getitem__, partial):
        places = jnp.broadcast_to(axis.places(), bounds(axis.sizes))
        is_written = Padded(places, axis.sizes).is_real() & (True if is_skipped is None else ~is_skipped)
        targets.append(jnp.where(is_written, places, axis.length).reshape(-1))
    front = range(len(partial))
    written = jnp.moveaxis(whole, partial, front).at[jnp.ix_(*targets)]
    return jnp.moveaxis(written.set(jnp.moveaxis(part, partial, front), mode="drop"), front, partial)


def _restate_order(args: Template) -> Template:
    base, stride = args
    assert isinstance(base, Spec)
    return base, tuple(dim for dim in storage_order(stride) if base.shape[dim] != 1)


@padding_rule("xla::reinterpret", restate=_restate_order)
def reinterpret(call: PaddedCall) -> Array:
    base, order = call.args[0], _order(call.args[1:], call.args[0].ndim)
    row = flattened(Padded(base.array.transpose(order), tuple(base.shape[dim] for dim in order)))
    return storage_views.reinterpret(call.ctx, row.masked(0).array, (1,))
