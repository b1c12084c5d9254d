"""Keeps glibc from handing each step's buffers back to the kernel, which then has to zero them again."""

import ctypes
import os
import platform

from lazyxla import _settings

_TRIM_THRESHOLD, _MMAP_MAX, _ARENA_MAX = -1, -4, -8
_MOST_KEPT = 1 << 30
_NOTABLE_GROWTH = 16 << 20

#: The C library, once it has been told to keep memory.
_libc: ctypes.CDLL | None = None
_heap_end = 0


def keep_freed_memory() -> None:
    """For the CPU platform, whose buffers come from `malloc`. The user's own tuning of it takes precedence."""
    is_tuned = any(name.startswith("MALLOC_") for name in os.environ) or "malloc" in os.environ.get(
        "GLIBC_TUNABLES", ""
    )
    if platform.libc_ver()[0] != "glibc" or is_tuned or not _settings.keep_freed_memory.get():
        return
    global _libc
    _libc = ctypes.CDLL(None)
    _libc.sbrk.restype = ctypes.c_void_p
    mallopt = _libc.mallopt
    # Only the main arena can hold blocks over 64 MiB without mapping each one.
    mallopt(_ARENA_MAX, 1)
    mallopt(_MMAP_MAX, 0)
    mallopt(_TRIM_THRESHOLD, _MOST_KEPT)


def release_freed_memory() -> None:
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).malloc_trim(0)


def release_if_grown() -> None:
    """A heap that had to grow has free blocks that do not fit, as a compile leaves. A steady loop's does not grow."""
    global _heap_end
    if _libc is not None and (end := _libc.sbrk(0)) > _heap_end + _NOTABLE_GROWTH:
        _heap_end = end
        _libc.malloc_trim(0)
