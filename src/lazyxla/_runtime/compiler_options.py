"""The options that XLA compiles with, by platform."""

from typing import Any

_BY_PLATFORM: dict[str, dict[str, Any]] = {
    "all": {
        # Otherwise XLA drops a round trip through a narrower float, which PyTorch performs.
        "xla_allow_excess_precision": False,
    },
    "cpu": {
        # The fast form drops NaN.
        "xla_cpu_enable_fast_min_max": False,
        # Do not add xla_cpu_prefer_vector_width=512. It gains a little, but jaxlib 0.10 then miscompiles atan2.
    },
}


def for_platform(name: str) -> dict[str, Any]:
    return _BY_PLATFORM["all"] | _BY_PLATFORM.get(name, {})
