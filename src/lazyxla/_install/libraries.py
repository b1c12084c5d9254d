"""Every patch of another library, each with its reason. A patch is made when its library is imported."""

import functools
import os
import sys
from collections.abc import Callable
from types import ModuleType
from typing import Any

from lazyxla._install import import_hooks

#: These take PyTorch/XLA's paths whenever `torch_xla` can be imported, even in a program that has asked for the CPU.
_ASK_FOR_XLA = (
    "accelerate.accelerator",
    "accelerate.checkpointing",
    "accelerate.state",
    "accelerate.utils.modeling",
    "accelerate.utils.random",
    "transformers.integrations.integration_utils",
    "transformers.trainer",
    "transformers.trainer_pt_utils",
    "transformers.trainer_utils",
    "transformers.training_args",
)


def _accept_the_device_type(module: ModuleType) -> None:
    """Transformers passes a pretrained model to `kernels` in `train()` and `eval()`, which refuses an unknown type.

    Let through, it finds no kernel for `xla` and keeps the model's own code.
    """
    if validate := vars(module).get("_validate_device_type"):
        vars(module)["_validate_device_type"] = lambda kind: None if kind == "xla" else validate(kind)


class _UnlessOnTheCpu:
    """`is_torch_xla_available`, but false while Accelerate's state, which Transformers shares, is for the CPU."""

    def __init__(self, is_available: Callable[..., bool]) -> None:
        self._is_available = is_available

    def __call__(self, *args: Any, **kwargs: Any) -> bool:
        state = getattr(sys.modules.get("accelerate.state"), "PartialState", None)
        return not getattr(state, "_shared_state", {}).get("_cpu") and self._is_available(*args, **kwargs)


def _hide_xla_from_cpu_programs(module: ModuleType) -> None:
    """Only the module's own name is replaced, so one that is imported later still imports what the device needs."""
    is_available = vars(module).get("is_torch_xla_available")
    if is_available and not isinstance(is_available, _UnlessOnTheCpu):
        vars(module)["is_torch_xla_available"] = _UnlessOnTheCpu(is_available)


def _honour_a_request_for_the_cpu(module: ModuleType) -> None:
    """Accelerate chooses XLA before it looks at `cpu=True`, which is also how `use_cpu=True` reaches it."""
    state = vars(module).get("PartialState")
    if state is None or not hasattr(state, "_prepare_backend"):
        return
    original = state._prepare_backend

    @functools.wraps(original)
    def prepare_backend(self: Any, cpu: bool = False, *args: Any, **kwargs: Any) -> Any:
        by_variable = module.parse_flag_from_env("ACCELERATE_USE_CPU") or os.getenv("ACCELERATE_TORCH_DEVICE") == "cpu"
        self._cpu = cpu or by_variable
        # Here, as the module whose import brought lazyxla in may not have had the name yet.
        for name in sys.modules.keys() & _ASK_FOR_XLA:
            _hide_xla_from_cpu_programs(sys.modules[name])
        return original(self, self._cpu, *args, **kwargs)

    state._prepare_backend = prepare_backend


def _let_the_dispatcher_be_wrapped(module: ModuleType) -> None:
    """Accelerate's wrapper for XLA reads `rng_types`, which its loader for iterable data sets lacks."""
    dispatcher = vars(module).get("DataLoaderDispatcher")
    if dispatcher and not hasattr(dispatcher, "rng_types"):
        dispatcher.rng_types = None


def _leave_ignite_on_the_cpu(_: ModuleType) -> None:
    """Ignite takes any process that can import `torch_xla` for a TPU's rank, at its first question about ranks."""
    if model := getattr(sys.modules.get("ignite.distributed.comp_models.xla"), "_XlaDistModel", None):
        model.create_from_context = staticmethod(lambda: None)


def apply() -> None:
    hooks = dict.fromkeys(_ASK_FOR_XLA, _hide_xla_from_cpu_programs) | {
        "accelerate.data_loader": _let_the_dispatcher_be_wrapped,
        "accelerate.state": _honour_a_request_for_the_cpu,
        # The module that defines Ignite's model imports lazyxla, and this one follows it.
        "ignite.distributed.launcher": _leave_ignite_on_the_cpu,
        "kernels._internals.layer.kernelize": _accept_the_device_type,
        "kernels.layer.kernelize": _accept_the_device_type,
    }
    import_hooks.install(hooks)
