"""Walks the containers that batches and checkpoints are made of."""

import copy
import dataclasses
from collections.abc import Callable, MutableMapping
from typing import Any

import torch


def map_tensors(data: Any, function: Callable[[torch.Tensor], Any]) -> Any:
    return map_instances(data, torch.is_tensor, function)


def map_instances(data: Any, select: Callable[[Any], bool], function: Callable[[Any], Any]) -> Any:
    """A copy of `data` with `function` applied to what `select` picks. What occurs twice is mapped once."""
    return _Mapper(select, function).visit(data)


class _Mapper:
    """Not a closure, which would refer to itself and keep tensors alive until that cycle is collected."""

    def __init__(self, select: Callable[[Any], bool], function: Callable[[Any], Any]) -> None:
        self._select, self._function = select, function
        self._done: dict[int, tuple[Any, Any]] = {}

    def visit(self, item: Any) -> Any:
        if id(item) not in self._done:
            self._done[id(item)] = (item, self._function(item) if self._select(item) else _rebuild(item, self.visit))
        return self._done[id(item)][1]


def _rebuild(item: Any, visit: Callable[[Any], Any]) -> Any:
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
