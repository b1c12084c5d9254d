"""The one patch of another library, made when that library is imported.

Transformers passes a pretrained model to the `kernels` package at each change between `train()` and `eval()`, and that
refuses a device type which it does not know. Let through, it finds no kernel for `xla` and keeps the model's own code.
"""

import importlib.util
import sys
from importlib.abc import MetaPathFinder
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

_MODULES = ("kernels._internals.layer.kernelize", "kernels.layer.kernelize")


def _patch(module: ModuleType) -> None:
    if validate := vars(module).get("_validate_device_type"):
        vars(module)["_validate_device_type"] = lambda kind: None if kind == "xla" else validate(kind)


class _Watcher(MetaPathFinder):
    def __init__(self) -> None:
        self._is_looking = False

    def find_spec(self, name: str, path: Any, target: Any = None) -> ModuleSpec | None:
        if name not in _MODULES or self._is_looking:
            return None
        self._is_looking = True
        try:
            spec: Any = importlib.util.find_spec(name)
        finally:
            self._is_looking = False
        if spec is not None:
            execute = spec.loader.exec_module

            def execute_and_patch(module: ModuleType) -> None:
                execute(module)
                _patch(module)

            spec.loader.exec_module = execute_and_patch
        return spec


def apply() -> None:
    for name in sys.modules.keys() & _MODULES:
        _patch(sys.modules[name])
    sys.meta_path.insert(0, _Watcher())
