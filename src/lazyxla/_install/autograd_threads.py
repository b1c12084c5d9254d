"""Keeps autograd from starting a thread for the device, whose backward passes run on the calling thread anyway.

Once it has started one, autograd refuses every backward pass in a forked process, even on CPU tensors. It counts the
devices only at its first pass, so that pass is made here, before the device is registered.
"""

import torch


def forgo() -> None:
    other = torch.accelerator.current_accelerator()
    if other is not None and torch.get_device_module(other).device_count():
        return  # It gets threads in any case, and counting it in C++ would start its driver.
    with torch.inference_mode(False), torch.enable_grad():
        torch.zeros((), device="cpu", requires_grad=True).backward()
    # For code that calls the engine directly, which would look for the device's thread.
    torch.autograd.set_multithreading_enabled(False)
