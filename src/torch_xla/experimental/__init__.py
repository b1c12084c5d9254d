"""PyTorch/XLA's `experimental` package."""

import contextlib
from collections.abc import Iterator

import lazyxla
from lazyxla import is_eager_mode

__all__ = ["eager_mode", "eager_mode_context", "is_eager_mode"]


def eager_mode(enable: bool) -> None:
    lazyxla.eager_mode(enable)


@contextlib.contextmanager
def eager_mode_context(enable: bool) -> Iterator[None]:
    with lazyxla.eager_mode(enable):
        yield
