"""Makes bfloat16 the dtype of `torch.autocast("xla")` on every thread."""

import threading
from collections.abc import Callable

import torch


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


def make_region(
    original: Callable[..., None], region: object, device_type: str, *args: object, **kwargs: object
) -> None:
    """For threads that are older than the import, or that `threading` did not start."""
    if device_type == "xla" and not torch.compiler.is_compiling():
        set_default_dtype()
    original(region, device_type, *args, **kwargs)
