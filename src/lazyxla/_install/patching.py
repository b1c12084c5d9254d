"""How a patch of PyTorch is declared. `patches.apply` puts them all in place, once, when lazyxla is imported."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

#: A module or class, and the name of one of its attributes.
Place = tuple[object, str]

_declared: list[tuple[Sequence[Place], Callable[..., Any]]] = []


def patch(*places: Place) -> Callable[[Callable[..., Any]], None]:
    """Replaces a callable by the decorated function, which gets the original as its first argument."""
    return lambda replacement: _declared.append((places, replacement))


def apply_declared() -> None:
    for places, replacement in _declared:
        patched = _bind(replacement, getattr(*places[0]))
        for owner, name in places:
            setattr(owner, name, patched)


def _bind(replacement: Callable[..., Any], original: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(original)
    def patched(*args: Any, **kwargs: Any) -> Any:
        return replacement(original, *args, **kwargs)

    # TorchScript would compile the original's source, which `wraps` leads it to, with this module's globals.
    patched.__prepare_scriptable__ = lambda: original  # type: ignore[attr-defined]
    return patched
