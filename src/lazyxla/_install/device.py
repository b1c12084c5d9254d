"""Makes `xla` a PyTorch device, with its kernels. It starts no runtime."""

import importlib
import pkgutil
import sys
from collections.abc import Callable

import torch

from lazyxla import _lowering, _torch_private
from lazyxla._frontend import device_module, kernel_table, kernels, recorder, xla_keys
from lazyxla._frontend.kernels import autocast, own_attention, recurrent, segments
from lazyxla._frontend.op_rules import AUTOCAST_KEY, DEVICE_KEY, OP_RULES
from lazyxla._frontend.sizes import memory  # noqa: F401
from lazyxla._frontend.sizes.sym_node import SizeNode
from lazyxla._frontend.sparse import gradients, invariants, products, sums, table  # noqa: F401
from lazyxla._install import guard
from lazyxla._lowering.registry import LOWERINGS

#: What must live as long as the process. C++ keeps only pointers, and a library's ops end with the library.
_kept_alive: list[object] = []
#: The functions of `torch.accelerator` that have another name in a device's module.
_NAMES_IN_CUDA = {"get_memory_info": "mem_get_info", "empty_host_cache": "empty_cache"}


def require_free_slot() -> None:
    taken = _torch_private.backend_name()
    if taken != "privateuseone":
        raise ImportError(f"lazyxla needs PyTorch's one slot for an outside device, but {taken!r} has taken it")


def register() -> None:
    hooks, device_guard = guard.Hooks(), guard.Guard()
    _kept_alive.extend((hooks, device_guard))
    _torch_private.register_backend("xla", device_module, hooks, device_guard)


def define_own_ops() -> None:
    library = torch.library.Library("lazyxla", "FRAGMENT")
    _kept_alive.append(library)
    own_attention.define_ops(library)
    recurrent.define_ops(library)
    segments.define_ops(library)


def register_kernels() -> None:
    """Imports every family of lowerings, kernels and padding rules, and hands the kernels to the dispatcher."""
    _lowering.load()
    for family in pkgutil.iter_modules(kernels.__path__):
        importlib.import_module(f"{kernels.__name__}.{family.name}")
    for name in LOWERINGS:
        recorder.declare_recording_kernels(name)
    autocast.declare_kernels()
    table.declare_the_rest()
    kernel_table.register_kernels(list(OP_RULES))
    kernel_table.library("_").fallback(_torch_private.hide_from_dynamo(xla_keys.kernel_or_fallback), DEVICE_KEY)
    kernel_table.library("_").fallback(torch.library.fallthrough_kernel, AUTOCAST_KEY)


def ask_device_module(original: Callable[..., object], *args: object) -> object:
    """Answers `torch.accelerator.synchronize()` with `torch.xla.synchronize()`, and likewise for other names."""
    return getattr(device_module, _NAMES_IN_CUDA.get(original.__name__, original.__name__))(*args)


def hide_from_dynamo() -> None:
    """Hides the public functions, but for those that only give a constant, and the methods of a dynamic size."""
    public = [vars(sys.modules[f"lazyxla{suffix}"]) for suffix in ("", ".distributed", ".kernels", ".metrics", ".spmd")]
    _torch_private.hide_all_from_dynamo(*public, but=("device", "rank", "local_rank", "world_size"))
    _torch_private.hide_all_from_dynamo(vars(SizeNode))
