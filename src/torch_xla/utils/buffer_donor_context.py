"""A switch of PyTorch/XLA's buffer donation, which needs none here."""

import contextlib
from collections.abc import Iterator


@contextlib.contextmanager
def alias_with_buffer_donor_config(should_alias: bool = True) -> Iterator[None]:
    """Cannot matter: a program reuses the buffer of each input that nothing else refers to, and of no other."""
    yield
