"""Makes `xla` a PyTorch device. Importing this module does it, and starts no runtime."""

import importlib
import pkgutil

from lazyxla import _lowering, _torch_private
from lazyxla._device import (
    autocast,
    autograd_threads,
    ending,
    guard,
    kernels,
    libraries,
    module,
    patches,
    rewrites,
    schemas,
    signals,
    steps,
    xla_keys,
)
from lazyxla._device.recorder import recording_kernel
from lazyxla._lowering.registry import LOWERINGS

# C++ keeps only pointers to them.
_guard, _hooks = guard.Guard(), guard.Hooks()


def register_lowering(name: str) -> None:
    """Makes the device record the op of this lowering, and its in-place and `out=` forms."""
    if not _torch_private.is_op(name):
        return  # One of the engine's own, or an op that this version of PyTorch lacks.
    if name not in kernels.REGISTERED and schemas.decomposes_above_autograd(name):
        raise ValueError(f"{name} is CompositeImplicit, and a lowering would cost it its gradient")
    derived = schemas.other_forms(_torch_private.schema(_torch_private.find_op(name)))
    for form in [name, *(form for form in derived if form not in LOWERINGS)]:
        if form not in kernels.REGISTERED and not schemas.decomposes_above_autograd(form):
            kernels.register(form, recording_kernel(form, name))


def _register() -> None:
    taken = _torch_private.backend_name()
    if taken != "privateuseone":
        raise ImportError(f"lazyxla needs PyTorch's one slot for an outside device, but {taken!r} has taken it")
    autograd_threads.forgo()
    _torch_private.register_backend("xla", module, _hooks, _guard)
    kernels.library("_").fallback(_torch_private.hide_from_dynamo(xla_keys.kernel_or_fallback), kernels.DEVICE_KEY)
    _lowering.load()
    for family in pkgutil.iter_modules(rewrites.__path__):
        importlib.import_module(f"{rewrites.__name__}.{family.name}")
    for name in LOWERINGS:
        register_lowering(name)
    autocast.register()
    patches.apply()
    xla_keys.forward_all()
    libraries.apply()
    steps.end_steps_at_optimizers()
    signals.wrap_handlers()
    ending.watch()


_register()
