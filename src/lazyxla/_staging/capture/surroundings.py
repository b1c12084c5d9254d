"""The Python state within a step's reach, and a quick test that it has not changed."""

import operator
import random
import weakref
from collections import deque
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from typing import Any

import numpy as np
from torch import Tensor, nn
from torch.optim import Optimizer

from lazyxla import _torch_private
from lazyxla._frontend.generator import Builtin, XlaGenerator
from lazyxla._frontend.optimizers import fused
from lazyxla._staging.capture.arguments import is_on_device, is_on_host
from lazyxla._staging.python_state import MODULE_TABLES, Cell, Item, Snapshot, cells_of, value_in

#: What reading a cell raises once it is gone, or holds no tensor any more.
_CELL_IS_GONE = (LookupError, AttributeError, ValueError)
_HOST_GENERATORS = (random.Random, np.random.RandomState, np.random.Generator, Builtin)


class _Walk(Snapshot):
    """A snapshot whose facts leave open what a replay takes anew: tensors, hyperparameters and random states."""

    def __init__(self, roots: Mapping[str, object]) -> None:
        self.on_device: list[Item] = []
        self.on_host: list[Item] = []
        self.optimizers: list[Optimizer] = []
        self.generators: list[Any] = []
        #: For what has no cells, such as a set: functions that must keep giving the same.
        self.probes: list[Callable[[], object]] = []
        #: Parts of optimizers that wait for code to mention them by these very names.
        self._inside_optimizers: list[tuple[set[str], Item]] = []
        super().__init__(roots, only_named=True)

    def _walk(self) -> None:
        super()._walk()
        while named := [entry for entry in self._inside_optimizers if self._names.issuperset(entry[0])]:
            self._inside_optimizers = [each for each in self._inside_optimizers if not self._names.issuperset(each[0])]
            self._queue.extend(item for _, item in named)
            super()._walk()

    def _describe(self, item: Item) -> object:
        value = item.value
        if isinstance(value, Tensor):
            return self._describe_tensor(item, value)
        if id(value) not in self._paths:
            if isinstance(value, Optimizer) and "param_groups" in vars(value):
                return self._describe_optimizer(item, value)
            if isinstance(value, _HOST_GENERATORS):
                self._paths[id(value)] = item.path
                self.generators.append(value)
                return type(value)
            if isinstance(value, nn.Module):
                self._watch_tables(value)
        fact = super()._describe(item)
        if isinstance(value, np.ndarray) and isinstance(fact, tuple):
            self.probes.append(value.tobytes)
        elif isinstance(value, set | deque):
            self.probes.append(lambda: list(map(id, value)))
        elif isinstance(value, list | dict) and id(value) not in self._paths:  # It is too large to look into.
            self.containers.append(value)
            return fact, len(value)
        return fact

    def _describe_tensor(self, item: Item, tensor: Tensor) -> object:
        if is_on_host(tensor):
            self.on_host.append(item)
            return "a tensor on the CPU"
        if not is_on_device(tensor):
            return super()._describe(item)
        self.on_device.append(item)
        if id(tensor) not in self._paths and tensor.requires_grad and tensor.is_leaf:
            self._paths[id(tensor)] = item.path
            self._add_named(item, cells_of(vars(tensor)))
            for name in _torch_private.GRADIENT_HOOKS:
                self.cells.append((Cell(getattr, tensor, name), hooks := getattr(tensor, name)))
                self._add_hooks(item, name, hooks)
        return "a tensor"

    def _add_hooks(self, item: Item, name: str, hooks: dict[int, object] | None) -> None:
        if hooks is not None:
            self._watch(hooks)
        if hooks:
            self._add(item, name, tuple(hooks.values()))

    def _watch_tables(self, module: nn.Module) -> None:
        """The description leaves out a module's empty tables and its hooks' handles, which can change too."""
        for name, cell in cells_of(vars(module)).items():
            if name in MODULE_TABLES:
                table = value_in(cell)
                if "hooks" not in name:
                    self.cells.append((cell, table))
                if isinstance(table, dict) and (not table or "hooks" in name):
                    self._watch(table)

    def _watch(self, table: dict[Any, Any]) -> None:
        self.containers.append(table)
        self.cells += [(cell, value_in(cell)) for cell in cells_of(table).values()]

    def _describe_optimizer(self, item: Item, optimizer: Optimizer) -> object:
        """Its step takes its hyperparameters and counts anew. They count here only if other code names them."""
        self._paths[id(optimizer)] = item.path
        self.optimizers.append(optimizer)
        own = cells_of(vars(optimizer))
        self.cells += [(own[name], value_in(own[name])) for name in ("param_groups", "state")]
        self.containers += optimizer.param_groups, optimizer.state
        for at, group in enumerate(optimizer.param_groups):
            self.cells.append((Cell(operator.getitem, optimizer.param_groups, at), group))
            for name, cell in cells_of(group).items():
                entry = Item(f"{item.path}.param_groups.{at}.{name}", value_in(cell), item.depth, cell)
                self._inside_optimizers.append((set() if name == "params" else {"param_groups", name}, entry))
            for index, parameter in enumerate(group["params"]):
                if isinstance(state := optimizer.state.get(parameter), dict):
                    self.cells.append((Cell(dict.get, optimizer.state, parameter), state))
                    self._add_state(f"{item.path}.state.{at}.{index}", state, type(optimizer) in fused.KINDS)
        self._add(item, "<class>", type(optimizer))
        return type(optimizer)

    def _add_state(self, path: str, state: dict[str, object], is_fused: bool) -> None:
        """The tensors of a fused step are inputs of the recording."""
        for name, cell in cells_of(state).items():
            value = value_in(cell)
            is_input = is_fused and isinstance(value, Tensor) and is_on_device(value)
            names = set() if is_input else {"state", name}
            self._inside_optimizers.append((names, Item(f"{path}.{name}", value, 0, cell)))


class Cells:
    """Many cells, as columns, so that they are read without a line of Python for each."""

    def __init__(self, cells: Sequence[Cell]) -> None:
        self.cells = cells
        self._columns: list[Iterable[Any]] = list(zip(*cells)) or [(), (), ()]

    def read(self) -> Iterable[Any]:
        return map(operator.call, *self._columns)


def _cell_of(item: Item) -> Cell:
    return item.cell or Cell(operator.getitem, (item.value,), 0)


class _Key:
    """Stands for some facts, which would be slow to compare at every call."""


_keys: weakref.WeakValueDictionary[Hashable, _Key] = weakref.WeakValueDictionary()


class Surroundings:
    """What a function can reach from its closure, its globals, and those of its arguments that are objects.

    Equal `facts` mean that the Python does the same, given tensors of the same kinds in the same places.
    """

    def __init__(self, function: object, objects: Sequence[object]) -> None:
        roots = {f"<object {at} of the arguments>": each for at, each in enumerate(objects)}
        with _torch_private.without_function_modes():
            walk = _Walk({"step": function, **roots, "<hooks>": _torch_private.global_module_hooks()})
        self._function, self.facts = function, walk.facts
        #: One object for all surroundings with equal facts.
        self.key = _keys.setdefault(walk.key(), _Key())
        self.optimizers = walk.optimizers
        self.device_generators = [each for each in walk.generators if isinstance(each, XlaGenerator)]
        self.host_generators = [each for each in walk.generators if not isinstance(each, XlaGenerator)]
        #: Where the tensors lie.
        self.on_device = Cells(list(map(_cell_of, walk.on_device)))
        self.on_host = Cells(list(map(_cell_of, walk.on_host)))

        open_cells = {id(item.cell) for item in (*walk.on_device, *walk.on_host)}
        fixed = [(cell, value) for cell, value in walk.cells if id(cell) not in open_cells]
        self._objects = list(objects)
        self._fixed, self._values = Cells([cell for cell, _ in fixed]), [value for _, value in fixed]
        self._empty = [each for each in walk.containers if not len(each)]
        self._filled = [each for each in walk.containers if len(each)]
        self._lengths = list(map(len, self._filled))
        self._probes, self._answers = walk.probes, list(map(operator.call, walk.probes))

    def tensors_if_current(self, objects: Sequence[object]) -> tuple[list[Tensor], list[Tensor]] | None:
        """The tensors on the device and on the CPU, or None if anything else has been replaced, even by an equal."""
        try:
            if not (
                len(objects) == len(self._objects)
                and all(map(operator.is_, objects, self._objects))
                and not any(self._empty)
                and list(map(len, self._filled)) == self._lengths
                and all(map(operator.is_, self._fixed.read(), self._values))
                and list(map(operator.call, self._probes)) == self._answers
            ):
                return None
            on_device, on_host = list(self.on_device.read()), list(self.on_host.read())
            if all(map(is_on_host, on_host)) and not any(map(_is_cpu, on_device)):
                return on_device, on_host
        except _CELL_IS_GONE:
            pass
        return None

    def again(self) -> "Surroundings":
        return Surroundings(self._function, self._objects)

    def still_has(self, tensors: Sequence[Tensor]) -> bool:
        """Whether the cells that were found to hold the device's tensors now hold these."""
        try:
            return all(map(operator.is_, self.on_device.read(), tensors))
        except _CELL_IS_GONE:
            return False

    def change_since(self, earlier: "Surroundings") -> str:
        """The path to one thing that differs."""
        paths = (path for path in (*self.facts, *earlier.facts) if self.facts.get(path) != earlier.facts.get(path))
        return next(paths, "step").replace(".<method>.1", ".self").replace("<global ", "<").replace("'", "")


_is_cpu = operator.attrgetter("is_cpu")
