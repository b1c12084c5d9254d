"""How a device tensor names its device, and is exported through DLPack, pickled and copied."""

import copy
from collections.abc import Callable

import torch
from torch import Tensor

from lazyxla import _torch_private
from lazyxla._frontend import files, storage
from lazyxla._frontend.sizes import exact


def _is_ours(tensor: Tensor) -> bool:
    return storage.is_xla(tensor) and tensor.layout == torch.strided and not _torch_private.has_python_dispatch(tensor)


def is_xla(tensor: Tensor) -> bool:
    """Is `True` if the tensor is on the xla device."""
    return tensor.device.type == "xla"


def dlpack(original: Callable[..., object], tensor: Tensor, **options: object) -> object:
    if not _is_ours(tensor):
        return original(tensor, **options)
    if options.get("copy") is False:
        raise BufferError("An xla tensor can only be exported as a copy on the CPU, but copy=False was passed")
    return original(tensor.cpu(), **options)


def to_dlpack(original: Callable[..., object], data: object, **options: object) -> object:
    return original(data.cpu() if isinstance(data, Tensor) and _is_ours(data) else data, **options)


def dlpack_device(original: Callable[..., object], tensor: Tensor) -> object:
    return original(torch.empty(0, device="cpu") if _is_ours(tensor) else tensor)


def reduce(original: Callable[..., object], tensor: Tensor, protocol: int) -> object:
    if not _is_ours(tensor):
        # A subclass that wraps other tensors records its device itself.
        must_move = files.saves_for_cpu.get() and storage.is_xla(tensor)
        return original(tensor.detach().cpu() if must_move else tensor, protocol)
    torch.utils.hooks.warn_if_has_hooks(tensor)
    if storage.is_padded(tensor):
        tensor = exact.copy_through_host(tensor)
    return _torch_private.rebuild_recipe(tensor)


def deepcopy(original: Callable[..., Tensor], tensor: Tensor, memo: dict[int, object]) -> Tensor:
    is_new = id(tensor) not in memo
    result = original(tensor, memo)
    if is_new and _is_ours(tensor) and not (tensor.is_conj() or tensor.is_neg() or storage.is_padded(tensor)):
        memory = copy.deepcopy(tensor.untyped_storage(), memo)
        with torch.no_grad():
            result.set_(memory, tensor.storage_offset(), tensor.shape, tensor.stride())
    return result
