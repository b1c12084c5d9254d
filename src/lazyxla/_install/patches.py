"""Applies every patch of PyTorch. Each has its reason, and none changes what CPU tensors compute.

The patches for one larger job have a module of their own, and the rest are here.
"""

import copy
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from lazyxla import _torch_private
from lazyxla._distributed import batch_norm
from lazyxla._engine.engine import engine
from lazyxla._frontend import backward, device_module, files, generator, rebinding, storage
from lazyxla._frontend.sizes import exact
from lazyxla._install import (
    guard,
    loss_scaling,  # noqa: F401
    optimizer_forms,  # noqa: F401
    patching,
    saving,
    sharing,
    size_patches,
    storage_methods,
)
from lazyxla._install.patching import patch


def apply() -> None:
    patching.apply_declared()
    size_patches.apply()
    sharing.register()
    rebinding.watch_buffers()
    # Ahead of PyTorch's own entry, which would allocate the storage in C++, where the device has no allocator.
    torch.serialization.register_package(19, saving.tag_storage, storage_methods.restore)  # type: ignore[arg-type]
    torch.Generator = generator.Generator  # type: ignore[misc]
    torch.nn.TransformerEncoder.mask_check = _MaskCheck()  # type: ignore[assignment]
    _apply_for_sync_batch_norm(batch_norm.for_torch)


def _apply_for_sync_batch_norm(ours: Callable[..., Tensor]) -> None:
    """The function behind `nn.SyncBatchNorm` calls ops that only CUDA has, and reads sizes back."""
    owner, name = _torch_private.SYNC_BATCH_NORM
    original = getattr(owner, name)
    setattr(owner, name, staticmethod(lambda x, *args: (ours if storage.is_xla(x) else original)(x, *args)))


@patch(*_torch_private.RUN_BACKWARD)
def _run_backward(original: Callable[..., Any], roots: Any, seeds: Any, *args: Any, **kwargs: Any) -> Any:
    """Autograd's device thread would still be in the guard at exit, and abort. The guard also hides hooks' errors."""
    engine.cut_policy.note_backward()
    seeds = backward.prepare(roots, seeds)
    try:
        with torch.autograd.set_multithreading_enabled(False):
            return original(roots, seeds, *args, **kwargs)
    except (SystemError, RuntimeError):
        error = guard.take_error()
        if error is None:
            raise
    raise error


def _from_the_module(name: str, *owners: Any) -> None:
    """A guard written in Python has no hook for these, and the device has no allocator or generator in C++."""
    patch(*((owner, name) for owner in owners))(lambda original, *args: getattr(device_module, name)(*args))


_from_the_module("synchronize", torch.accelerator)
_from_the_module("empty_cache", torch.accelerator, torch.accelerator.memory)
_from_the_module("memory_stats", torch.accelerator, torch.accelerator.memory)
if hasattr(torch.accelerator, "random"):  # From torch 2.14.
    _from_the_module("initial_seed", torch.accelerator.random)
    _from_the_module("get_rng_state", torch.accelerator.random)


def _is_ours(tensor: Tensor) -> bool:
    return storage.is_xla(tensor) and not _torch_private.has_python_dispatch(tensor)


@patch((Tensor, "__dlpack__"))
def _to_dlpack(original: Callable[..., Any], tensor: Tensor, **options: Any) -> Any:
    """A write to the device's own buffer would change a value that the graph takes to be fixed, so a copy is lent."""
    if not _is_ours(tensor):
        return original(tensor, **options)
    if options.get("copy") is False:
        raise BufferError("An xla tensor can only be exported as a copy on the CPU, but copy=False was passed")
    return original(tensor.cpu(), **options)


@patch((torch.utils.dlpack, "to_dlpack"), (torch, "to_dlpack"))
def _to_capsule(original: Callable[..., Any], data: Tensor, **options: Any) -> Any:
    return original(data.cpu() if isinstance(data, Tensor) and _is_ours(data) else data, **options)


@patch((Tensor, "__dlpack_device__"))
def _dlpack_device(original: Callable[..., Any], tensor: Tensor) -> Any:
    return original(torch.empty(0, device="cpu") if _is_ours(tensor) else tensor)


@patch(*_torch_private.REDUCE_TENSOR)
def _reduce(original: Callable[..., Any], tensor: Tensor, protocol: int) -> Any:
    """PyTorch takes xla tensors to have no storage, so `torch.save` and `copy.copy` would lose their aliasing."""
    if not _is_ours(tensor):
        # A subclass that wraps other tensors records its device itself.
        return original(
            tensor.detach().cpu() if files.saves_for_cpu.get() and storage.is_xla(tensor) else tensor, protocol
        )
    torch.utils.hooks.warn_if_has_hooks(tensor)
    if storage.is_padded(tensor):
        tensor = exact.copy_through_host(tensor)
    return _torch_private.rebuild_recipe(tensor)


@patch((Tensor, "__deepcopy__"))
def _deepcopy(original: Callable[..., Any], tensor: Tensor, memo: dict[Any, Any]) -> Tensor:
    """For the same reason, copies of tensors that share a storage would not share one."""
    is_new = id(tensor) not in memo
    result = original(tensor, memo)
    if is_new and _is_ours(tensor) and not (tensor.is_conj() or tensor.is_neg() or storage.is_padded(tensor)):
        memory = copy.deepcopy(tensor.untyped_storage(), memo)
        with torch.no_grad():
            result.set_(memory, tensor.storage_offset(), tensor.shape, tensor.stride())
    return result


class _MaskCheck:
    """`nn.TransformerEncoder.mask_check`, held true on the device: without it the encoder would not ask, and nest."""

    def __get__(self, encoder: Any, owner: type | None = None) -> Any:
        if encoder is None:
            return self
        return encoder.__dict__.get("mask_check", True) or any(map(storage.is_xla, encoder.parameters()))

    def __set__(self, encoder: Any, value: bool) -> None:
        encoder.__dict__["mask_check"] = value
