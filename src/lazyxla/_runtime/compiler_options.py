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
        # The default list also has convolutions, which Eigen does faster. Do not add DOT or ELTWISE: they give
        # YNNPACK more elementwise ops, and its `maximum` drops NaN.
        "xla_cpu_experimental_ynn_fusion_type": "LIBRARY_FUSION_TYPE_INDIVIDUAL_DOT,LIBRARY_FUSION_TYPE_REDUCE",
        # The default order starts every kernel as early as it can, so results lie longer and leave the cache.
        "xla_cpu_scheduler_type": "CPU_SCHEDULER_TYPE_MEMORY_OPTIMIZED",
        # Do not add xla_cpu_prefer_vector_width=512. It gains a little, but jaxlib 0.10 then miscompiles atan2.
    },
}


def for_platform(name: str) -> dict[str, Any]:
    return _BY_PLATFORM["all"] | _BY_PLATFORM.get(name, {})
