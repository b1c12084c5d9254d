"""Keeps backward passes on the calling thread, so that autograd never starts a thread for the device."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from lazyxla._engine.engine import engine
from lazyxla._frontend import backward
from lazyxla._install import guard

_ONE_ACCELERATOR = (
    "PyTorch's autograd serves one kind of accelerator in a process, and after `import lazyxla` that is xla. "
    "Detach CUDA tensors, or compute their gradients in another process."
)


def make_first_pass() -> None:
    """Autograd counts the devices only at its first pass, so this must run before the device is registered."""
    other = torch.accelerator.current_accelerator()
    if other is not None and torch.get_device_module(other).device_count():
        return  # That device gets threads in any case, and counting it in C++ would start its driver.
    with torch.inference_mode(False), torch.enable_grad():
        torch.zeros((), device="cpu", requires_grad=True).backward()
    # For code that calls the engine directly, which would look for the device's thread.
    torch.autograd.set_multithreading_enabled(False)


def run(
    original: Callable[..., object],
    roots: Sequence[object],
    seeds: Sequence[Tensor | None],
    *args: object,
    **kwargs: object,
) -> object:
    engine.cut_policy.note_backward()
    seeds = backward.prepare(roots, seeds)
    try:
        with torch.autograd.set_multithreading_enabled(False):
            return original(roots, seeds, *args, **kwargs)
    except (SystemError, RuntimeError) as failure:
        error = guard.take_error()
        if error is None:
            if "opt_ready_stream && opt_parent_stream" in str(failure):
                failure.add_note(_ONE_ACCELERATOR)
            raise
    raise error
