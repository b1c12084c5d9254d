"""Fails a test that leaves a setting of the process changed, which would make later tests depend on their order."""

import gc
import os
import signal
import sys

import pytest
import torch
from torch.overrides import _get_current_function_mode_stack
from torch.utils._python_dispatch import _get_current_dispatch_mode_stack

import lazyxla
from lazyxla import _settings
from lazyxla._engine.engine import engine


def settings():
    variables = ["XLA_FLAGS", *(setting.variable for setting in _settings.SETTINGS)]
    return {
        "default dtype": torch.get_default_dtype(),
        "default device": torch.get_default_device(),
        "grad mode": (torch.is_grad_enabled(), torch.is_inference_mode_enabled(), torch.is_anomaly_enabled()),
        "autocast": [(torch.is_autocast_enabled(kind), torch.get_autocast_dtype(kind)) for kind in ("cpu", "xla")],
        "deterministic algorithms": torch.are_deterministic_algorithms_enabled(),
        "torch's threads": torch.get_num_threads(),
        "torch's modes": _get_current_function_mode_stack() + _get_current_dispatch_mode_stack(),
        "process group": torch.distributed.is_initialized(),
        "eager mode": lazyxla.is_eager_mode(),
        "matmul precision": vars(engine.precision).copy(),
        "global mesh": lazyxla.spmd.get_global_mesh(),
        "signal handlers": [signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM, signal.SIGUSR1)],
        "garbage collector": gc.isenabled(),
        "recursion limit": sys.getrecursionlimit(),
        "working folder": os.getcwd(),
    } | {name: os.environ.get(name) for name in variables}


# A plugin's fixture is set up before those of the test and its conftest, so the check follows their clean-up.
@pytest.fixture(autouse=True)
def check_for_leaks():
    before = settings()
    yield
    changes = [f"{name}: {before[name]} -> {value}" for name, value in settings().items() if value != before[name]]
    assert not changes, f"The test left these changed: {'; '.join(changes)}"
