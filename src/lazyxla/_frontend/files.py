"""Writes checkpoints so that a reader finds the old file or the new one, never a part."""

import contextlib
import os
import shutil
import stat
import tempfile
from collections.abc import Iterator
from contextvars import ContextVar
from pathlib import Path
from typing import IO

import torch

File = str | os.PathLike[str] | IO[bytes]

#: While it is set, `torch.save` writes device tensors as CPU tensors, wherever in an object they are.
saves_for_cpu = ContextVar("saves_for_cpu", default=False)


def save(data: object, file: File) -> None:
    """`torch.save`, with every device tensor written as a CPU tensor."""
    opened = replacing(file) if isinstance(file, str | os.PathLike) else contextlib.nullcontext(file)
    token = saves_for_cpu.set(True)
    try:
        with opened as stream:
            torch.save(data, stream)
    finally:
        saves_for_cpu.reset(token)


@contextlib.contextmanager
def replacing(file: str | os.PathLike[str]) -> Iterator[IO[bytes]]:
    """A stream whose contents take the file's place if the block succeeds. A pipe or a device is written directly."""
    try:
        old = os.stat(file)
    except FileNotFoundError:
        old = None
    is_special = old is not None and (not stat.S_ISREG(old.st_mode) or _names_a_descriptor(Path(file)))
    if is_special or os.fspath(file).endswith(os.sep):
        with open(file, "wb") as stream:
            yield stream
        return
    path = Path(file).resolve()
    if not path.parent.is_dir():
        raise FileNotFoundError(f"Cannot save to {file}: the folder {path.parent} does not exist")
    if old is not None and not (os.access(path, os.W_OK) and os.access(path.parent, os.W_OK)):
        # This refuses a file that is read-only. One in a read-only folder is not emptied before there is data for it.
        with path.open("r+b") as stream:
            yield stream
            stream.truncate()
        return
    # Only its owner can enter this folder, so the draft of a private file is private too.
    with tempfile.TemporaryDirectory(prefix=".saving-", dir=path.parent) as folder:
        draft = Path(folder, "draft")
        with draft.open("wb") as stream:
            yield stream
            stream.flush()
            os.fsync(stream.fileno())
        if old is not None:
            _copy_permissions(path, draft)
        draft.replace(path)


def _names_a_descriptor(path: Path) -> bool:
    """As /dev/stdout does. Whoever holds the descriptor would not see a new file that took the place of its own."""
    folder = path.parent.resolve()
    if folder.match("/proc/*/fd") or folder.match("/dev/fd"):
        return True
    return path.is_symlink() and _names_a_descriptor(folder / path.readlink())


def _copy_permissions(path: Path, draft: Path) -> None:
    old = path.stat()
    # One at a time, since a user who may not give a file away may still choose its group.
    for owner, group in (-1, old.st_gid), (old.st_uid, -1):
        with contextlib.suppress(OSError):
            os.chown(draft, owner, group)
    with contextlib.suppress(OSError):
        shutil.copystat(path, draft)  # For the extended attributes, which hold access lists.
        os.utime(draft)
    if draft.stat().st_mode != old.st_mode:  # Some mounts have one mode for all files, and refuse the call.
        draft.chmod(stat.S_IMODE(old.st_mode))
