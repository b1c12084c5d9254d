"""Where a strided view lies in its storage, in terms that XLA has: reshape, slice, transpose and broadcast."""

import math
from dataclasses import dataclass
from typing import NamedTuple, Protocol


class Strided(Protocol):
    @property
    def shape(self) -> tuple[int, ...]: ...

    @property
    def stride(self) -> tuple[int, ...]: ...


class Group(NamedTuple):
    """Neighbouring dimensions of a storage, and those of a view that move within them. The outermost come first."""

    of_base: tuple[int, ...]
    of_view: tuple[int, ...]


@dataclass(frozen=True)
class Carving:
    """What a view has in common with the same view at other sizes. A padded view has this in place of its window."""

    groups: tuple[Group, ...]
    #: A view whose sizes do not change keeps its exact op, which only serves offsets that agree in this.
    is_slice: bool = True


@dataclass(frozen=True)
class Window:
    """A view of a storage, given as one flat row. Its offset is an input of the op, so that it can move.

    The row is reshaped to `extents`, and `sizes` elements are taken along each axis, `steps` apart, starting
    where the offset falls. If there are no `extents`, no such slice exists and the view is gathered.
    """

    shape: tuple[int, ...]
    stride: tuple[int, ...]
    extents: tuple[int, ...] | None = None
    sizes: tuple[int, ...] = ()
    steps: tuple[int, ...] = ()
    #: The same view in terms of the storage's own dimensions. Unlike `extents`, it stays the same at other sizes.
    groups: tuple[Group, ...] = ()

    @property
    def order(self) -> list[int]:
        return storage_order(self.stride)

    @property
    def distinct(self) -> list[int]:
        """The view's shape with its broadcast dimensions left at 1."""
        return [size if stride else 1 for size, stride in zip(self.shape, self.stride)]

    @property
    def is_whole(self) -> bool:
        """The view reaches every element of the storage."""
        return self.extents == self.sizes


def storage_order(stride: tuple[int, ...]) -> list[int]:
    """The dimensions from the outermost to the innermost."""
    return sorted(range(len(stride)), key=stride.__getitem__, reverse=True)


def find_window(base: Strided, view: Strided, offset: int) -> Window:
    """The window of a view, which has elements, on a storage whose elements lie as those of the dense `base` do."""
    shape, stride, groups = view.shape, view.stride, _groups(base, view, offset)
    extents, sizes, steps = [], [], []
    remaining = math.prod(base.shape)
    for size, distance in [*_runs(shape, stride), (1, 1)]:
        unit = math.gcd(distance, remaining)
        extent, step = remaining // unit, distance // unit
        if offset // unit + (size - 1) * step >= extent:
            return Window(shape, stride, groups=groups)
        if extent > 1:
            extents.append(extent)
            sizes.append(size)
            steps.append(step)
        remaining, offset = unit, offset % unit
    return Window(shape, stride, tuple(extents), tuple(sizes), tuple(steps), groups)


def _groups(base: Strided, view: Strided, offset: int) -> tuple[Group, ...]:
    """Parts the base between two dimensions wherever no index of the view carries from the inner to the outer."""
    shape, stride = view.shape, view.stride
    moving = [dim for dim in storage_order(stride) if shape[dim] > 1 and stride[dim]]
    groups, of_base = [], []
    for dim in storage_order(base.stride):
        if base.shape[dim] == 1:
            continue
        of_base.append(dim)
        unit = base.stride[dim]
        outer = [each for each in moving if stride[each] >= unit]
        inner = moving[len(outer) :]
        reach = offset % unit + sum((shape[each] - 1) * stride[each] for each in inner)
        if reach < unit and not any(stride[each] % unit for each in outer):
            groups.append(Group(tuple(of_base), tuple(outer)))
            of_base, moving = [], inner
    return tuple(groups)


def _runs(shape: tuple[int, ...], stride: tuple[int, ...]) -> list[tuple[int, int]]:
    """`(size, stride)` from the outermost dimension in, with neighbours merged where they are contiguous."""
    runs: list[tuple[int, int]] = []
    for dim in storage_order(stride):
        size, distance = shape[dim], stride[dim]
        if size == 1 or distance == 0:
            continue
        if runs and runs[-1][1] == size * distance:
            size *= runs.pop()[0]
        runs.append((size, distance))
    return runs
