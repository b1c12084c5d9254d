"""The patches of Accelerate, Transformers, Ignite and `kernels`. Each takes a module that has just been imported."""

import functools
import os
import sys
from collections.abc import Callable
from types import ModuleType
from typing import Any

import torch

from lazyxla._staging.capture import watching

#: The modules that call `is_torch_xla_available`, besides `accelerate.state`.
ASK_FOR_XLA = (
    "accelerate.accelerator",
    "accelerate.checkpointing",
    "accelerate.utils.modeling",
    "accelerate.utils.random",
    "transformers.integrations.integration_utils",
    "transformers.trainer",
    "transformers.trainer_pt_utils",
    "transformers.trainer_utils",
    "transformers.training_args",
)


def accept_the_device_type(module: ModuleType) -> None:
    """Once let through, `kernels` finds no kernel for `xla`, and keeps the model's own code."""
    if validate := vars(module).get("_validate_device_type"):
        vars(module)["_validate_device_type"] = lambda kind: None if kind == "xla" else validate(kind)


class _UnlessOnTheCpu:
    """`is_torch_xla_available`, but false while Accelerate's state, which Transformers shares, is for the CPU."""

    def __init__(self, is_available: Callable[..., bool]) -> None:
        self._is_available = is_available

    def __call__(self, *args: object, **kwargs: object) -> bool:
        state = getattr(sys.modules.get("accelerate.state"), "PartialState", None)
        return not getattr(state, "_shared_state", {}).get("_cpu") and self._is_available(*args, **kwargs)


def hide_xla_from_cpu_programs(module: ModuleType) -> None:
    """Only the module's own name is replaced, so a module imported later still gets what the device needs."""
    is_available = vars(module).get("is_torch_xla_available")
    if is_available and not isinstance(is_available, _UnlessOnTheCpu):
        vars(module)["is_torch_xla_available"] = _UnlessOnTheCpu(is_available)


def honour_a_request_for_the_cpu(module: ModuleType) -> None:
    """Notes `cpu=True` before Accelerate chooses its backend. That is also how `use_cpu=True` reaches Accelerate."""
    state = vars(module).get("PartialState")
    if state is None or not hasattr(state, "_prepare_backend"):
        return
    original = state._prepare_backend

    @functools.wraps(original)
    def prepare_backend(self: Any, cpu: bool = False, *args: object, **kwargs: object) -> object:
        by_variable = module.parse_flag_from_env("ACCELERATE_USE_CPU") or os.getenv("ACCELERATE_TORCH_DEVICE") == "cpu"
        self._cpu = cpu or by_variable
        # Here, as the module whose import brought lazyxla in may not have had the name yet.
        for name in sys.modules.keys() & {*ASK_FOR_XLA, "accelerate.state"}:
            hide_xla_from_cpu_programs(sys.modules[name])
        return original(self, self._cpu, *args, **kwargs)

    state._prepare_backend = prepare_backend


def announce_captures(module: ModuleType) -> None:
    if is_capturing := vars(module).get("is_cuda_stream_capturing"):
        vars(module)["is_cuda_stream_capturing"] = lambda: is_capturing() or _is_announced()


def _is_announced() -> bool:
    return not torch.compiler.is_compiling() and watching.is_announced()


def let_the_dispatcher_be_wrapped(module: ModuleType) -> None:
    dispatcher = vars(module).get("DataLoaderDispatcher")
    if dispatcher and not hasattr(dispatcher, "rng_types"):
        dispatcher.rng_types = None


def leave_ignite_on_the_cpu(_: ModuleType) -> None:
    """The module that defines Ignite's model imports lazyxla, so the hook is on a module that follows it."""
    if model := getattr(sys.modules.get("ignite.distributed.comp_models.xla"), "_XlaDistModel", None):
        model.create_from_context = staticmethod(lambda: None)
