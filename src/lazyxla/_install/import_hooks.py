"""Calls a function on another library's module once that is imported, without importing it."""

import importlib.util
import sys
from collections.abc import Callable, Mapping
from importlib.abc import MetaPathFinder
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

Hooks = Mapping[str, Callable[[ModuleType], None]]


class _Watcher(MetaPathFinder):
    def __init__(self, hooks: Hooks) -> None:
        self._hooks = hooks
        self._looking_for: set[str] = set()

    def find_spec(self, name: str, path: Any, target: Any = None) -> ModuleSpec | None:
        if name not in self._hooks or name in self._looking_for:
            return None
        self._looking_for.add(name)
        try:
            spec: Any = importlib.util.find_spec(name)
        finally:
            self._looking_for.remove(name)
        if spec is not None:
            execute = spec.loader.exec_module

            def execute_and_call_hook(module: ModuleType) -> None:
                execute(module)
                self._hooks[name](module)

            spec.loader.exec_module = execute_and_call_hook
        return spec


def install(hooks: Hooks) -> None:
    """A module whose own import is what imports lazyxla is given to its hook at once, half made."""
    for name in sys.modules.keys() & hooks.keys():
        hooks[name](sys.modules[name])
    sys.meta_path.insert(0, _Watcher(hooks))
