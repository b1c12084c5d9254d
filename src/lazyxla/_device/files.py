"""Writes checkpoints so that a reader finds the old file or the new one, never a part."""

import contextlib
import os
import stat
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import IO

import torch

from lazyxla._device import saving

File = str | os.PathLike[str] | IO[bytes]


def save(data: object, file: File) -> None:
    """`torch.save`, with every device tensor written as a CPU tensor."""
    opened = replacing(file) if isinstance(file, str | os.PathLike) else contextlib.nullcontext(file)
    with opened as stream, saving.for_cpu():
        torch.save(data, stream)


@contextlib.contextmanager
def replacing(file: str | os.PathLike[str]) -> Iterator[IO[bytes]]:
    """A stream whose contents take the file's place if the block succeeds. A pipe or a device is written directly."""
    try:
        old = os.stat(file)
    except FileNotFoundError:
        old = None
    if old is not None and (not stat.S_ISREG(old.st_mode) or _names_a_descriptor(Path(file))):
        with open(file, "wb") as stream:
            yield stream
        return
    path = Path(file).resolve()
    if not path.parent.is_dir():
        raise FileNotFoundError(f"Cannot save to {file}: the folder {path.parent} does not exist")
    # Only its owner can enter this folder, so the draft of a private file is private too.
    with tempfile.TemporaryDirectory(prefix=".saving-", dir=path.parent) as folder:
        draft = Path(folder, "draft")
        with draft.open("wb") as stream:
            yield stream
            stream.flush()
            os.fsync(stream.fileno())
        if old is not None:
            _copy_permissions(old, draft)
        draft.replace(path)


def _names_a_descriptor(path: Path) -> bool:
    """As /dev/stdout does. Whoever holds the descriptor would not see a new file that took the place of its own."""
    folder = path.parent.resolve()
    if folder.match("/proc/*/fd") or folder.match("/dev/fd"):
        return True
    return path.is_symlink() and _names_a_descriptor(folder / path.readlink())


def _copy_permissions(old: os.stat_result, draft: Path) -> None:
    # One at a time, since a user who may not give a file away may still choose its group.
    for owner, group in (-1, old.st_gid), (old.st_uid, -1):
        with contextlib.suppress(OSError):
            os.chown(draft, owner, group)
    if draft.stat().st_mode != old.st_mode:  # Some mounts have one mode for all files, and refuse the call.
        draft.chmod(stat.S_IMODE(old.st_mode))
