"""The saved form of an export. It holds no pickle.

A folder has `export.json`, which gives the format, the interface, the weights' types and the SHA-256 of itself and of
two files: the program as `jax.export` serializes it, and the weights' bytes end to end. Those files have the digest
in their names and `export.json` is replaced last, so a reader finds the old export or the new one.
"""

import hashlib
import json
import math
import os
from pathlib import Path
from typing import Any

import jax
import torch
from torch import Tensor

from lazyxla._errors import ExportError
from lazyxla._frontend import files
from lazyxla._lowering.dtypes import TO_NUMPY

FORMAT = 1
_MANIFEST, _TEXT = "export.json", "forward.mlir"
_DTYPES = {str(dtype): dtype for dtype in TO_NUMPY}


def _digest(data: bytes | bytearray) -> str:
    return hashlib.sha256(data).hexdigest()


def _name(part: str, digest: str) -> str:
    return f"{part}-{digest[:16]}.bin"


def _seal(contents: object) -> str:
    return _digest(json.dumps(contents).encode())


def write(
    path: str | os.PathLike[str],
    exported: jax.export.Exported,
    interface: dict[str, object],
    weights: dict[str, Tensor],
    text: str | None,
) -> None:
    """Saves an export, and removes the files of an earlier export in the same folder."""
    folder = Path(path)
    folder.mkdir(parents=True, exist_ok=True)
    rows = (x.resolve_conj().contiguous().reshape(-1).view(torch.uint8).numpy() for x in weights.values() if x.numel())
    parts = {"program": bytes(exported.serialize()), "weights": b"".join(row.data for row in rows)}
    digests = {part: _digest(data) for part, data in parts.items()}
    types = [[name, str(x.dtype), list(x.shape)] for name, x in weights.items()]
    contents = {"files": digests, "weights": types, "interface": interface}
    manifest = json.dumps({"format": FORMAT, "sha256": _seal(contents), "contents": contents}, indent=1)
    written = {_name(part, digests[part]): data for part, data in parts.items()} | {_MANIFEST: manifest.encode()}
    if text is not None:
        written[_TEXT] = text.encode()
    for name, data in written.items():
        with files.replacing(folder / name) as stream:
            stream.write(data)
    for file in [folder / _TEXT, *(file for part in parts for file in folder.glob(_name(part, "?" * 16)))]:
        if file.name not in written:
            file.unlink(missing_ok=True)


def read(path: str | os.PathLike[str]) -> tuple[jax.export.Exported, dict[str, Any], dict[str, Tensor]]:
    """The program, the interface and the weights that `write` was given. Raises `ExportError` if they are damaged."""
    folder = Path(path)
    if not (folder / _MANIFEST).is_file():
        raise FileNotFoundError(f"{folder} is not an export of lazyxla's: it has no {_MANIFEST}")
    try:
        manifest = json.loads((folder / _MANIFEST).read_bytes())
        if manifest["format"] != FORMAT:
            raise ExportError(f"{folder} has format {manifest['format']}, and this lazyxla reads {FORMAT}. Upgrade it.")
        contents = manifest["contents"]
        if _seal(contents) != manifest["sha256"]:
            raise ValueError("its checksum does not match")
    except (ValueError, KeyError, TypeError) as error:
        raise ExportError(f"{folder / _MANIFEST} is damaged: {error!r}") from None
    program, data = (_verified(folder, part, contents["files"][part]) for part in ("program", "weights"))
    weights, start = {}, 0
    for name, dtype_name, shape in contents["weights"]:
        dtype, count = _DTYPES[dtype_name], math.prod(shape)
        flat = torch.frombuffer(data[start : start + count * dtype.itemsize], dtype=dtype) if count else torch.empty(0)
        weights[name], start = flat.to(dtype).reshape(shape), start + count * dtype.itemsize
    with jax.enable_x64(True):
        return jax.export.deserialize(program), contents["interface"], weights


def _verified(folder: Path, part: str, digest: str) -> bytearray:
    file = folder / _name(part, digest)
    if file.parent != folder or not file.is_file():
        raise ExportError(f"The export in {folder} is damaged: {file.name} is missing")
    data = bytearray(file.read_bytes())
    if _digest(data) != digest:
        raise ExportError(f"{file} is damaged: its checksum does not match")
    return data
