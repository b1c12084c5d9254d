"""Makes `xla` a PyTorch device. It starts no runtime."""

import atexit
import functools
import importlib
import os
import pkgutil

import torch

from lazyxla import _lowering, _torch_private
from lazyxla._backend import platform
from lazyxla._distributed import host as ranks
from lazyxla._engine import interrupts
from lazyxla._engine.engine import engine
from lazyxla._frontend import device_module, kernel_table, kernels, recorder, xla_keys
from lazyxla._frontend.kernels import autocast, recurrent, refusals, segments
from lazyxla._frontend.op_rules import AUTOCAST_KEY, DEVICE_KEY, OP_RULES
from lazyxla._frontend.sizes import cpu_operands, python_numbers, rules
from lazyxla._install import (
    autocast_dtype,
    autograd_threads,
    ending,
    guard,
    libraries,
    moved_modules,
    optimizer_hooks,
    patches,
    signals,
    xla_key_patches,  # noqa: F401
)
from lazyxla._lowering.registry import LOWERINGS
from lazyxla._staging import control_flow

# C++ keeps only pointers to them.
_guard, _hooks = guard.Guard(), guard.Hooks()


def _load_kernels() -> None:
    _lowering.load()
    for package in kernels, rules:
        for family in pkgutil.iter_modules(package.__path__):
            importlib.import_module(f"{package.__name__}.{family.name}")
    for module in recurrent, segments:
        module.define_ops(_own_ops())
    for name in LOWERINGS:
        recorder.declare_recording_kernels(name)
    autocast.declare_kernels()
    kernel_table.register_kernels(list(OP_RULES))
    kernel_table.library("_").fallback(torch.library.fallthrough_kernel, AUTOCAST_KEY)
    refusals.register_fallbacks()


@functools.cache
def _own_ops() -> torch.library.Library:
    return torch.library.Library("lazyxla", "FRAGMENT")


def install() -> None:
    taken = _torch_private.backend_name()
    if taken != "privateuseone":
        raise ImportError(f"lazyxla needs PyTorch's one slot for an outside device, but {taken!r} has taken it")
    autograd_threads.forgo()
    _torch_private.register_backend("xla", device_module, _hooks, _guard)
    kernel_table.library("_").fallback(_torch_private.hide_from_dynamo(xla_keys.kernel_or_fallback), DEVICE_KEY)
    _load_kernels()
    autocast_dtype.set_default_dtype()
    python_numbers.install()
    cpu_operands.install()
    control_flow.take_over_higher_order_ops()
    patches.apply()
    xla_keys.forward_all()
    libraries.apply()
    optimizer_hooks.end_steps_at_optimizers()
    signals.wrap_handlers()
    ending.watch()
    atexit.register(ranks.leave_at_exit)
    lock = platform.start_lock
    os.register_at_fork(before=lock.acquire, after_in_parent=lock.release, after_in_child=lock.release)
    os.register_at_fork(after_in_child=interrupts.release_after_fork)
    os.register_at_fork(after_in_child=engine.forget_the_parent)
    moved_modules.add_forwarders()
    engine.follow_debug_settings()
