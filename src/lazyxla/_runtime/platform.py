"""The XLA platform of this process, started on first use so that a process can still fork before then."""

import functools
import os
from dataclasses import dataclass
from typing import Any

import jax

from lazyxla import _settings

_COMPILER_OPTIONS: dict[str, dict[str, Any]] = {
    "all": {
        # Otherwise XLA drops a round trip through a narrower float, which PyTorch performs.
        "xla_allow_excess_precision": False,
    },
    "cpu": {
        # The fast form drops NaN.
        "xla_cpu_enable_fast_min_max": False,
    },
}


@dataclass(frozen=True)
class Platform:
    device: Any
    sharding: jax.sharding.Sharding
    compiler_options: dict[str, Any]
    pid: int


_started: Platform | None = None


@functools.cache
def name() -> str:
    """The platform as JAX names it. Starts nothing."""
    return _settings.device_type.get().lower()


def is_started() -> bool:
    return _started is not None


def is_forked() -> bool:
    """Whether the runtime was started in a parent process, whose threads this one lacks."""
    return _started is not None and _started.pid != os.getpid()


def current() -> Platform:
    global _started
    if _started is None:
        _started = _start()
    elif _started.pid != os.getpid():
        raise RuntimeError(
            "The xla device cannot be used in a process that was forked after its parent used it. "
            "Use the 'spawn' start method, or keep the child's tensors on the CPU."
        )
    return _started


def _start() -> Platform:
    try:
        device = jax.local_devices(backend=name())[0]
    except RuntimeError as error:
        plugin = {"cuda": "jax[cuda13]", "tpu": "jax[tpu]"}.get(name(), "jax")
        raise RuntimeError(
            f"PJRT_DEVICE={name().upper()}, but jax {jax.__version__} cannot start that platform: {error}\n"
            f"Install its plugin with: pip install '{plugin}=={jax.__version__}'"
        ) from None
    options = _COMPILER_OPTIONS["all"] | _COMPILER_OPTIONS.get(name(), {})
    return Platform(device, jax.sharding.SingleDeviceSharding(device), options, os.getpid())
