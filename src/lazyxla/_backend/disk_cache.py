"""Compiled programs on disk, shared by processes and kept between runs.

An entry is a header line, the SHA-256 of the rest, and a pickle of the executable. That is code, so the folder
must be writable only by people whom its readers trust.
"""

import contextlib
import functools
import hashlib
import os
import pickle
import platform as host
import tempfile
import warnings
from dataclasses import dataclass
from importlib.metadata import version
from pathlib import Path

import jax
from jax.experimental import serialize_executable

from lazyxla import _jax_private, _settings
from lazyxla._backend import platform, topology, xla_flags
from lazyxla._diagnostics.registry import counters

_HEADER = b"lazyxla program, format 1\n"
_DIGEST_BYTES = 32
_SUFFIX = ".lazyxla"


@dataclass(frozen=True)
class DiskCache:
    """A folder of compiled programs, each named by a digest of its StableHLO and of the machine."""

    folder: Path
    is_read_only: bool

    def path_for(self, lowered: jax.stages.Lowered, options: object) -> Path:
        devices = [device.id for device in _jax_private.devices_of(lowered)]
        digest = hashlib.sha256(f"{_circumstances()}\n{devices}{options}\n{lowered.as_text()}".encode()).hexdigest()
        return self.folder / f"{digest}{_SUFFIX}"

    def load(self, path: Path, lowered: jax.stages.Lowered) -> jax.stages.Compiled | None:
        """The executable, or None."""
        try:
            executable = _decode(path.read_bytes(), lowered)
        except FileNotFoundError:
            counters["PersistentCacheMiss"] += 1
            return None
        except Exception as error:
            warnings.warn(f"Compiling again, because the cached program {path} is not usable: {error}", stacklevel=2)
            return None
        counters["PersistentCacheHit"] += 1
        if not self.is_read_only:
            with contextlib.suppress(OSError):
                path.touch()
        return executable

    def store(self, path: Path, executable: jax.stages.Compiled) -> None:
        if self.is_read_only or _jax_private.calls_python(executable):
            return
        try:
            payload = serialize_executable.serialize(executable)[0]
            self.folder.mkdir(mode=0o700, parents=True, exist_ok=True)
            # Moved into place whole, so that another process never reads a part.
            with tempfile.TemporaryDirectory(dir=self.folder) as drafts:
                draft = Path(drafts, "draft")
                draft.write_bytes(_HEADER + hashlib.sha256(payload).digest() + payload)
                draft.replace(path)
            self._evict()
        except (OSError, ValueError, pickle.PicklingError, jax.errors.JaxRuntimeError) as error:
            warnings.warn(f"Could not add a program to the cache in {self.folder}: {error}", stacklevel=2)

    def _evict(self) -> None:
        """Removes the entries that were used longest ago, until the rest fit."""
        entries = []
        for path in self.folder.glob(f"*{_SUFFIX}"):
            with contextlib.suppress(FileNotFoundError):
                entries.append((path.stat(), path))
        room = _settings.disk_cache_bytes.get()
        for status, path in sorted(entries, key=lambda entry: -entry[0].st_mtime):
            room -= status.st_size
            if room < 0:
                path.unlink(missing_ok=True)


def _decode(data: bytes, lowered: jax.stages.Lowered) -> jax.stages.Compiled:
    if not data.startswith(_HEADER):
        raise ValueError("it has another format")
    digest, payload = data[len(_HEADER) :][:_DIGEST_BYTES], data[len(_HEADER) + _DIGEST_BYTES :]
    if hashlib.sha256(payload).digest() != digest:
        raise ValueError("it is truncated or damaged")
    target = platform.current()
    devices = _jax_private.devices_of(lowered)
    with jax.enable_x64(True):
        executable: jax.stages.Compiled = serialize_executable.deserialize_and_load(
            payload, lowered.in_tree, lowered.out_tree, backend=target.device.client, execution_devices=devices
        )
    return executable


@functools.cache
def _circumstances() -> str:
    """All that an executable depends on, beside its StableHLO."""
    target, place = platform.current(), topology.current()
    features: list[str] = []
    with contextlib.suppress(OSError), open("/proc/cpuinfo") as lines:
        features = sorted({line for line in lines if line.startswith(("model name", "flags", "Features"))})
    software = [version("jax"), version("jaxlib"), target.device.client.platform_version]
    hardware = [host.machine(), host.processor(), features, os.cpu_count(), target.device.device_kind]
    flags = [xla_flags.for_platform(target.name), *map(os.environ.get, ("XLA_FLAGS", "LIBTPU_INIT_ARGS"))]
    return repr([software, hardware, flags, place.rank, place.world_size])


_chosen: DiskCache | None = None


def initialize(path: str | os.PathLike[str], readonly: bool = False) -> None:
    """Keeps compiled programs in this folder, and looks for them there before compiling. It must be private."""
    global _chosen
    folder = Path(path).expanduser().resolve()
    if folder.exists() and not folder.is_dir():
        raise NotADirectoryError(f"The cache needs a folder, but {folder} is a file")
    _chosen = DiskCache(folder, readonly)


def current() -> DiskCache | None:
    """The cache that `initialize` chose, or else the one that the environment names."""
    folder = _settings.disk_cache_path.get()
    if _chosen is None and folder:
        return DiskCache(Path(folder).expanduser(), _settings.disk_cache_read_only.get())
    return _chosen
