"""Stands in for the private modules of earlier releases that have since moved."""

import importlib
import sys
from importlib.machinery import ModuleSpec
from types import ModuleType

#: For each module of an earlier release that a pickle can name, the modules that now have its names.
_MOVED = {
    "_compiler": (),
    "_compiler.control_flow": ("_staging.control_flow",),
    "_compiler.export": (),
    "_compiler.export.conversion": ("_export.conversion",),
    "_compiler.export.module": ("_export.module",),
    "_compiler.interop": ("_staging.interop",),
    "_compiler.layers": ("_staging.layers",),
    "_compiler.regions": ("_staging.regions",),
    "_device": (),
    "_device.checking": ("_frontend.checking",),
    "_device.eager": ("_frontend.eager",),
    "_device.generator": ("_frontend.generator",),
    "_device.module": ("_frontend.device_module",),
    "_device.steps": ("_frontend.steps", "_frontend.region"),
    "_distributed.fsdp.policies": ("_wrapping", "_distributed.recompute"),
    "_dynamic": (),
    "_dynamic.barrier": ("_frontend.sizes.barrier",),
    "_dynamic.sources": ("_frontend.sizes.selections", "_frontend.sizes.uploads"),
    "_dynamic.sym_node": ("_frontend.sizes.sym_node",),
    "_runtime": (),
    "_runtime.disk_cache": ("_backend.disk_cache",),
    "_runtime.platform": ("_backend.platform",),
}


class _Forwarder(ModuleType):
    def __init__(self, name: str, homes: tuple[str, ...]) -> None:
        super().__init__(name)
        self.__path__: list[str] = []
        self.__spec__ = ModuleSpec(name, None)
        self._homes = homes

    def __getattr__(self, name: str) -> object:
        # Tools that walk `sys.modules` ask for `__file__` and its kin, which must import nothing.
        for home in () if name.startswith("__") else self._homes:
            names = vars(importlib.import_module(f"lazyxla.{home}"))
            if name in names:
                return names[name]
        raise AttributeError(f"module {self.__name__!r} has no attribute {name!r}")


def add_forwarders() -> None:
    for old, homes in _MOVED.items():
        sys.modules[f"lazyxla.{old}"] = _Forwarder(f"lazyxla.{old}", homes)
