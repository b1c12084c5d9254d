"""Reads the long lists of tensors that optimizers pass, which are of the same kinds at every step."""

from collections.abc import Sequence
from operator import attrgetter
from typing import NamedTuple

from torch import Tensor

from lazyxla import _torch_private
from lazyxla._engine.node import Node
from lazyxla._frontend.layout import Layout, layout_of
from lazyxla._tables import remember

#: A shorter list is as quick to read one tensor after another.
SHORTEST = 8
_KINDS_KEPT = 64

_slot, _node, _layout = attrgetter("_xla"), attrgetter("node"), attrgetter("layout")
#: By the layouts of a list's storages and the type of its first tensor: whether each tensor is all of its storage.
_tests: dict[tuple[object, ...], _torch_private.TensorTest] = {}


class Whole(NamedTuple):
    """Tensors that each have their storage's layout, and a value."""

    layouts: tuple[Layout, ...]
    nodes: list[Node]


def read(tensors: Sequence[Tensor]) -> Whole | None:
    """None unless every item is a plain tensor on the device that is all of its storage."""
    if tensors[0] is tensors[1]:  # As an optimizer's step counts are. No test passes a list with repeats.
        return None
    try:
        slots = list(map(_slot, map(Tensor.untyped_storage, tensors)))
    except (AttributeError, TypeError, RuntimeError):  # An item is on the CPU, is no tensor, or has no storage.
        return None
    layouts, nodes = tuple(map(_layout, slots)), list(map(_node, slots))
    if None in nodes or set(map(type, layouts)) != {Layout}:
        return None
    key = type(tensors[0]), layouts
    if (test := _tests.get(key)) is None or not test(tensors):
        if not all(map(_is_whole, tensors, layouts)):
            return None
        remember(_tests, key, _torch_private.like_tensors_test(tensors), _KINDS_KEPT)
    return Whole(layouts, nodes)


def _is_whole(tensor: Tensor, base: Layout) -> bool:
    is_plain = not (_torch_private.is_symbolic(tensor) or tensor.is_neg() or tensor.is_conj())
    return is_plain and layout_of(tensor) is base
