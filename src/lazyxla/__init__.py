"""PyTorch on the XLA compiler. Importing it registers the lazy `xla` device, through `_install/table/`."""

from lazyxla import _requirements

# Before anything imports torch or JAX, whose own errors would not name the cause.
_requirements.check()
_requirements.import_libraries()

from lazyxla import amp, distributed, export, kernels, metrics, profiler, spmd
from lazyxla._api import (
    compile,
    device,
    fork_rng,
    get_matmul_precision,
    get_rng_state,
    manual_seed,
    memory_info,
    save,
    set_compile_options,
    set_matmul_precision,
    set_rng_state,
    step,
    to_cpu,
    to_device,
)
from lazyxla._backend.disk_cache import initialize as initialize_cache
from lazyxla._custom import register_lowering
from lazyxla._errors import CaptureError, CompileError, ExportError, LoweringWarning, MismatchError, RecompileWarning
from lazyxla._explain import explain
from lazyxla._frontend.checking import check_ops
from lazyxla._frontend.eager import eager_mode
from lazyxla._frontend.eager import is_on as is_eager_mode
from lazyxla._frontend.sizes.barrier import optimization_barrier_
from lazyxla._frontend.sizes.selections import dynamic_shapes
from lazyxla._frontend.sizes.uploads import bounded
from lazyxla._frontend.steps import after_step, sync, wait
from lazyxla._install import table as _table
from lazyxla._staging.capture.function import capture
from lazyxla._staging.control_flow import assume_pure, scan, while_loop
from lazyxla._staging.interop import call_jax, from_jax, to_jax
from lazyxla._staging.layers import scan_layers
from lazyxla._version import __version__

__all__ = [
    "CaptureError",
    "CompileError",
    "ExportError",
    "LoweringWarning",
    "MismatchError",
    "RecompileWarning",
    "__version__",
    "after_step",
    "amp",
    "assume_pure",
    "bounded",
    "call_jax",
    "capture",
    "check_ops",
    "compile",
    "device",
    "distributed",
    "dynamic_shapes",
    "eager_mode",
    "explain",
    "export",
    "fork_rng",
    "from_jax",
    "get_matmul_precision",
    "get_rng_state",
    "initialize_cache",
    "is_eager_mode",
    "kernels",
    "manual_seed",
    "memory_info",
    "metrics",
    "optimization_barrier_",
    "profiler",
    "register_lowering",
    "save",
    "scan",
    "scan_layers",
    "set_compile_options",
    "set_matmul_precision",
    "set_rng_state",
    "spmd",
    "step",
    "sync",
    "to_cpu",
    "to_device",
    "to_jax",
    "wait",
    "while_loop",
]

_table.install()
