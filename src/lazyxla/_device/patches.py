"""Every patch of PyTorch, each with its reason. None changes what CPU tensors compute."""

import copy
import functools
import sys
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, UntypedStorage

from lazyxla import _torch_private
from lazyxla._device import adam, generator, guard, indices, kernels, module, storage
from lazyxla._runtime import platform, size_limit

Places = Sequence[tuple[Any, str]]

_PATCHES: list[tuple[Places, Callable[..., Any]]] = []


def _patch(*places: tuple[Any, str]) -> Callable[[Callable[..., Any]], None]:
    """Replaces a callable by the decorated function, which gets the original as its first argument."""
    return lambda replacement: _PATCHES.append((places, replacement))


def apply() -> None:
    for places, replacement in _PATCHES:
        patched = _bind(replacement, getattr(*places[0]))
        for owner, name in places:
            setattr(owner, name, patched)
    # Ahead of PyTorch's own entry, which would allocate the storage in C++, where the device has no allocator.
    torch.serialization.register_package(19, lambda memory: None, _restore_storage)
    torch.Generator = generator.Generator  # type: ignore[misc]
    torch.nn.TransformerEncoder.mask_check = _MaskCheck()  # type: ignore[assignment]
    # There is no pinned memory, and no need of it: transfers copy.
    kernels.register("_pin_memory", lambda tensor, device=None: tensor.clone(), "CPU")


def apply_for_dynamic_shapes(verify_batch_size: Callable[..., None]) -> None:
    """The patches that only dynamic sizes need."""
    patches: list[tuple[Any, str, Callable[..., Any]]] = [
        (*_torch_private.VERIFY_BATCH_SIZE, verify_batch_size),
        (torch.nn.functional, "scaled_dot_product_attention", _attention),
        (Tensor, "tolist", _to_list),
        (*_torch_private.MAKE_FAKE, _make_fake),
    ]
    for owner, name, replacement in patches:
        setattr(owner, name, _bind(replacement, getattr(owner, name)))
    _torch_private.script_as(torch.nn.functional.scaled_dot_product_attention, "aten::scaled_dot_product_attention")


def apply_for_sync_batch_norm(ours: Callable[..., Tensor]) -> None:
    """The function behind `nn.SyncBatchNorm` calls ops that only CUDA has, and reads sizes back."""
    owner, name = _torch_private.SYNC_BATCH_NORM
    original = getattr(owner, name)
    setattr(owner, name, staticmethod(lambda x, *args: (ours if storage.is_xla(x) else original)(x, *args)))


def apply_for_spmd(attributes: dict[str, Callable[[Tensor], Any]], is_sharded: Callable[[Tensor], bool]) -> None:
    """Sharded tensors get these attributes. A subclass could not be a leaf's own alias, or pass through Dynamo."""
    for name in attributes.keys() - vars(Tensor).keys():
        setattr(Tensor, name, _OnlyWhen(is_sharded, name, attributes[name]))


class _OnlyWhen:
    def __init__(self, applies: Callable[[Tensor], bool], name: str, get: Callable[[Tensor], Any]) -> None:
        self._applies, self._name, self._get = applies, name, get

    def __get__(self, tensor: Any, owner: type) -> Any:
        if tensor is None:
            return self
        if not self._applies(tensor):
            raise AttributeError(f"{owner.__name__!r} object has no attribute {self._name!r}")
        return self._get(tensor)


def _to_list(original: Callable[..., Any], tensor: Tensor) -> Any:
    """The binding asks for a fixed `numel` before it copies to the CPU."""
    return original(tensor.detach().cpu() if _torch_private.is_symbolic(tensor) and _is_ours(tensor) else tensor)


def _make_fake(original: Callable[..., Any], converter: Any, mode: Any, x: Tensor, *args: Any, **kwargs: Any) -> Any:
    """Dynamo would take our sizes for its own. Told this, it leaves the code to run op by op."""
    if _torch_private.is_symbolic(x) and _is_ours(x):
        raise _torch_private.CannotFake("an xla tensor with a bounded dynamic size")
    return original(converter, mode, x, *args, **kwargs)


def _attention(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """Transformers passes a comparison of sizes as `is_causal`, and the binding takes only a bool."""
    if isinstance(kwargs.get("is_causal"), torch.SymBool):
        kwargs["is_causal"] = bool(kwargs["is_causal"])
    return original(*args, **kwargs)


def _bind(replacement: Callable[..., Any], original: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(original)
    def patched(*args: Any, **kwargs: Any) -> Any:
        return replacement(original, *args, **kwargs)

    return patched


@_patch(*_torch_private.RUN_BACKWARD)
def _run_backward(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """Autograd's device thread would still be in the guard at exit, and abort. The guard also hides hooks' errors."""
    size_limit.note_backward()
    try:
        with torch.autograd.set_multithreading_enabled(False):
            return original(*args, **kwargs)
    except (SystemError, RuntimeError):
        error = guard.take_error()
        if error is None:
            raise
    raise error


_patch((sys.modules["torch.optim.adam"], "adam"))(adam.step)


def _from_the_module(name: str, *owners: Any) -> None:
    """A guard written in Python has no hook for these, and the device has no allocator in C++."""
    _patch(*((owner, name) for owner in owners))(lambda original, *args: getattr(module, name)(*args))


_from_the_module("synchronize", torch.accelerator)
_from_the_module("empty_cache", torch.accelerator, torch.accelerator.memory)
_from_the_module("memory_stats", torch.accelerator, torch.accelerator.memory)


def _is_ours(tensor: Tensor) -> bool:
    return storage.is_xla(tensor) and not _torch_private.has_python_dispatch(tensor)


@_patch((Tensor, "__dlpack__"))
def _to_dlpack(original: Callable[..., Any], tensor: Tensor, **options: Any) -> Any:
    """A write to the device's own buffer would change a value that the graph takes to be fixed, so a copy is lent."""
    if not _is_ours(tensor):
        return original(tensor, **options)
    if options.get("copy") is False:
        raise BufferError("An xla tensor can only be exported as a copy on the CPU, but copy=False was passed")
    return original(tensor.cpu(), **options)


@_patch((Tensor, "__dlpack_device__"))
def _dlpack_device(original: Callable[..., Any], tensor: Tensor) -> Any:
    return original(torch.empty(0, device="cpu") if _is_ours(tensor) else tensor)


@_patch(*_torch_private.REDUCE_TENSOR)
def _reduce(original: Callable[..., Any], tensor: Tensor, protocol: int) -> Any:
    """PyTorch takes xla tensors to have no storage, so `torch.save` and `copy.copy` would lose their aliasing."""
    if not _is_ours(tensor):
        return original(tensor, protocol)
    torch.utils.hooks.warn_if_has_hooks(tensor)
    if storage.is_padded(tensor):
        tensor = tensor.detach().cpu().to(tensor.device).requires_grad_(tensor.requires_grad)
    return _torch_private.rebuild_recipe(tensor)


@_patch((Tensor, "__deepcopy__"))
def _deepcopy(original: Callable[..., Any], tensor: Tensor, memo: dict[Any, Any]) -> Tensor:
    """For the same reason, copies of tensors that share a storage would not share one."""
    is_new = id(tensor) not in memo
    result = original(tensor, memo)
    if is_new and _is_ours(tensor) and not (tensor.is_conj() or tensor.is_neg() or storage.is_padded(tensor)):
        memory = copy.deepcopy(tensor.untyped_storage(), memo)
        with torch.no_grad():
            result.set_(memory, tensor.storage_offset(), tensor.shape, tensor.stride())
    return result


# The methods of a storage allocate or touch memory in C++, which the device does not have.


def _storage_method(*places: tuple[Any, str]) -> Callable[[Callable[..., Any]], None]:
    def add(ours: Callable[..., Any]) -> None:
        def choose(original: Callable[..., Any], memory: UntypedStorage, *args: Any, **kwargs: Any) -> Any:
            return (ours if memory.device.type == "xla" else original)(memory, *args, **kwargs)

        _patch(*places)(choose)

    return add


def _bytes(memory: UntypedStorage) -> Tensor:
    return torch.empty(0, dtype=torch.uint8, device=memory.device).set_(memory)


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


if not _torch_private.STORAGES_HAVE_ADDRESSES:
    # PyTorch takes a storage without one to be invalid.
    _storage_method((UntypedStorage, "data_ptr"))(_torch_private.address_of)

    @_patch((UntypedStorage, "copy_"))
    def _copy_storage(original: Callable[..., Any], memory: Any, source: Any, *args: Any, **kwargs: Any) -> Any:
        if "xla" not in (memory.device.type, source.device.type):
            return original(memory, source, *args, **kwargs)
        _bytes(memory).copy_(_bytes(source))
        return memory


@_storage_method(*_torch_private.WRITE_STORAGE)
def _write_storage(memory: UntypedStorage, *args: Any) -> Any:
    return getattr(memory.cpu(), _torch_private.WRITE_STORAGE[0][1])(*args)


@_storage_method(*_torch_private.READ_STORAGE)
def _read_storage(memory: UntypedStorage, *args: Any) -> UntypedStorage:
    staged = UntypedStorage(memory.nbytes())
    getattr(staged, _torch_private.READ_STORAGE[0][1])(*args)
    return memory.copy_(staged)


@_patch((UntypedStorage, "__new__"))
def _make_storage(original: Callable[..., Any], kind: type, *args: Any, **kwargs: Any) -> Any:
    device = kwargs.get("device")
    if device is None or torch.device(device).type != "xla":
        return original(kind, *args, **kwargs)
    return _restore_storage(original(kind, *args), str(device))


@_patch((UntypedStorage, "to"))
def _move_storage(original: Callable[..., Any], memory: UntypedStorage, *, device: Any, **kwargs: Any) -> Any:
    if torch.device(device).type != "xla":
        return original(memory, device=device, **kwargs)
    return _restore_storage(memory, str(device))


def _restore_storage(memory: Any, location: str) -> UntypedStorage | None:
    if location.partition(":")[0] != "xla":
        return None
    indices.check(location)
    platform.name()
    return _bytes(memory).to("xla").untyped_storage()


class _MaskCheck:
    """`nn.TransformerEncoder.mask_check`, held true on the device: without it the encoder would not ask, and nest."""

    def __get__(self, encoder: Any, owner: type | None = None) -> Any:
        if encoder is None:
            return self
        return encoder.__dict__.get("mask_check", True) or any(map(storage.is_xla, encoder.parameters()))

    def __set__(self, encoder: Any, value: bool) -> None:
        encoder.__dict__["mask_check"] = value
