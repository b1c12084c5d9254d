"""PyTorch on the XLA compiler. Importing this package registers the lazy `xla` device."""

from lazyxla import amp, distributed, metrics
from lazyxla._api import (
    compile,
    device,
    fork_rng,
    get_matmul_precision,
    get_rng_state,
    manual_seed,
    memory_info,
    save,
    set_matmul_precision,
    set_rng_state,
    step,
    to_cpu,
    to_device,
)
from lazyxla._custom import register_lowering
from lazyxla._device import registration as _registration  # noqa: F401
from lazyxla._device.steps import after_step, sync, wait
from lazyxla._dynamic.sources import bounded, dynamic_shapes
from lazyxla._errors import CompileError, LoweringWarning
from lazyxla._runtime.disk_cache import initialize as initialize_cache
from lazyxla._version import __version__

__all__ = [
    "CompileError",
    "LoweringWarning",
    "__version__",
    "after_step",
    "amp",
    "bounded",
    "compile",
    "device",
    "distributed",
    "dynamic_shapes",
    "fork_rng",
    "get_matmul_precision",
    "get_rng_state",
    "initialize_cache",
    "manual_seed",
    "memory_info",
    "metrics",
    "register_lowering",
    "save",
    "set_matmul_precision",
    "set_rng_state",
    "step",
    "sync",
    "to_cpu",
    "to_device",
    "wait",
]
