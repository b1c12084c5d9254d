"""ATen op -> JAX, as pure functions on arrays. Every module of `ops` is a family, found by `load()`."""

import importlib
import pkgutil

from lazyxla._lowering import ops
from lazyxla._lowering.padding import rules


def load() -> None:
    """Imports every op family and its padding rules, which fills the registries."""
    for package in (ops, rules):
        for family in pkgutil.iter_modules(package.__path__):
            importlib.import_module(f"{package.__name__}.{family.name}")
