"""Checks a rule's sizes and dimensions. What fails raises `NoRule`, and the exact shapes then give the CPU's error.

Sizes that must agree are brought to one expression. Their values are read only if their expressions differ.
"""

import functools
import itertools
from collections.abc import Sequence

from lazyxla._frontend.sizes import expr, in_graph, on_host
from lazyxla._frontend.sizes.expr import Dim, Dims
from lazyxla._frontend.sizes.padded import NoRule, Padded


def unify(a: Dim, b: Dim) -> Dim:
    """One expression for two sizes that must be equal. A fixed size is preferred."""
    if not on_host.are_equal(a, b):
        raise NoRule
    return b if isinstance(b, int) else a


def require_equal(a: Dim, b: Dim, complaint: str) -> None:
    """The program checks a size from data against a fixed one. Two dynamic sizes are read."""
    condition = expr.compare("eq", a, b)
    if (isinstance(a, int) or isinstance(b, int)) and not on_host.is_known(condition):
        size = b if isinstance(a, int) else a
        in_graph.require(condition, RuntimeError, f"{complaint}, at a size of {{value}}", size)
    elif not on_host.holds(condition):
        raise NoRule


def is_one(size: Dim) -> bool:
    """Whether the size is 1, and so broadcasts. If so its symbols are pinned, because autograd must prove it too."""
    if not on_host.are_equal(size, 1):
        return False
    pin(size)
    return True


def pin(size: Dim) -> None:
    """Lets what the host has read of a size decide conditions from now on."""
    for symbol in expr.symbols(size):
        symbol.is_pinned = symbol.value is not None


def _broadcast(a: Dim, b: Dim) -> Dim:
    if b == 1 or a == 1:
        return a if b == 1 else b
    if on_host.are_equal(a, b):
        return unify(a, b)
    if is_one(b):
        return a
    if is_one(a):
        return b
    raise NoRule


def broadcast(*shapes: Sequence[Dim]) -> Dims:
    columns = itertools.zip_longest(*map(reversed, shapes), fillvalue=1)
    return tuple(reversed([functools.reduce(_broadcast, column) for column in columns]))


def aligned_with(x: Padded, shape: Sequence[Dim]) -> Padded:
    """`x` with each size either 1 or the one in `shape`, to which it must broadcast."""
    if x.rank > len(shape):
        raise NoRule
    tail = tuple(shape[len(shape) - x.rank :])
    if x.shape == tail:
        return x
    return x.resized([_aligned_size(size, wanted) for size, wanted in zip(x.shape, tail)])


def _aligned_size(size: Dim, wanted: Dim) -> Dim:
    if size != 1 and on_host.are_equal(size, wanted):
        return wanted
    if is_one(size):
        return 1
    raise NoRule


def wrap_dim(dim: int, rank: int) -> int:
    """The dimension counted from the front. As in PyTorch, a 0-d tensor takes 0 and -1."""
    if not -max(rank, 1) <= dim < max(rank, 1):
        raise NoRule
    return dim % max(rank, 1)


def with_size(shape: Sequence[Dim], dim: int, size: Dim) -> Dims:
    """The shape with `size` in the place of dimension `dim`."""
    return (*shape[:dim], size, *shape[dim + 1 :])


def valid_size(size: Dim) -> Dim:
    """A size that the user computed, which must have a finite bound and not be negative."""
    if not isinstance(expr.span(size)[1], int) or not on_host.holds(expr.compare("ge", size, 0)):
        raise NoRule
    return size
