"""What this machine's processor can do, where that decides which form of a lowering is the fastest."""

import functools
from pathlib import Path

#: As Linux names them, on x86 and on Arm.
_BFLOAT16_FEATURES = {"avx512_bf16", "amx_bf16", "bf16"}


@functools.cache
def multiplies_bfloat16() -> bool:
    """Whether the processor has instructions for sums of bfloat16 products."""
    try:
        return not _BFLOAT16_FEATURES.isdisjoint(Path("/proc/cpuinfo").read_text().split())
    except OSError:
        return False
