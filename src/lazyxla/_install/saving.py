"""Patches of `torch.save`: it opens its file only when every device tensor is known to have a value.

A bad index is found when its tensor is read, which `torch.save` does after it has emptied the previous checkpoint.
Both formats pickle the whole object before they read a storage, so the file is opened between the two. The patches
are of the helpers that `torch.save` calls, and so reach a `save` that was imported before lazyxla too.
"""

import contextlib
import functools
import io
import os
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from contextvars import ContextVar
from typing import IO, Any, TypeVar

import torch
from torch import Tensor, UntypedStorage

from lazyxla import _torch_private
from lazyxla._frontend import files, host, storage
from lazyxla._install.patching import patch

Value = TypeVar("Value")

#: The bytes of each device storage that the `torch.save` in progress has met.
_pickled: ContextVar[list[Tensor] | None] = ContextVar("pickled", default=None)


def tag_storage(memory: UntypedStorage) -> str | None:
    """The device that a file records for a storage. With None, PyTorch's own taggers answer."""
    if memory.device.type != "xla":
        return None
    if (pickled := _pickled.get()) is not None:
        pickled.append(storage.as_bytes(memory))
    return "cpu" if files.saves_for_cpu.get() else None


@contextlib.contextmanager
def _setting(variable: ContextVar[Value], value: Value) -> Iterator[None]:
    token = variable.set(value)
    try:
        yield
    finally:
        variable.reset(token)


class _LateArchive:
    """Stands in for the writer of a zip archive, which it opens at the first use."""

    def __init__(self, open_file: Callable[[], Any]) -> None:
        self.open = functools.cache(open_file)

    def __getattr__(self, name: str) -> Any:
        return getattr(self.open(), name)


class _LateStream(_LateArchive):
    """The same for the legacy format, which writes its pickle as it goes, and flushes before the first storage."""

    def __init__(self, open_file: Callable[[], IO[bytes]]) -> None:
        self._target: IO[bytes] = io.BytesIO()
        super().__init__(functools.partial(self._catch_up, open_file))

    def write(self, data: bytes) -> int:
        return self._target.write(data)

    def _catch_up(self, open_file: Callable[[], IO[bytes]]) -> IO[bytes]:
        held, self._target = self._target, open_file()
        held.seek(0)
        self._target.write(held.read())
        return self._target


@contextlib.contextmanager
def _opening_late(kind: type[_LateArchive], opener: Callable[[], AbstractContextManager[Any]]) -> Iterator[Any]:
    pickled: list[Tensor] = []
    with contextlib.ExitStack() as stack, _setting(_pickled, pickled):

        def open_file() -> Any:
            with host.reading(pickled):
                return stack.enter_context(opener())

        file = kind(open_file)
        yield file
        file.open()


@patch(_torch_private.OPEN_ARCHIVE)
def _open_archive(original: Callable[..., Any], file: object) -> AbstractContextManager[Any]:
    return _opening_late(_LateArchive, lambda: original(file))


@patch(_torch_private.OPEN_STREAM)
def _open_stream(original: Callable[..., Any], file: object, mode: str) -> AbstractContextManager[Any]:
    if "w" not in mode or not isinstance(file, str | os.PathLike):
        return original(file, mode)
    return _opening_late(_LateStream, lambda: original(file, mode))


@patch((torch.jit.RecursiveScriptModule, "save"))
def _save_script(original: Callable[..., None], module: torch.nn.Module, *args: Any, **kwargs: Any) -> None:
    """`torch.jit.save` opens its file in C++."""
    with host.reading(filter(storage.is_xla, [*module.parameters(), *module.buffers()])):
        original(module, *args, **kwargs)
