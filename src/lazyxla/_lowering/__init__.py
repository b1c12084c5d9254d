"""ATen op -> JAX, as pure functions on arrays. Every module of `ops` is a family, found by `load()`."""

import importlib
import pkgutil

from lazyxla._lowering import ops


def load() -> None:
    """Imports every op family, which fills the registry."""
    for family in pkgutil.iter_modules(ops.__path__):
        importlib.import_module(f"{ops.__name__}.{family.name}")
