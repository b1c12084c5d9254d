"""The methods of a storage on the device. Each gets PyTorch's own method first, for storages on other devices."""

import weakref
from collections.abc import Callable

import torch
from torch import Tensor, TypedStorage, UntypedStorage

from lazyxla import _torch_private
from lazyxla._backend import platform
from lazyxla._frontend import device_index, storage
from lazyxla._frontend.layout import Layout
from lazyxla._frontend.slot import slot_of

Method = Callable[..., object]

_marked_as_shared: weakref.WeakSet[UntypedStorage] = weakref.WeakSet()


def _on_device(memory: UntypedStorage) -> bool:
    return memory.device.type == "xla"


def only_on_device(ours: Method) -> Method:
    """Makes a replacement out of a method that serves only the device's storages, and does not take the original."""

    def choose(original: Method, memory: UntypedStorage, *args: object, **kwargs: object) -> object:
        return (ours if _on_device(memory) else original)(memory, *args, **kwargs)

    return choose


# Allocating


def construct(original: Callable[..., UntypedStorage], kind: type, *args: object, **kwargs: str) -> object:
    device = kwargs.get("device")
    if device is None or torch.device(device).type != "xla":
        return original(kind, *args, **kwargs)
    return restore(original(kind, *args), str(device))


def to(original: Method, memory: UntypedStorage, *, device: torch.device | str, **kwargs: object) -> object:
    if torch.device(device).type != "xla":
        return original(memory, device=device, **kwargs)
    return restore(memory, str(device))


def restore(memory: UntypedStorage | TypedStorage, location: str) -> UntypedStorage | TypedStorage | None:
    """A copy on the device of a storage that was loaded for `location`, or None if that is some other device."""
    if location.partition(":")[0] != "xla":
        return None
    if isinstance(memory, TypedStorage):
        return TypedStorage(wrap_storage=restore(memory.untyped(), location), dtype=memory.dtype)
    device_index.check(location)
    platform.name()
    return storage.as_bytes(memory).to("xla").untyped_storage()


@only_on_device
def new(memory: UntypedStorage) -> UntypedStorage:
    return torch.empty(0, device=memory.device).untyped_storage()


@only_on_device
def resize(memory: UntypedStorage, nbytes: int) -> UntypedStorage:
    if nbytes < 0:
        raise RuntimeError(f"A storage cannot have {nbytes} bytes")
    storage.resize(memory, nbytes)
    return memory


clone = only_on_device(storage.clone)
resizable = only_on_device(lambda memory: True)
is_shared = only_on_device(lambda memory: memory in _marked_as_shared)


@only_on_device
def share_memory(memory: UntypedStorage) -> UntypedStorage:
    """Only takes note, so that `sharing` can refuse to send a copy where the program counts on shared writes."""
    _marked_as_shared.add(memory)
    return memory


# Reading and writing bytes, through a storage on the CPU


def swap_bytes(original: Method, memory: UntypedStorage, element_size: int) -> None:
    staged = memory.cpu() if _on_device(memory) else memory
    original(staged, element_size)
    if staged is not memory:
        memory.copy_(staged)


def read_file(original: Method, memory: UntypedStorage, *args: object) -> object:
    if not _on_device(memory):
        return original(memory, *args)
    staged = UntypedStorage(memory.nbytes())
    original(staged, *args)
    return memory.copy_(staged)


def write_file(original: Method, memory: UntypedStorage, *args: object) -> object:
    return original(memory.cpu() if _on_device(memory) else memory, *args)


def write_record(original: Method, writer: object, name: str, data: object, size: int) -> None:
    original(writer, name, data.cpu() if isinstance(data, UntypedStorage) else data, size)


def get_item(original: Method, memory: UntypedStorage, index: int | slice) -> object:
    if isinstance(index, slice) and _on_device(memory):
        raise RuntimeError("A storage on the xla device cannot be sliced. Slice its tensor, or its copy from cpu().")
    return original(memory, index)


@only_on_device
def swap_addresses(memory: UntypedStorage, other: UntypedStorage) -> None:
    raise RuntimeError("A storage on the xla device has no memory to swap. Use torch.utils.swap_tensors.")


# For torch 2.11, where a storage on the device has no address

storage_address = only_on_device(_torch_private.address_of)


def nbytes(original: Callable[[UntypedStorage], int], memory: UntypedStorage) -> int:
    """The size that C++ keeps can only grow there."""
    layout = slot_of(memory).layout if hasattr(memory, "_xla") else None
    return 0 if type(layout) is Layout and not layout.nbytes else original(memory)


def tensor_address(original: Callable[[Tensor], int], tensor: Tensor) -> int:
    offset = original(tensor)
    is_ours = type(tensor) in storage.PLAIN_TYPES and storage.is_xla(tensor) and tensor.numel()
    return offset + _torch_private.address_of(tensor.untyped_storage()) if is_ours else offset


@only_on_device
def fill(memory: UntypedStorage, value: int) -> object:
    return memory.copy_(UntypedStorage(memory.nbytes()).fill_(value))  # type: ignore[attr-defined]


def copy(original: Method, memory: UntypedStorage, source: UntypedStorage, *args: object, **kwargs: object) -> object:
    if not (_on_device(memory) or _on_device(source)):
        return original(memory, source, *args, **kwargs)
    storage.as_bytes(memory).copy_(storage.as_bytes(source))
    return memory
