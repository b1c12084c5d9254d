"""Patches of the methods of a storage that allocate or touch memory in C++, which the device does not have."""

import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, TypedStorage, UntypedStorage

from lazyxla import _torch_private
from lazyxla._backend import platform
from lazyxla._frontend import device_index, storage
from lazyxla._install.patching import Place, patch

_marked_as_shared: weakref.WeakSet[UntypedStorage] = weakref.WeakSet()


def _storage_method(*places: Place) -> Callable[[Callable[..., Any]], None]:
    def add(ours: Callable[..., Any]) -> None:
        def choose(original: Callable[..., Any], memory: UntypedStorage, *args: Any, **kwargs: Any) -> Any:
            return (ours if memory.device.type == "xla" else original)(memory, *args, **kwargs)

        patch(*places)(choose)

    return add


@_storage_method((UntypedStorage, "resize_"))
def _resize_storage(memory: UntypedStorage, nbytes: int) -> UntypedStorage:
    if nbytes < 0:
        raise RuntimeError(f"A storage cannot have {nbytes} bytes")
    storage.resize(memory, nbytes)
    return memory


@_storage_method((UntypedStorage, "clone"))
def _clone_storage(memory: UntypedStorage) -> UntypedStorage:
    return storage.clone(memory)


@_storage_method((UntypedStorage, "new"))
def _new_storage(memory: UntypedStorage) -> UntypedStorage:
    return torch.empty(0, device=memory.device).untyped_storage()


@_storage_method((UntypedStorage, "resizable"))
def _is_resizable(memory: UntypedStorage) -> bool:
    return True


@_storage_method(_torch_private.SWAP_BYTES)
def _swap_bytes(memory: UntypedStorage, element_size: int) -> None:
    staged = memory.cpu()
    getattr(staged, _torch_private.SWAP_BYTES[1])(element_size)
    memory.copy_(staged)


@patch((UntypedStorage, "__getitem__"))
def _index_storage(original: Callable[..., Any], memory: UntypedStorage, index: int | slice) -> Any:
    if isinstance(index, slice) and memory.device.type == "xla":
        raise RuntimeError("A storage on the xla device cannot be sliced. Slice its tensor, or its copy from cpu().")
    return original(memory, index)


@_storage_method((UntypedStorage, "share_memory_"))
def _share_storage(memory: UntypedStorage) -> UntypedStorage:
    """Only takes note, so that `sharing` can refuse to send a copy where the program counts on shared writes."""
    _marked_as_shared.add(memory)
    return memory


@_storage_method((UntypedStorage, "is_shared"))
def _is_shared(memory: UntypedStorage) -> bool:
    return memory in _marked_as_shared


@patch(_torch_private.WRITE_RECORD)
def _write_record(original: Callable[..., None], writer: object, name: str, data: object, size: int) -> None:
    original(writer, name, data.cpu() if isinstance(data, UntypedStorage) else data, size)


if _torch_private.STORAGES_HAVE_ADDRESSES:

    @_storage_method((UntypedStorage, _torch_private.SWAP_ADDRESSES))
    def _swap_addresses(memory: UntypedStorage, other: UntypedStorage) -> None:
        raise RuntimeError("A storage on the xla device has no memory to swap. Use torch.utils.swap_tensors.")

else:
    # PyTorch takes a storage without one to be invalid.
    _storage_method((UntypedStorage, "data_ptr"))(_torch_private.address_of)

    @patch((Tensor, "data_ptr"))
    def _tensor_address(original: Callable[[Tensor], int], tensor: Tensor) -> int:
        """safetensors takes a tensor for a part of its storage unless the two addresses are equal."""
        offset = original(tensor)
        is_ours = type(tensor) in storage.PLAIN_TYPES and storage.is_xla(tensor) and tensor.numel()
        return offset + _torch_private.address_of(tensor.untyped_storage()) if is_ours else offset

    @_storage_method((UntypedStorage, "fill_"))
    def _fill_storage(memory: UntypedStorage, value: int) -> UntypedStorage:
        return memory.copy_(UntypedStorage(memory.nbytes()).fill_(value))  # type: ignore[attr-defined]

    @patch((UntypedStorage, "copy_"))
    def _copy_storage(original: Callable[..., Any], memory: Any, source: Any, *args: Any, **kwargs: Any) -> Any:
        if "xla" not in (memory.device.type, source.device.type):
            return original(memory, source, *args, **kwargs)
        storage.as_bytes(memory).copy_(storage.as_bytes(source))
        return memory


@_storage_method(*_torch_private.WRITE_STORAGE)
def _write_storage(memory: UntypedStorage, *args: Any) -> Any:
    return getattr(memory.cpu(), _torch_private.WRITE_STORAGE[0][1])(*args)


@_storage_method(*_torch_private.READ_STORAGE)
def _read_storage(memory: UntypedStorage, *args: Any) -> UntypedStorage:
    staged = UntypedStorage(memory.nbytes())
    getattr(staged, _torch_private.READ_STORAGE[0][1])(*args)
    return memory.copy_(staged)


@patch((UntypedStorage, "__new__"))
def _make_storage(original: Callable[..., Any], kind: type, *args: Any, **kwargs: Any) -> Any:
    device = kwargs.get("device")
    if device is None or torch.device(device).type != "xla":
        return original(kind, *args, **kwargs)
    return restore(original(kind, *args), str(device))


@patch((UntypedStorage, "to"))
def _move_storage(original: Callable[..., Any], memory: UntypedStorage, *, device: Any, **kwargs: Any) -> Any:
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
