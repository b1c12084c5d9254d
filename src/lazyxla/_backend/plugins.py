"""Which of JAX's plugins has a device on this machine, and how each is to start."""

import ctypes.util
import functools
import os

import jax

from lazyxla import _jax_private, _requirements

#: The share of a GPU's memory that XLA may grow to. The rest is for the libraries' own buffers.
_MOST_GPU_MEMORY = "0.95"
_MEMORY_FRACTION = ("XLA_CLIENT_MEM_FRACTION", "XLA_PYTHON_CLIENT_MEM_FRACTION")


def attached() -> str | None:
    """The accelerator that has both its hardware and its plugin here, unless the user hides it. Starts nothing."""
    allowed = os.environ.get("JAX_PLATFORMS") or "tpu,cuda"
    has_hidden_gpus = os.environ.get("CUDA_VISIBLE_DEVICES", "0").strip() in ("", "-1")
    usable = (name for name in _installed_and_plugged_in() if name in allowed.replace("gpu", "cuda"))
    return next((name for name in usable if not (name == "cuda" and has_hidden_gpus)), None)


@functools.cache
def _installed_and_plugged_in() -> list[str]:
    has_hardware = {"tpu": _jax_private.count_tpu_chips, "cuda": _has_gpu_and_driver}
    return [name for name, is_there in has_hardware.items() if not _requirements.plugin_problem(name) and is_there()]


def _has_gpu_and_driver() -> bool:
    """JAX looks only for a device file, which WSL has for a GPU of any make."""
    return _jax_private.has_nvidia_gpu() and ctypes.util.find_library("cuda") is not None


def prepare(name: str) -> None:
    """Call this before JAX starts its backends. What the user has set for JAX stays."""
    if name == "cpu" and not os.environ.get("JAX_PLATFORMS") and not _jax_private.backends_have_started():
        # JAX would start every plugin, which takes a TPU or most of a GPU, and can crash where there is no driver.
        # On a TPU host, JAX sets this option itself.
        if jax.config.values["jax_platforms"] in (None, "", "tpu,cpu"):
            jax.config.update("jax_platforms", "cpu")
    elif name == "cuda":
        # JAX would take three quarters of the memory at once, and leave too little for `torch.cuda`.
        os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
        is_growing = os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"].lower() in ("false", "0")
        if is_growing and not any(map(os.environ.get, _MEMORY_FRACTION)):
            os.environ[_MEMORY_FRACTION[-1]] = _MOST_GPU_MEMORY
