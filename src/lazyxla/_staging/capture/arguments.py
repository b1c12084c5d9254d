"""Takes a call's arguments, or its result, apart."""

import dataclasses
from collections import UserDict
from collections.abc import Hashable

import torch
from torch import Tensor

from lazyxla import _torch_private
from lazyxla._frontend import storage
from lazyxla._staging.python_state import PRINTABLE

_MAX_DEPTH = 16
#: Their type and `==` tell all about them.
_EXACT = frozenset((bool, int, str, type(None)))
_ON_DEVICE, _ON_HOST, _OBJECT = "device tensor", "CPU tensor", "object"


def is_on_device(tensor: Tensor) -> bool:
    """Whether the tensor has a slot of its own. A wrapper, such as a DTensor, does not."""
    return storage.is_xla(tensor) and _torch_private.has_own_storage(tensor)


def is_on_host(tensor: Tensor) -> bool:
    return tensor.is_cpu and tensor.layout is torch.strided and type(tensor) in storage.PLAIN_TYPES


class Parts:
    """The tensors and other objects in nested containers, and in `shape` all the rest, plain values included."""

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
            if is_on_device(value):
                self.on_device.append(value)
                return _ON_DEVICE
            if is_on_host(value):
                self.on_host.append(value)
                return _ON_HOST
        elif depth < _MAX_DEPTH and (items := _items_of(value)) is not None:
            return kind, *[self._shape_of(item, depth + 1) for item in items]
        elif isinstance(value, PRINTABLE):
            return kind, repr(value)
        self.objects.append(value)
        return _OBJECT

    def is_same_as(self, other: "Parts") -> bool:
        ours, theirs = ([*each.on_device, *each.on_host, *each.objects] for each in (self, other))
        return self.shape == other.shape and list(map(id, ours)) == list(map(id, theirs))


def _items_of(value: object) -> tuple[object, ...] | list[object] | None:
    """What a container holds, with its keys. None for anything that is no container."""
    if isinstance(value, tuple | list):
        return value
    if isinstance(value, dict | UserDict):
        return [*value.keys(), *value.values()]
    if dataclasses.is_dataclass(value) and not isinstance(value, type | torch.nn.Module):
        names = [field.name for field in dataclasses.fields(value)]
        if set(getattr(value, "__dict__", names)) == set(names):
            return [getattr(value, name, None) for name in names]
    return None
