"""The device needs no pinned memory, since transfers copy. But PyTorch's own code acts on what `is_pinned` says."""

import weakref

import torch
import torch.distributed as dist
from torch import Tensor, UntypedStorage

from lazyxla import _torch_private
from lazyxla._frontend.kernel_table import declare

_pinned: weakref.WeakSet[UntypedStorage] = weakref.WeakSet()
_is_really_pinned = _torch_private.registered_kernel(torch.ops.aten.is_pinned.default, "CompositeExplicitAutograd")


def pinned_copy(x: Tensor, device: torch.device | None = None) -> Tensor:
    """The copy must pass for pinned. FSDP would pin it again, and then gather the copy that no optimizer updates."""
    copy = x.clone()
    _pinned.add(copy.untyped_storage())
    return copy


def _is_ddps_map_of_used_parameters(x: Tensor) -> bool:
    """DDP's C++ makes this row with a pinned factory, which leaves no trace, and then asserts that it is pinned."""
    return (x.dtype, x.dim()) == (torch.int32, 1) and _torch_private.is_in_backward() and dist.is_initialized()


def is_pinned(x: Tensor, device: torch.device | None = None) -> bool:
    return x.untyped_storage() in _pinned or _is_ddps_map_of_used_parameters(x) or _is_really_pinned(x, device)


declare("is_pinned", is_pinned, "CPU")
declare("_pin_memory", pinned_copy, "CPU")
