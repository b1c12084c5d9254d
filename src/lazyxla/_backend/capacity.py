"""Whether there is room for a program, asked while a refusal still loses nothing."""

import mmap
from pathlib import Path

from lazyxla._backend import allocator, platform
from lazyxla._backend.devices import host_memory

_MAPS, _MOST_MAPS = Path("/proc/self/maps"), Path("/proc/sys/vm/max_map_count")


def is_out_of_memory(error: BaseException) -> bool:
    """Whether an error of XLA's says that memory ran out."""
    return "RESOURCE_EXHAUSTED" in str(error) or "Out of memory" in str(error)


def shortage(nbytes: int) -> str | None:
    """Why a run cannot allocate this much, if it cannot. What unfinished runs hold counts as taken."""
    target = platform.current()
    if not target.runs_programs:
        return None  # A preview goes on, and its report says what does not fit.
    if usage := target.device.memory_stats():
        free = usage.get("bytes_limit", nbytes + usage["bytes_in_use"]) - usage["bytes_in_use"]
    else:
        # The partitions of an SPMD program all take theirs from the host.
        nbytes, free = nbytes * len(target.devices), host_memory()
        if nbytes <= free and not _can_map(nbytes):
            allocator.release_freed_memory()
            if not _can_map(nbytes):
                return f"a program needs {nbytes / 2**30:,.2f} GiB, which the system refuses"
    return (
        f"a program needs {nbytes / 2**30:,.2f} GiB, and at most {free / 2**30:,.2f} are free"
        if nbytes > free
        else None
    )


def _can_map(nbytes: int) -> bool:
    """Meets the limits that `malloc` would, such as `ulimit -v`, and touches no page."""
    try:
        mmap.mmap(-1, nbytes, mmap.MAP_PRIVATE).close()
    except OSError:
        return False
    return True


def memory_maps() -> tuple[int, int] | None:
    """How many more memory maps Linux allows the process, and how many in all. Compiled code takes three a kernel."""
    try:
        limit = int(_MOST_MAPS.read_text())
        return limit - _MAPS.read_bytes().count(b"\n"), limit
    except OSError:
        return None
