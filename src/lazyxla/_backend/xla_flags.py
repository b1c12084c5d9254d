"""The options that XLA compiles with, by platform."""

import math
import re
from collections.abc import Mapping

import jax

from lazyxla._lowering.options import XlaFlags

Flags = dict[str, str | int | float | bool]

_BY_PLATFORM: dict[str, Flags] = {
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
    },
    "cuda": {
        # It waits for peers to compile the same module, and our ranks' modules differ.
        "xla_gpu_shard_autotuning": False,
    },
}


#: A loop over fewer elements than this ends in about the time that waking a second thread takes.
_LEAST_FOR_TWO_THREADS = 1 << 15
_DIMENSIONS = re.compile(r"tensor<((?:\d+x)+)")


def for_program(platform: str, program: jax.stages.Lowered) -> Flags:
    """What one program adds to its platform's options."""
    if platform != "cpu":
        return {}
    text = program.as_text()
    sizes = (math.prod(map(int, shape.split("x")[:-1])) for shape in set(_DIMENSIONS.findall(text)))
    if max(sizes, default=0) < _LEAST_FOR_TWO_THREADS:
        # XLA:CPU splits a loop among threads by its ratio of arithmetic to bytes, even one of 4,096 elements. A GELU's
        # gradient of that size then takes seven times as long.
        flags: Flags = {"xla_disable_hlo_passes": "cpu-parallel-task-assigner"}
    else:
        flags = {}
    # With 512-bit vectors jaxlib 0.10 miscompiles `atan2(y, 1)`, which complex powers have inside them too.
    if "atan" not in text and "complex<" not in text:
        flags["xla_cpu_prefer_vector_width"] = 512
    return flags


def from_user(flags: Mapping[str, str | int | float | bool] | None) -> XlaFlags:
    """The user's options as a part of `CompileOptions`. PyTorch/XLA's users write booleans as text."""
    booleans = {"true": True, "false": False}
    items = (flags or {}).items()
    return tuple(sorted((name, booleans.get(x.lower(), x) if isinstance(x, str) else x) for name, x in items))


def for_platform(name: str) -> Flags:
    return _BY_PLATFORM["all"] | _BY_PLATFORM.get(name, {})
