"""Where a strided view lies in its storage, in terms that XLA has: reshape, slice, transpose and broadcast."""

import math
from dataclasses import dataclass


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


def find_window(length: int, shape: tuple[int, ...], stride: tuple[int, ...], offset: int) -> Window:
    """The window of a view, which has elements, on a storage of `length` elements."""
    extents, sizes, steps = [], [], []
    remaining = length
    for size, distance in [*_runs(shape, stride), (1, 1)]:
        unit = math.gcd(distance, remaining)
        extent, step = remaining // unit, distance // unit
        if offset // unit + (size - 1) * step >= extent:
            return Window(shape, stride)
        if extent > 1:
            extents.append(extent)
            sizes.append(size)
            steps.append(step)
        remaining, offset = unit, offset % unit
    return Window(shape, stride, tuple(extents), tuple(sizes), tuple(steps))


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
