"""PyTorch/XLA's `experimental` package."""

import contextlib
from collections.abc import Iterator

import lazyxla
from lazyxla import is_eager_mode

__all__ = ["eager_mode", "eager_mode_context", "is_eager_mode"]


def eager_mode(enable: bool) -> None:
    """Turns eager mode, in which each op runs at once, on or off."""
    lazyxla.eager_mode(enable)


@contextlib.contextmanager
def eager_mode_context(enable: bool) -> Iterator[None]:
    """Turns eager mode on or off for a block."""
    with lazyxla.eager_mode(enable):
        yield
