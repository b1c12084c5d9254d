"""Makes bfloat16 the dtype of `torch.autocast("xla")` on every thread."""

import threading
from collections.abc import Callable
from typing import Any

import torch

from lazyxla._install.patching import patch


class _ThreadState(threading.local):
    has_default_dtype = False


_thread = _ThreadState()


def set_default_dtype() -> None:
    """PyTorch keeps the dtype for each thread, and starts every one at float16 for a device from outside."""
    if not _thread.has_default_dtype:
        _thread.has_default_dtype = True
        torch.set_autocast_dtype("xla", torch.bfloat16)


@patch((threading.Thread, "_bootstrap_inner"))
def _start_thread(original: Callable[..., None], thread: threading.Thread) -> None:
    set_default_dtype()
    original(thread)


@patch((torch.autocast, "__init__"))
def _make_region(original: Callable[..., None], region: object, device_type: str, *args: Any, **kwargs: Any) -> None:
    """For threads that are older than the import, or that `threading` did not start."""
    if device_type == "xla" and not torch.compiler.is_compiling():
        set_default_dtype()
    original(region, device_type, *args, **kwargs)
