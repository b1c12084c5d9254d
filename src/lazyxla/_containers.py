"""Walks users' batches and checkpoints: tuples, lists, sets, mappings and dataclasses, nested in any way."""

import copy
import dataclasses
from collections.abc import Callable, MutableMapping
from typing import Any, TypeVar

from torch import Tensor, is_tensor

Data = TypeVar("Data")


def map_tensors(data: Data, function: Callable[[Tensor], Tensor]) -> Data:
    """A copy of `data`, in containers of the same types, with `function` applied to each tensor."""
    return map_instances(data, is_tensor, function)


def tensors_in(data: object) -> list[Tensor]:
    """The distinct tensors in `data`, in order."""
    return instances_in(data, is_tensor)


def instances_in(data: object, select: Callable[[object], bool]) -> list[Any]:
    """The distinct items in `data` that `select` picks, in order."""
    found: dict[int, object] = {}
    map_instances(data, select, lambda item: found.setdefault(id(item), item))
    return list(found.values())


def map_instances(data: Data, select: Callable[[object], bool], function: Callable[[Any], object]) -> Data:
    """A copy of `data` with `function` applied to what `select` picks. What occurs twice is mapped once."""
    mapped: Data = _Mapper(select, function).visit(data)
    return mapped


class _Mapper:
    """One walk. A closure would refer to itself, and keep tensors alive until that cycle is collected."""

    def __init__(self, select: Callable[[object], bool], function: Callable[[Any], object]) -> None:
        self._select, self._function = select, function
        #: By id, each item and its result. Holding the item keeps its id from being used again.
        self._done: dict[int, tuple[object, object]] = {}

    def visit(self, item: object) -> Any:
        if id(item) not in self._done:
            self._done[id(item)] = (item, self._function(item) if self._select(item) else _rebuild(item, self.visit))
        return self._done[id(item)][1]


def _rebuild(item: object, visit: Callable[[object], Any]) -> object:
    if isinstance(item, tuple) and hasattr(item, "_fields"):
        return type(item)(*map(visit, item))
    if isinstance(item, tuple | list | set):
        return type(item)(list(map(visit, item)))
    if isinstance(item, MutableMapping):
        # A copy keeps the type, and attributes such as a state dict's `_metadata`.
        mapping = copy.copy(item)
        for key, value in item.items():
            mapping[key] = visit(value)
        return mapping
    if dataclasses.is_dataclass(item) and not isinstance(item, type):
        record = copy.copy(item)
        for field in dataclasses.fields(item):
            object.__setattr__(record, field.name, visit(getattr(item, field.name)))
        return record
    return item
