"""What Lightning asks about TPUs. It has one name, "tpu", for every XLA device, so the answers cover each platform."""

import re

from lazyxla._backend import platform
from lazyxla._distributed import launch
from lazyxla._engine.engine import engine
from torch_xla import _left_out

__getattr__ = _left_out.attributes_of(__name__)


def num_available_devices() -> int:
    """How many processes `spawn` would start. Starts no runtime.

    It is 0 if no platform is asked for and no accelerator is attached, so that a library keeps its choice of the CPU.
    """
    if not platform.is_asked_for():
        return 0
    try:
        return launch.local_device_count()
    except RuntimeError:
        # The platform cannot start, which its first use will say. Programs for the CPU ask too, and must not fail.
        return 1


def get_tpu_env() -> dict[str, str]:
    """The `TYPE` of the device as a TPU's metadata spells it, such as "V4" or "V5LITEPOD". Starts the runtime."""
    kind = engine.start().chip.kind
    return {"TYPE": kind.removeprefix("TPU ").replace(" lite", "litepod").upper()}


def version() -> int:
    """The generation of the TPU, such as 4. Starts the runtime, and raises `OSError` on another platform."""
    if platform.expected() != "tpu":
        raise OSError(f"There is no TPU: PJRT_DEVICE is {platform.expected().upper()}")
    return int(re.findall(r"\d+", engine.start().chip.kind)[0])
