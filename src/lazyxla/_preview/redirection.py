"""Patches the functions that take paths, so that a previewed script works on an `Overlay` and changes no file."""

import builtins
import contextlib
import errno
import functools
import os
import shutil
import sys
from collections.abc import Callable, Iterator, Sequence
from contextvars import ContextVar, copy_context
from pathlib import Path
from types import ModuleType
from typing import Any

from lazyxla import _requirements, _torch_private
from lazyxla._install.change import Wrap
from lazyxla._install.import_hooks import AfterImport
from lazyxla._preview.overlay import Overlay

Function = Callable[..., Any]
#: Gives the path to use in the place of one, or None if the call is to be skipped.
Redirect = Callable[[Path], Path | None]

_WRITING_FLAGS = os.O_WRONLY | os.O_RDWR | os.O_CREAT | os.O_TRUNC
_READERS = "os.stat os.lstat os.access os.statvfs os.chdir os.listxattr torch.UntypedStorage.from_file"
_ATTRIBUTE_SETTERS = "os.chmod os.chown os.utime os.truncate os.setxattr"
#: What the functions here call their path, if it is given by keyword.
_KEYWORDS = ("path", "file", "filename", "fname", "f", "database")
#: By module, the functions that open a file in native code: whether each writes, and the position of its path.
_NATIVE = {
    "numpy": [("numpy.savetxt", True, 0), ("numpy.loadtxt", False, 0)],
    "safetensors": [("safetensors.serialize_file", True, 1), ("safetensors.safe_open", False, 0)],
    "sqlite3": [("sqlite3.connect", True, 0)],
    "tokenizers": [("tokenizers.Tokenizer.save", True, 1), ("tokenizers.Tokenizer.from_file", False, 0)],
    "torch": [(_torch_private.OPEN_ARCHIVE, True, 0), ("torch.export.save", True, 1), ("torch.jit.save", True, 1)],
}

#: While it is set, the patched functions take paths as they are.
_is_passing = ContextVar("is_passing", default=False)


@contextlib.contextmanager
def unredirected() -> Iterator[None]:
    token = _is_passing.set(True)
    try:
        yield
    finally:
        _is_passing.reset(token)


class _Entries(contextlib.closing[Any]):
    """What `os.scandir` gives: an iterator that is also a context manager."""

    def __init__(self, entries: list[os.DirEntry[str]]) -> None:
        self._entries = iter(entries)
        super().__init__(self)

    def __iter__(self) -> Iterator[os.DirEntry[str]]:
        return self

    def __next__(self) -> os.DirEntry[str]:
        return next(self._entries)

    def close(self) -> None:
        pass


class Redirection:
    """Sends every path to the overlay, but for those in the `exempt` folders, which are written for real."""

    def __init__(self, overlay: Overlay, exempt: Sequence[Path]) -> None:
        self._overlay, self._exempt = overlay, exempt

    def install(self) -> None:
        overlay, original_open = self._overlay, builtins.open
        steps: list[Callable[[], None]] = [
            Wrap(self._open, "builtins.open", "io.open"),
            Wrap(self._open_descriptor, "os.open"),
            Wrap(self._list, "os.listdir"),
            Wrap(self._scan, "os.scandir"),
            Wrap(self._remove, "os.remove", "os.unlink", "shutil.rmtree"),
            Wrap(self._remove_if_empty, "os.rmdir"),
            Wrap(self._rename, "os.rename", "os.replace"),
            Wrap(self._link, "os.link"),
            Wrap(functools.partial(self._link, is_symbolic=True), "os.symlink"),
            self._redirecting(overlay.for_a_new_folder, 0, "os.mkdir"),
            self._redirecting(overlay.for_reading, 0, *_existing(_READERS.split())),
            self._redirecting(overlay.for_attributes, 0, *_existing(_ATTRIBUTE_SETTERS.split())),
            AfterImport(lambda module: self._redirect_native(module.__name__), *_NATIVE),
        ]
        for step in steps:
            step()
        # Modules such as `tarfile` have kept `open` under a name of their own.
        for name, module in list(sys.modules.items()):
            if type(module) is ModuleType and name != "_io":
                vars(module).update(
                    {key: builtins.open for key, value in vars(module).items() if value is original_open}
                )
        sys.addaudithook(self._refuse_other_writes)

    def _redirect_native(self, module: str) -> None:
        for name, is_writing, at in _NATIVE[module]:
            redirect = self._for_opening(is_writing, is_emptied=module != "sqlite3")
            self._redirecting(redirect, at, *_existing([name]))()

    def _refuse_other_writes(self, event: str, arguments: tuple[Any, ...]) -> None:
        """For Python's ways of opening a file that no patch reaches, such as `io.FileIO`."""
        is_write = event == "open" and arguments[2] & _WRITING_FLAGS
        if (
            is_write
            and (path := self._path(arguments[0]))
            and not _absolute(arguments[0]).is_relative_to(self._overlay.root)
        ):
            raise PermissionError(f"A preview saves nothing, and cannot redirect this way of writing {path}")

    def _path(self, given: object, options: dict[str, Any] | None = None) -> Path | None:
        """The path in the overlay, unless `given` is a descriptor, a stream, a device or in an exempt folder."""
        if (
            _is_passing.get()
            or not isinstance(given, str | bytes | os.PathLike)
            or os.fspath(given) in ("", ":memory:")
        ):
            return None
        if any(name.endswith("dir_fd") and value is not None for name, value in (options or {}).items()):
            return None
        path = _absolute(given)
        if path.is_relative_to(self._overlay.root):  # The script has entered or listed a twin.
            return path.anchor / path.relative_to(self._overlay.root)
        is_device = path.parts[1:2] in (("dev",), ("proc",)) and not path.is_relative_to("/dev/shm")
        return None if is_device or any(map(path.is_relative_to, self._exempt)) else path

    def _redirecting(self, redirect: Redirect, at: int, *names: str) -> Wrap:
        return Wrap(functools.partial(self._call, redirect, at), *names)

    def _call(self, redirect: Redirect, at: int, original: Function, /, *args: Any, **kwargs: Any) -> Any:
        """Calls a function whose argument at this position is a path."""
        arguments: dict[Any, Any] = dict(enumerate(args)) | kwargs
        key = next((key for key in (at, *_KEYWORDS) if key in arguments), None)
        if (path := self._path(arguments.get(key), kwargs)) is None:
            return original(*args, **kwargs)
        with unredirected():
            if (new := redirect(path)) is None:
                return None
            if new != _absolute(arguments[key]):
                arguments[key] = os.fsencode(new) if isinstance(arguments[key], bytes) else str(new)
            return original(*map(arguments.get, range(len(args))), **{name: arguments[name] for name in kwargs})

    def _for_opening(self, is_writing: bool, is_emptied: bool) -> Redirect:
        overlay = self._overlay
        return functools.partial(overlay.for_writing, is_emptied=is_emptied) if is_writing else overlay.for_reading

    def _open(self, original: Function, file: object, mode: str = "r", *args: Any, **kwargs: Any) -> Any:
        if opener := kwargs.pop("opener", None):  # It calls `os.open`, and `file` may be only its folder.
            in_this_context = functools.partial(copy_context().run, opener)
            with unredirected():
                return original(file, mode, *args, **kwargs, opener=in_this_context)
        redirect = self._for_opening(bool(set(mode) & set("wax+")), is_emptied="w" in mode)
        return self._call(redirect, 0, original, file, mode, *args, **kwargs)

    def _open_descriptor(self, original: Function, path: object, flags: int, *args: Any, **kwargs: Any) -> Any:
        redirect = self._for_opening(bool(flags & _WRITING_FLAGS), is_emptied=bool(flags & os.O_TRUNC))
        return self._call(redirect, 0, original, path, flags, *args, **kwargs)

    def _list(self, original: Function, path: Any = ".") -> Any:
        if isinstance(path, bytes) or (folder := self._path(path)) is None:
            return original(path)
        with unredirected():
            return self._overlay.names_in(folder)

    def _scan(self, original: Function, path: Any = ".") -> Any:
        """A link, or a file of the user's that was renamed, has no entry to give."""
        if isinstance(path, bytes) or (folder := self._path(path)) is None:
            return original(path)
        with unredirected():
            names, layers = set(self._overlay.names_in(folder)), self._overlay.layers_of(folder)
            scans = (original(path if layer == _absolute(path) else layer) for layer in reversed(layers))
            return _Entries(
                list({entry.name: entry for scan in scans for entry in scan if entry.name in names}.values())
            )

    def _remove(self, original: Function, path: object, *args: Any, **kwargs: Any) -> None:
        if (own := self._path(path, kwargs)) is None:
            return original(path, *args, **kwargs)  # type: ignore[no-any-return]
        ignores_errors = args[:1] == (True,) or kwargs.get("ignore_errors")
        with unredirected(), contextlib.suppress(*[OSError] * bool(ignores_errors)):
            self._overlay.remove(own)

    def _remove_if_empty(self, original: Function, path: Any, **kwargs: Any) -> None:
        if self._path(path, kwargs) and os.listdir(path):
            raise OSError(errno.ENOTEMPTY, os.strerror(errno.ENOTEMPTY), path)
        self._remove(original, path, **kwargs)

    def _rename(self, original: Function, src: Any, dst: Any, **kwargs: Any) -> None:
        source, target = self._path(src, kwargs), self._path(dst, kwargs)
        if source is None and target is None:
            return original(src, dst, **kwargs)  # type: ignore[no-any-return]
        if source and target:
            with unredirected():
                return self._overlay.rename(source, target)
        # Between the overlay and an exempt folder, such as that of temporary files.
        if os.path.isdir(src):
            shutil.copytree(src, dst)
            shutil.rmtree(src)
        else:
            shutil.copyfile(src, dst)
            os.remove(src)

    def _link(
        self, original: Function, src: Any, dst: Any, *args: Any, is_symbolic: bool = False, **kwargs: Any
    ) -> None:
        if (link := self._path(dst, kwargs)) is None:
            return original(src, dst, *args, **kwargs)  # type: ignore[no-any-return]
        source = _absolute(link.parent / os.fsdecode(src) if is_symbolic else src)
        with unredirected():
            self._overlay.link(source, link)


def _absolute(path: str | bytes | os.PathLike[Any]) -> Path:
    return Path(os.path.abspath(os.fsdecode(path)))


def _existing(names: Sequence[str]) -> list[str]:
    """Those that this system and these releases have."""
    return [name for name in names if _requirements.resolves(name)]
