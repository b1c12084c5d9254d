"""Makes bfloat16 the dtype of `torch.autocast("xla")` on every thread, and has `autocast("cuda")` cover a GPU."""

import functools
import threading
from collections.abc import Callable
from typing import Any

import torch

from lazyxla import _torch_private
from lazyxla._backend import platform
from lazyxla._install.change import Wrap


class _ThreadState(threading.local):
    has_default_dtype = False


_thread = _ThreadState()


def set_default_dtype() -> None:
    """Only once for each thread, so that the dtype of an enclosing region is kept."""
    if not _thread.has_default_dtype:
        _thread.has_default_dtype = True
        torch.set_autocast_dtype("xla", torch.bfloat16)


def start_thread(original: Callable[..., None], thread: threading.Thread) -> None:
    set_default_dtype()
    original(thread)


def make_region(original: Callable[..., None], region: Any, device_type: str, *args: Any, **kwargs: Any) -> None:
    if device_type == "xla" and not torch.compiler.is_compiling():
        set_default_dtype()  # For threads that are older than the import, or that `threading` did not start.
    elif device_type == "cuda" and not torch.compiler.is_dynamo_compiling() and platform.expected() == "cuda":
        return _make_cuda_region(original, region, *args, **kwargs)
    original(region, device_type, *args, **kwargs)


def _make_cuda_region(
    original: Callable[..., None],
    region: Any,
    dtype: torch.dtype | None = None,
    enabled: bool = True,
    cache_enabled: bool | None = None,
) -> None:
    """Accelerate asks for mixed precision in this way when the xla device is a GPU."""
    enter_both_regions()
    # If it has no CUDA itself, PyTorch would refuse the region or disable it. `custom_bwd` goes by its state.
    original(region, "cuda", dtype, enabled and torch.cuda.is_available(), cache_enabled)
    region._enabled = enabled
    region.for_xla = torch.autocast("xla", region.fast_dtype, enabled, cache_enabled)


@functools.cache
def enter_both_regions() -> None:
    """Patches the regions only when the first one needs it, since Dynamo would trace the patch."""

    def enter(original: Callable[[object], object], region: object) -> object:
        entered = original(region)
        if inner := vars(region).get("for_xla"):
            original(inner)
        return entered

    def leave(original: Callable[..., object], region: object, *error: object) -> object:
        if inner := vars(region).get("for_xla"):
            original(inner, *error)
        return original(region, *error)

    def cast_inputs(original: Callable[..., object], value: object, device_type: str, dtype: torch.dtype) -> object:
        """For `custom_fwd`."""
        is_ours = device_type == "cuda" and isinstance(value, torch.Tensor) and value.device.type == "xla"
        return original(value, "xla" if is_ours else device_type, dtype)

    Wrap(cast_inputs, _torch_private.AUTOCAST_INPUTS)()
    Wrap(enter, "torch.autocast.__enter__")()
    Wrap(leave, "torch.autocast.__exit__")()
