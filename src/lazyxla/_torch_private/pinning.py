"""Gives the device an allocator of pinned memory, which is the CPU's ordinary allocator.

Every factory that gets `pin_memory=True` asks the device's hooks for it in C++, and PyTorch does not pass that virtual
method on to Python. A kernel for `aten::empty` would slow every op on the CPU, and wrappers around the factories would
hide them from TorchScript, Dynamo and `torch.device` blocks. So lazyxla's own hooks object gets its own table of
virtual methods, in which that one method is replaced.
"""

import ctypes
import re
import sys
from pathlib import Path

import torch

#: `at::detail::getPrivateUse1Hooks` and `c10::GetCPUAllocator`, as GCC and Clang name them.
_GET_HOOKS, _GET_ALLOCATOR = "_ZN2at6detail19getPrivateUse1HooksEv", "_ZN3c1015GetCPUAllocatorEv"
#: The virtual methods of the hooks, in order. "~" is the destructor, which has two entries.
_METHODS = """~ ~ isBuilt isAvailable hasPrimaryContext init deviceCount setCurrentDevice getCurrentDevice
    exchangeDevice maybeExchangeDevice isPinnedPtr getPinnedMemoryAllocator getDeviceFromPtr getDefaultGenerator
    getNewGenerator resizePrivateUse1Bytes""".split()  # noqa: SIM905
#: An offset and the type's description come before the methods.
_HEADER = 2

_table = (ctypes.c_void_p * (_HEADER + len(_METHODS)))()


def has_known_layout() -> bool:
    """Whether the headers that come with the installed torch declare exactly those methods, for the Itanium ABI."""
    folder = Path(torch.__file__).parent / "include" / "ATen" / "detail"
    headers = [folder / f"{name}HooksInterface.h" for name in ("Accelerator", "PrivateUse1")]
    text = "".join(header.read_text(encoding="utf-8") for header in headers if header.exists())
    return sys.platform != "win32" and ["~", "~", *re.findall(r"virtual [^(~]*?(\w+)\(", text)] == _METHODS


def pin_with_the_cpus_allocator() -> None:
    library = ctypes.CDLL(torch._C.__file__)
    get_hooks = ctypes.CFUNCTYPE(ctypes.POINTER(ctypes.c_void_p))((_GET_HOOKS, library))
    hooks, header_bytes = get_hooks(), _HEADER * ctypes.sizeof(ctypes.c_void_p)
    ctypes.memmove(_table, hooks[0] - header_bytes, ctypes.sizeof(_table))
    _table[_HEADER + _METHODS.index("getPinnedMemoryAllocator")] = ctypes.cast(library[_GET_ALLOCATOR], ctypes.c_void_p)
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(_table))  # C++ may use the hooks after Python has cleared its modules.
    hooks[0] = ctypes.addressof(_table) + header_bytes
