"""Writes checkpoints so that a reader finds the old file or the new one, never a part."""

import contextlib
import os
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any

import torch

File = str | os.PathLike[str] | IO[bytes]


def save(data: Any, file: File) -> None:
    if not isinstance(file, str | os.PathLike):
        torch.save(data, file)
        return
    with replacing(file) as stream:
        torch.save(data, stream)


@contextlib.contextmanager
def replacing(file: str | os.PathLike[str]) -> Iterator[IO[bytes]]:
    path = Path(file).resolve()
    if not path.parent.is_dir():
        raise FileNotFoundError(f"Cannot save to {file}: the folder {path.parent} does not exist")
    with tempfile.TemporaryDirectory(prefix=".saving-", dir=path.parent) as folder:
        draft = Path(folder, "draft")
        with draft.open("wb") as stream:
            yield stream
            stream.flush()
            os.fsync(stream.fileno())
        draft.replace(path)
