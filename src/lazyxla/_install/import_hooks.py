"""Calls a function on another library's module once that module is imported, without importing it."""

import importlib.util
import sys
from collections.abc import Callable, Sequence
from importlib.abc import MetaPathFinder
from importlib.machinery import ModuleSpec
from types import ModuleType

Hook = Callable[[ModuleType], None]

#: The one hook of each module, by the module's name.
_hooks: dict[str, Hook] = {}


class AfterImport:
    """A step that has `hook` called on each of these modules.

    A module that is already in `sys.modules` is given to the hook at once: half made, if it is what imports lazyxla.
    """

    def __init__(self, hook: Hook, *modules: str) -> None:
        self.hook, self.modules = hook, modules

    def __call__(self) -> None:
        for name in self.modules:
            _hooks[name] = self.hook
            if name in sys.modules:
                self.hook(sys.modules[name])


class _Watcher(MetaPathFinder):
    def __init__(self) -> None:
        self._looking_for: set[str] = set()

    def find_spec(self, name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        if name not in _hooks or name in self._looking_for:
            return None
        self._looking_for.add(name)
        try:
            spec = importlib.util.find_spec(name)
        finally:
            self._looking_for.remove(name)
        if spec is not None and spec.loader is not None:
            execute = spec.loader.exec_module

            def execute_and_call_hook(module: ModuleType) -> None:
                execute(module)
                _hooks[name](module)

            spec.loader.exec_module = execute_and_call_hook  # type: ignore[method-assign]
        return spec


def watch_imports() -> None:
    sys.meta_path.insert(0, _Watcher())
