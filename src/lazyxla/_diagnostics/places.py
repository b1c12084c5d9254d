"""Finds the line of the user's program that is running."""

import functools
import linecache
import os
import sys
import sysconfig
from typing import NamedTuple

_ENGINE = ("lazyxla", "torch_xla", "torch", "jax")
_PACKAGES = ("site-packages", "dist-packages")


class Place(NamedTuple):
    """A line of source code."""

    file: str
    line: int
    function: str
    #: The line of a library, such as Transformers, that this line had reached.
    via: "Place | None" = None

    def __str__(self) -> str:
        return f"{self.file}:{self.line}" + (f" (through {self.via})" if self.via else "")

    @property
    def source(self) -> str:
        return linecache.getline(self.file, self.line).strip()


@functools.cache
def _owner(file: str) -> str:
    roots = [os.path.dirname(sys.modules[name].__file__ or "") for name in _ENGINE if name in sys.modules]
    if file.startswith((*(root + os.sep for root in roots), "<frozen", "<eval_with_key")):
        return "engine"
    if any(part in _PACKAGES for part in file.split(os.sep)):
        return "library"
    return "engine" if file.startswith(sysconfig.get_path("stdlib") + os.sep) else "user"


def current() -> Place | None:
    """The innermost line of the user's own, or failing that of a library."""
    frame, library = sys._getframe(1), None
    while frame is not None:
        code = frame.f_code
        owner = _owner(code.co_filename)
        if owner == "user":
            return Place(code.co_filename, frame.f_lineno, code.co_name, library)
        if owner == "library" and library is None:
            library = Place(code.co_filename, frame.f_lineno, code.co_name)
        frame = frame.f_back  # type: ignore[assignment]
    return library
