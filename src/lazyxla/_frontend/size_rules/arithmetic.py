"""All that a rule does with sizes beyond `+ - * //`. A rule branches on no size, except on whether it is 0 or 1."""

import math
import threading
from collections.abc import Iterable
from typing import NamedTuple, TypeAlias

from lazyxla._frontend.sizes import expr
from lazyxla._frontend.sizes.expr import Expr, Value

Size: TypeAlias = int | Expr
Shape: TypeAlias = tuple[Size, ...]
#: A constant list of integers, such as a stride.
Ints: TypeAlias = tuple[int, ...]


class Refused(Exception):
    """A rule does not vouch for these sizes. PyTorch is asked instead, and words the error if there is one."""


#: The others come from a call that is too wrong for a rule to read, as with a bad `dim`.
REFUSALS = (Refused, LookupError, ValueError, ArithmeticError)


class Requirement(NamedTuple):
    """What a rule needs of dynamic sizes."""

    condition: Expr
    complaint: str


class _ThreadState(threading.local):
    #: Those of the rule that is running on dynamic sizes.
    requirements: list[Requirement]


thread = _ThreadState()


def require(condition: Value, complaint: str = "A dynamic size is not valid for an op") -> None:
    """If the condition depends on a size from data, the program checks it, and `complaint` words the error."""
    if isinstance(condition, Expr):
        thread.requirements.append(Requirement(condition, complaint))
    elif not condition:
        raise Refused


def fixed(*sizes: Size) -> None:
    """Refuses dynamic sizes, so that they are read."""
    require(not expr.has_dynamic(sizes))


def same(a: Size | Shape, b: Size | Shape) -> None:
    if a == b:
        return
    if not (isinstance(a, tuple) and isinstance(b, tuple)):
        assert not isinstance(a, tuple) and not isinstance(b, tuple)
        return require(expr.compare("eq", a, b), "Two sizes that must be equal differ")
    for first, second in zip(a, b, strict=True):
        same(first, second)


def smaller(a: Size, b: Size) -> Size:
    return min(a, b) if isinstance(a, int) and isinstance(b, int) else expr.minimum(a, b)


def larger(a: Size, b: Size) -> Size:
    return max(a, b) if isinstance(a, int) and isinstance(b, int) else expr.maximum(a, b)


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
