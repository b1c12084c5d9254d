"""Replaces a class of PyTorch's C++, such as `torch.Event`, that has no hook for a device written in Python."""

from collections.abc import Callable
from typing import Any


def substitute(original: type, build: Callable[..., object]) -> type:
    """A subclass of `original` that passes for it, and whose calls go to `build`. Its own subclasses are ordinary."""

    class Meta(type(original)):  # type: ignore[misc]
        def __call__(cls, *args: Any, **kwargs: Any) -> Any:
            return build(*args, **kwargs) if cls is made else super().__call__(*args, **kwargs)

        def __instancecheck__(cls, instance: object) -> bool:
            return isinstance(instance, original) if cls is made else type.__instancecheck__(cls, instance)

        def __subclasscheck__(cls, subclass: type) -> bool:
            return issubclass(subclass, original) if cls is made else type.__subclasscheck__(cls, subclass)

    # A pickle names whatever class is in `torch`, and must open where lazyxla is not installed.
    made: type = Meta(original.__name__, (original,), {"__doc__": original.__doc__, "__module__": "torch"})
    return made
