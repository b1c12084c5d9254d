"""Has `torch.save` open its file only when every device tensor is known to have a value.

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
from typing import IO

import torch
from torch import Tensor, UntypedStorage

from lazyxla._frontend import files, host, storage

Opener = Callable[..., AbstractContextManager[object]]

#: The bytes of each device storage that the `torch.save` in progress has met.
_pickled: ContextVar[list[Tensor] | None] = ContextVar("pickled", default=None)


def tag_storage(memory: UntypedStorage) -> str | None:
    """The device that a file records for a storage. With None, PyTorch's own taggers answer."""
    if memory.device.type != "xla":
        return None
    if (pickled := _pickled.get()) is not None:
        pickled.append(storage.as_bytes(memory))
    return "cpu" if files.saves_for_cpu.get() else None


class _LateArchive:
    """Stands in for the writer of a zip archive, which it opens at the first use."""

    def __init__(self, open_file: Callable[[], object]) -> None:
        self.open = functools.cache(open_file)

    def __getattr__(self, name: str) -> object:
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
def _opening_late(kind: type[_LateArchive], opener: Callable[[], AbstractContextManager[object]]) -> Iterator[object]:
    pickled: list[Tensor] = []
    with contextlib.ExitStack() as stack:
        stack.callback(_pickled.reset, _pickled.set(pickled))

        def open_file() -> object:
            with host.reading(pickled):
                return stack.enter_context(opener())

        file = kind(open_file)
        yield file
        file.open()


def open_archive(original: Opener, file: object) -> AbstractContextManager[object]:
    return _opening_late(_LateArchive, lambda: original(file))


def open_stream(original: Opener, file: object, mode: str) -> AbstractContextManager[object]:
    if "w" not in mode or not isinstance(file, str | os.PathLike):
        return original(file, mode)
    return _opening_late(_LateStream, lambda: original(file, mode))


def save_script(original: Callable[..., None], module: torch.nn.Module, *args: object, **kwargs: object) -> None:
    """`torch.jit.save` opens its file in C++, so the tensors are checked before the call."""
    with host.reading(filter(storage.is_xla, [*module.parameters(), *module.buffers()])):
        original(module, *args, **kwargs)
