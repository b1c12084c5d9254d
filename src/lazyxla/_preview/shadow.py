"""Sends what a previewed script writes to a scratch folder, so that it runs on and yet no file of the user's changes.

The script reads its own writes back. A file that it deletes or renames stays where it is.
"""

import functools
import importlib
import importlib.util
import os
import shutil
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from pathlib import Path
from typing import Any

from lazyxla import _torch_private
from lazyxla._install.change import Wrap

Function = Callable[..., Any]
#: Gives the path to use in the place of one, or None if the call is to be skipped.
Redirect = Callable[[Path], Path | None]

_WRITING_FLAGS = os.O_WRONLY | os.O_RDWR | os.O_CREAT | os.O_TRUNC
_READERS = ("os.stat", "os.lstat", "os.access", "os.listdir", "os.scandir")
_CHANGERS = ("os.remove", "os.unlink", "os.rmdir", "shutil.rmtree", "os.chmod", "os.chown", "os.utime", "os.truncate")

#: While it is set, the patched functions take paths as they are.
_is_passing = ContextVar("is_passing", default=False)


@contextmanager
def _passing() -> Iterator[None]:
    token = _is_passing.set(True)
    try:
        yield
    finally:
        _is_passing.reset(token)


class Shadow:
    """A copy of the file system under `root` that holds only what the script has written.

    Args:
        exempt: folders that are written for real.
    """

    def __init__(self, root: Path, exempt: Sequence[Path]) -> None:
        self._root, self._exempt = root, [root, *exempt]
        #: The paths that the script believes it has written, in order.
        self.written: dict[Path, None] = {}

    def install(self) -> None:
        """Patches Python's functions, and the native writers of checkpoints."""
        steps = [
            Wrap(self._open, "builtins.open", "io.open"),
            Wrap(self._open_descriptor, "os.open"),
            Wrap(self._move, "os.rename", "os.replace"),
            Wrap(self._link, "os.link", "os.symlink"),
            self._redirecting(self._for_reading, *_READERS),
            self._redirecting(self._own, *_CHANGERS),
            self._redirecting(self._with_parent, "os.mkdir"),
            self._redirecting(self._for_writing, _torch_private.OPEN_ARCHIVE),
        ]
        if importlib.util.find_spec("safetensors"):
            # `safetensors.torch` takes these names when the script imports it.
            importlib.import_module("safetensors")
            steps.append(self._redirecting(self._for_writing, "safetensors.serialize_file", at=1, keyword="filename"))
            steps.append(self._redirecting(self._for_reading, "safetensors.safe_open", keyword="filename"))
        for step in steps:
            step()

    def _redirecting(self, redirect: Redirect, *names: str, at: int = 0, keyword: str = "path") -> Wrap:
        """For functions whose argument at this position, or of this name, is a path."""

        def replacement(original: Function, *args: Any, **kwargs: Any) -> Any:
            if len(args) <= at and keyword not in kwargs:
                return original(*args, **kwargs)
            path, after = (args[at], args[at + 1 :]) if len(args) > at else (kwargs.pop(keyword), ())
            return self._call(lambda new: original(*args[:at], new, *after, **kwargs), path, redirect, kwargs)

        return Wrap(replacement, *names)

    def _call(self, function: Callable[[Any], Any], given: Any, redirect: Redirect, kwargs: dict[str, Any]) -> Any:
        if (path := self._shadowed(given)) is None or kwargs.get("dir_fd") is not None:
            return function(given)
        with _passing():
            if (new := redirect(path)) is None:
                return None
            return function(given if new == path else os.fsencode(new) if isinstance(given, bytes) else str(new))

    def _shadowed(self, given: object) -> Path | None:
        """The absolute path, unless `given` is a descriptor, a stream, a device or in an exempt folder."""
        if _is_passing.get() or not isinstance(given, str | bytes | os.PathLike) or not os.fspath(given):
            return None
        path = Path(os.path.abspath(os.fsdecode(given)))
        is_device = path.parts[1:2] in (("dev",), ("proc",)) and not path.is_relative_to("/dev/shm")
        return None if is_device or any(map(path.is_relative_to, self._exempt)) else path

    def _open(self, original: Function, file: object, mode: str = "r", *args: Any, **kwargs: Any) -> Any:
        if kwargs.get("opener"):  # It calls `os.open`.
            return original(file, mode, *args, **kwargs)
        redirect = self._redirect_for(is_writing=bool(set(mode) & set("wax+")), is_emptied="w" in mode)
        return self._call(lambda new: original(new, mode, *args, **kwargs), file, redirect, kwargs)

    def _open_descriptor(self, original: Function, path: object, flags: int, *args: Any, **kwargs: Any) -> Any:
        redirect = self._redirect_for(is_writing=bool(flags & _WRITING_FLAGS), is_emptied=bool(flags & os.O_TRUNC))
        return self._call(lambda new: original(new, flags, *args, **kwargs), path, redirect, kwargs)

    def _move(self, original: Function, src: Any, dst: Any, **kwargs: Any) -> None:
        def from_(source: Any) -> None:
            token = _is_passing.set(False)
            try:
                self._call(lambda target: original(source, target, **kwargs), dst, self._for_writing, kwargs)
            finally:
                _is_passing.reset(token)

        self._call(from_, src, self._own, kwargs)

    def _link(self, original: Function, src: Any, dst: Any, *args: Any, **kwargs: Any) -> None:
        """Makes none in the shadow, since a write would follow it to the user's file."""
        if self._shadowed(dst) is None:
            original(src, dst, *args, **kwargs)

    def _redirect_for(self, is_writing: bool, is_emptied: bool) -> Redirect:
        return functools.partial(self._for_writing, is_emptied=is_emptied) if is_writing else self._for_reading

    def _twin(self, path: Path) -> Path:
        return self._root / path.relative_to(path.anchor)

    def _for_reading(self, path: Path) -> Path:
        """A folder that exists in both places shows the user's files."""
        twin = self._twin(path)
        return twin if os.path.exists(twin) and not os.path.isdir(path) else path

    def _own(self, path: Path) -> Path | None:
        """For a change to a file that must exist. The user's own are left alone."""
        twin = self._twin(path)
        return None if os.path.lexists(path) and not os.path.exists(twin) else twin

    def _with_parent(self, path: Path) -> Path:
        twin = self._twin(path)
        if os.path.isdir(path.parent):
            twin.parent.mkdir(parents=True, exist_ok=True)
        return twin

    def _for_writing(self, path: Path, is_emptied: bool = True) -> Path:
        twin = self._with_parent(path)
        if not is_emptied and os.path.isfile(path) and not twin.exists():
            shutil.copyfile(path, twin)
        self.written[path] = None
        return twin

    def files(self) -> list[Path]:
        """Where the script's files would be, had it really written them."""
        with _passing():
            return [path for path in self.written if self._twin(path).exists()]
