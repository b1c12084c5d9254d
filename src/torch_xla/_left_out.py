"""The parts of PyTorch/XLA that lazyxla leaves out. Using such a part fails with what to use instead."""

import os
import sys
from collections.abc import Callable
from importlib.abc import Loader, MetaPathFinder
from importlib.machinery import ModuleSpec
from importlib.metadata import Distribution, DistributionFinder
from pathlib import Path
from types import ModuleType
from typing import NoReturn

_PALLAS = "pass a Pallas kernel to `xla_builder.call_jax`"
_EXPLAIN = "use `lazyxla.explain` and `debug.metrics`"
_EXPORT = "use `stablehlo`, which keeps dynamic dimensions and takes ops from `lazyxla.register_lowering`"
_RUNTIME = "use `torch_xla.runtime`"

#: Names below `torch_xla`.
MODULES = {
    name: advice
    for advice, names in {
        _PALLAS: "experimental.pallas_kernels",
        _EXPLAIN: "debug.frame_parser_util debug.metrics_compare_utils",
        "use `lazyxla.check_ops`": "debug.model_comparator",
        _EXPORT: """experimental.mark_pattern_utils experimental.quantized experimental.stablehlo_custom_call
            experimental.unbounded_dynamism_export experimental.xla_dynamic_reshape_ops experimental.xla_marker
            experimental.xla_mlir_debuginfo tf_saved_model_integration utils.stablehlo_test_utils""",
        _RUNTIME: "experimental.pjrt",
        "install the platform's JAX plugin, and set `PJRT_DEVICE`": "experimental.plugins",
        "use `lazyxla.register_lowering` or `xla_builder.call_jax`": "core.xla_op_registry",
        "use `torch_xla.launch`": "distributed.data_parallel",
        "use `xm.add_step_closure`": "utils.closures",
        "use the standard library or PyTorch": """experimental.deprecation experimental.pytreeify
            utils.checkpoint_tagger utils.keyd_queue""",
    }.items()
    for name in names.split()
}

#: Modules whose public names are all in the package above, for which they are another name.
ALIASES = (
    "amp.autocast_mode",
    "distributed.fsdp.consolidate_sharded_ckpts",
    "distributed.fsdp.state_dict_utils",
    "distributed.fsdp.utils",
    "distributed.fsdp.xla_flatten_params_wrapper",
    "distributed.fsdp.xla_fully_sharded_data_parallel",
    "distributed.spmd.api",
    "distributed.spmd.xla_sharded_tensor",
    "distributed.spmd.xla_sharding",
    "experimental.distributed_checkpoint.manager",
    "experimental.distributed_checkpoint.planners",
    "experimental.distributed_checkpoint.util",
    "experimental.eager",
    "torch_xla",
    "version",
)

#: For these modules, what to say of a name that they lack.
ATTRIBUTES = {
    "torch_xla._XLAC": "use the public functions of `torch_xla` and `lazyxla`, since this is not PyTorch/XLA's binary",
    "torch_xla._internal.tpu": _RUNTIME,
    "torch_xla.core.xla_builder": "write the computation in JAX, and pass it to `call_jax`",
    "torch_xla.core.xla_model": "use `torch_xla.runtime` for ordinals and sizes",
    "torch_xla.experimental.custom_kernel": _PALLAS,
    "torch_xla.experimental.tpu": _RUNTIME,
    "torch_xla.distributed.spmd": "use `mark_sharding` or `enable_manual_sharding`",
}


def attributes_of(module: str) -> Callable[[str], NoReturn]:
    """A `__getattr__` for the module."""

    def missing(name: str) -> NoReturn:
        raise AttributeError(f"lazyxla's {module} has no {name!r}. Instead, {ATTRIBUTES[module]}.")

    return missing


class _Record(Distribution):
    def read_text(self, filename: str) -> str | None:
        return "Metadata-Version: 2.1\nName: torch_xla\nVersion: 2.9.0+lazyxla\n" if filename == "METADATA" else None

    def locate_file(self, path: str | os.PathLike[str]) -> Path:
        return Path(__file__).parent.parent / path


class _Finder(MetaPathFinder, Loader):
    """Imports the names in `ALIASES`, and refuses those in `MODULES`. None of them has a file."""

    def find_spec(self, name: str, path: object, target: object = None) -> ModuleSpec | None:
        root, _, rest = name.partition(".")
        return ModuleSpec(name, self) if root == "torch_xla" and (rest in MODULES or rest in ALIASES) else None

    def find_distributions(self, context: DistributionFinder.Context) -> list[Distribution]:
        """`uv sync` removes the installed record, since no lock file has it. Lightning then still finds this one."""
        is_asked_for = context.name in ("torch_xla", "torch-xla") and context.path is sys.path
        return [_Record()] if is_asked_for else []

    def exec_module(self, module: ModuleType) -> None:
        name = module.__name__
        if advice := MODULES.get(name.partition(".")[2]):
            raise ModuleNotFoundError(f"lazyxla leaves out {name}. Instead, {advice}.")
        parent = sys.modules[name.rpartition(".")[0]]
        names = (*parent.__all__, "__all__", "__version__")
        vars(module).update({key: value for key, value in vars(parent).items() if key in names})


sys.meta_path.append(_Finder())
