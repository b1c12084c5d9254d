"""Makes `xla` a PyTorch device. Importing this module does it, and starts no runtime."""

import importlib
import pkgutil

from lazyxla import _lowering, _torch_private
from lazyxla._frontend import device_module, kernel_table, kernels, schemas, steps, xla_keys
from lazyxla._frontend.kernels import autocast
from lazyxla._frontend.recorder import recording_kernel
from lazyxla._install import autograd_threads, ending, guard, libraries, patches, signals
from lazyxla._lowering.registry import OP_RULES

# C++ keeps only pointers to them.
_guard, _hooks = guard.Guard(), guard.Hooks()


def register_lowering(name: str) -> None:
    """Makes the device record the op of this lowering, and its in-place and `out=` forms."""
    if not _torch_private.is_op(name):
        return  # One of the engine's own, or an op that this version of PyTorch lacks.
    if name not in kernel_table.REGISTERED and schemas.decomposes_above_autograd(name):
        raise ValueError(f"{name} is CompositeImplicit, and a lowering would cost it its gradient")
    derived = schemas.other_forms(_torch_private.schema(_torch_private.find_op(name)))
    for form in [name, *(form for form in derived if form not in OP_RULES)]:
        if form not in kernel_table.REGISTERED and not schemas.decomposes_above_autograd(form):
            kernel_table.register(form, recording_kernel(form, name))


def _register() -> None:
    taken = _torch_private.backend_name()
    if taken != "privateuseone":
        raise ImportError(f"lazyxla needs PyTorch's one slot for an outside device, but {taken!r} has taken it")
    autograd_threads.forgo()
    _torch_private.register_backend("xla", device_module, _hooks, _guard)
    kernel_table.library("_").fallback(
        _torch_private.hide_from_dynamo(xla_keys.kernel_or_fallback), kernel_table.DEVICE_KEY
    )
    _lowering.load()
    for family in pkgutil.iter_modules(kernels.__path__):
        importlib.import_module(f"{kernels.__name__}.{family.name}")
    for name in OP_RULES:
        register_lowering(name)
    autocast.register()
    patches.apply()
    xla_keys.forward_all()
    libraries.apply()
    steps.end_steps_at_optimizers()
    signals.wrap_handlers()
    ending.watch()


_register()
