"""Keeps glibc from handing each step's buffers back to the kernel, which then has to zero them again."""

import contextlib
import ctypes
import os
import platform
import time

from lazyxla import _settings

_TRIM_THRESHOLD, _MMAP_MAX, _ARENA_MAX = -1, -4, -8
_MOST_KEPT = 1 << 30
_NOTABLE_GROWTH = 16 << 20
#: In seconds. A larger program has more to lose by a second block, and takes long enough to hide the pause.
_PAUSE_FOR_A_BYTE, _LONGEST_PAUSE = 1e-11, 2e-3

#: The C library, once it has been told to keep memory.
_libc: ctypes.CDLL | None = None
_heap_end = 0


def _may_be_tuned() -> bool:
    """The user's own tuning of `malloc` takes precedence."""
    is_tuned = any(name.startswith("MALLOC_") for name in os.environ) or "malloc" in os.environ.get(
        "GLIBC_TUNABLES", ""
    )
    return platform.libc_ver()[0] == "glibc" and not is_tuned and _settings.keep_freed_memory.get()


def share_one_arena() -> None:
    """Only the main arena can hold blocks over 64 MiB without mapping each one.

    XLA's threads take over the arenas that earlier threads have left, such as those that loaded a model's weights. So
    this cannot wait for the platform's start.
    """
    with contextlib.suppress(ValueError):  # That start reports a bad setting.
        if _settings.device_type.get() == "CPU" and _may_be_tuned():
            ctypes.CDLL(None).mallopt(_ARENA_MAX, 1)


def keep_freed_memory() -> None:
    """For the CPU platform, whose buffers come from `malloc`."""
    if not _may_be_tuned():
        return
    global _libc
    _libc = ctypes.CDLL(None)
    _libc.sbrk.restype = ctypes.c_void_p
    _libc.mallopt(_ARENA_MAX, 1)  # The settings may have changed since the import.
    _libc.mallopt(_MMAP_MAX, 0)
    _libc.mallopt(_TRIM_THRESHOLD, _MOST_KEPT)


def release_freed_memory() -> None:
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).malloc_trim(0)


def let_the_last_run_free_its_memory(needed_bytes: int) -> None:
    """XLA:CPU frees a run's scratch memory just after it has woken the host, which often takes that thread's core.

    A launch at that moment would get a second block, and glibc would keep both. No result depends on the pause.
    """
    if _libc is not None:
        time.sleep(min(needed_bytes * _PAUSE_FOR_A_BYTE, _LONGEST_PAUSE))


def release_if_grown() -> None:
    """A heap that had to grow has free blocks that do not fit, as a compile leaves. A steady loop's does not grow."""
    global _heap_end
    if _libc is not None and (end := _libc.sbrk(0)) > _heap_end + _NOTABLE_GROWTH:
        _heap_end = end
        _libc.malloc_trim(0)
