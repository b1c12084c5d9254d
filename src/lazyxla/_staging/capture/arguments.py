"""Takes a call's arguments, or its result, apart."""

import dataclasses
import operator
from collections import UserDict
from collections.abc import Hashable, Iterable
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from lazyxla import _torch_private
from lazyxla._frontend import storage
from lazyxla._frontend.slot import slot_of
from lazyxla._staging.python_state import PRINTABLE, is_library_class

_MAX_DEPTH = 16
#: Their type and `==` tell all about them.
_EXACT = frozenset((bool, int, str, type(None)))
_ON_DEVICE, _ON_HOST, _OBJECT = "device tensor", "CPU tensor", "object"
_gradient_hooks = operator.attrgetter(*_torch_private.GRADIENT_HOOKS)


def is_on_device(tensor: Tensor) -> bool:
    """Whether the tensor has a slot of its own. A wrapper, such as a DTensor, does not."""
    try:
        slot_of(tensor)
    except (AttributeError, RuntimeError):  # Its storage is not the device's, or it has none.
        return False
    return type(tensor) in storage.PLAIN_TYPES or _torch_private.has_own_storage(tensor)


def is_on_host(tensor: Tensor) -> bool:
    return tensor.is_cpu and tensor.layout is torch.strided and type(tensor) in storage.PLAIN_TYPES


class Parts:
    """The tensors and other objects in nested containers, and in `shape` all the rest, plain values included.

    The `objects` are what leads to more Python state. They include a tensor that has attributes or hooks, and the class
    of a container that may have the user's methods.
    """

    def __init__(self, value: object) -> None:
        self.on_device: list[Tensor] = []
        self.on_host: list[Tensor] = []
        self.objects: list[object] = []
        self.shape = self._shape_of(value, 0)

    def _shape_of(self, value: object, depth: int) -> Hashable:
        kind: Any = type(value)
        if kind in _EXACT:
            return kind, value
        if isinstance(value, Tensor):
            has_state = bool(vars(value)) or (value.is_leaf and any(_gradient_hooks(value)))
            if has_state:
                self.objects.append(value)
            if is_on_device(value):
                self.on_device.append(value)
                return _ON_DEVICE, has_state
            if is_on_host(value):
                self.on_host.append(value)
                return _ON_HOST, has_state
        elif depth < _MAX_DEPTH and (items := _items_of(value)) is not None:
            if not is_library_class(kind):
                self.objects.append(kind)
            return kind, *[self._shape_of(item, depth + 1) for item in items]
        elif isinstance(value, PRINTABLE):
            return kind, repr(value)
        self.objects.append(value)
        return _OBJECT

    def is_same_as(self, other: "Parts") -> bool:
        ours, theirs = ([*each.on_device, *each.on_host, *each.objects] for each in (self, other))
        return self.shape == other.shape and list(map(id, ours)) == list(map(id, theirs))


def _items_of(value: object) -> tuple[object, ...] | list[object] | None:
    """What a container holds, with its keys. None for anything that is more than a container."""
    if isinstance(value, tuple | list):
        return None if _has_other_attributes(value, ()) else value
    if isinstance(value, dict | UserDict):
        return None if _has_other_attributes(value, value.keys()) else [*value.keys(), *value.values()]
    if dataclasses.is_dataclass(value) and not isinstance(value, type | nn.Module):
        names = [field.name for field in dataclasses.fields(value)]
        items = [getattr(value, name, None) for name in names]
        is_trainer = any(isinstance(item, nn.Module | Optimizer) for item in items)
        if set(getattr(value, "__dict__", names)) == set(names) and not is_trainer:
            return items
    return None


def _has_other_attributes(container: object, keys: Iterable[object]) -> bool:
    """Those of a library's class do not count. A tokenizer's batch, say, has new ones at every call."""
    kind: type = type(container)
    if is_library_class(kind):
        return False
    names = {name for name, value in getattr(container, "__dict__", {}).items() if value is not None}
    return bool(names.difference(keys, ["data"] if isinstance(container, UserDict) else []))
