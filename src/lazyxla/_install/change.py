"""The form of a row in the table of changes, and the two ways to patch an attribute."""

import functools
import pkgutil
from collections.abc import Callable, Sequence
from typing import NamedTuple

from lazyxla._torch_private import dynamo


class MadeBy(NamedTuple):
    """For a change that cannot be made by `install()`: what makes the change, and when."""

    #: The dotted name of a function or class. It is only a name, because some lie in layers above this package.
    maker: str
    when: str


class Change(NamedTuple):
    """One thing that lazyxla changes outside itself. `what` and `why` are Markdown, which docs/process.md shows."""

    what: str
    why: str
    #: The function of a test, or of a case of a launched program, that covers the change. `pytest -k` finds it.
    test: str
    #: The steps that `install()` calls.
    how: Sequence[Callable[[], object]] | MadeBy
    #: The attributes that steps other than `Wrap` and `Set` change, as patterns for `fnmatch`.
    touches: Sequence[str] = ()
    #: False where the installed release of PyTorch has no use for the change.
    is_needed: bool = True


def _place(name: str) -> tuple[object, str]:
    owner, _, attribute = name.rpartition(".")
    return pkgutil.resolve_name(owner), attribute


class Set:
    """A step that sets the attribute with this dotted name, such as "torch.Generator"."""

    def __init__(self, value: object, name: str) -> None:
        self.value, self.name = value, name

    def __call__(self) -> None:
        setattr(*_place(self.name), self.value)


class Wrap:
    """A step that sends calls of the functions with these dotted names to `replacement(original, *args, **kwargs)`.

    Two names for one function, such as `torch.to_dlpack` and `torch.utils.dlpack.to_dlpack`, share one wrapper.
    """

    def __init__(self, replacement: Callable[..., object], *names: str) -> None:
        self.replacement, self.names = replacement, names

    def __call__(self) -> None:
        wrappers: dict[int, object] = {}
        for owner, attribute in map(_place, self.names):
            original = getattr(owner, attribute)
            setattr(owner, attribute, wrappers.setdefault(id(original), _wrapper(self.replacement, original)))


def _wrapper(replacement: Callable[..., object], original: Callable[..., object]) -> Callable[..., object]:
    @functools.wraps(original)
    def patched(*args: object, **kwargs: object) -> object:
        return replacement(original, *args, **kwargs)

    # After a graph break, Dynamo would compile each of these as a frame of its own, on half-made objects.
    dynamo.start_below(patched)
    dynamo.start_below(replacement)
    # TorchScript would compile the original's source, which `wraps` leads it to, with this module's globals.
    vars(patched)["__prepare_scriptable__"] = lambda: original
    return patched
