"""All that a rule does with sizes beyond `+ - * //`. A rule branches on no size, except on whether it is 0 or 1."""

import math
from collections.abc import Iterable
from typing import TypeAlias

Size: TypeAlias = int
Shape: TypeAlias = tuple[Size, ...]
#: A constant list of integers, such as a stride.
Ints: TypeAlias = tuple[int, ...]


class Refused(Exception):
    """A rule does not vouch for these sizes. PyTorch is asked instead, and words the error if there is one."""


def require(condition: bool) -> None:
    if not condition:
        raise Refused


def same(a: Size | Shape, b: Size | Shape) -> None:
    if a != b:
        raise Refused


def smaller(a: Size, b: Size) -> Size:
    return min(a, b)


def larger(a: Size, b: Size) -> Size:
    return max(a, b)


def product(sizes: Iterable[Size]) -> Size:
    return math.prod(sizes)


def divided(size: Size, parts: Size) -> Size:
    """The quotient, which must be exact."""
    same(size // parts * parts, size)
    return size // parts


def replaced(shape: Shape, dim: int, size: Size) -> Shape:
    sizes = list(shape)
    sizes[dim] = size
    return tuple(sizes)
