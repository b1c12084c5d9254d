"""The Python state within a step's reach, and a quick test that it has not changed."""

import dataclasses
import hashlib
import inspect
import itertools
import operator
import random
import re
import sys
import traceback
import types
import weakref
from collections import deque
from collections.abc import Callable, Collection, Hashable, Iterable, Mapping, Sequence
from typing import Any

import numpy as np
from torch import Tensor, nn
from torch.optim import Optimizer

from lazyxla import _torch_private
from lazyxla._frontend import callers, storage
from lazyxla._frontend.generator import Builtin, XlaGenerator
from lazyxla._frontend.optimizers import fused
from lazyxla._frontend.slot import slot_of
from lazyxla._staging.capture.arguments import is_on_device, is_on_host
from lazyxla._staging.capture.tensors import StateCensus, refuse_sparse
from lazyxla._staging.python_state import MODULE_TABLES, SCALARS, Cell, Item, Snapshot, cells_of, is_the_users, value_in
from lazyxla._torch_private.sparse import is_sparse, parts_of

#: What reading a cell raises once it is gone, or holds no tensor any more.
_CELL_IS_GONE = (LookupError, AttributeError, ValueError)
#: The tables of a module that no call looks at, or that only change together with another.
_IRRELEVANT_TABLES = re.compile("state_dict|persistent|kwargs|always_called|is_full")
_HOST_GENERATORS = (random.Random, np.random.RandomState, np.random.Generator, Builtin)
#: A step calls these on modules and optimizers, and a trainer's loop often has one of the names too.
_NAMES_OF_LOOPS = ("train", "eval", "step")

_is_leaf, _requires_grad = operator.attrgetter("is_leaf"), operator.attrgetter("requires_grad")


class _Walk(Snapshot):
    """A snapshot whose facts leave open what a replay takes anew: tensors, hyperparameters and random states.

    Args:
        loops: the code of methods that call the step, and so are no part of it.
    """

    def __init__(self, roots: Mapping[str, object], loops: Collection[types.CodeType]) -> None:
        self._loops = loops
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

    def _members_of(self, kind: type) -> dict[str, Cell]:
        self.containers.append(vars(kind))  # type: ignore[arg-type]
        members = super()._members_of(kind)
        if dataclasses.is_dataclass(kind):  # The methods that were generated for it name every field.
            members = {name: cell for name, cell in members.items() if not _is_generated(value_in(cell))}
        for name in _NAMES_OF_LOOPS:
            method = vars(kind).get(name)
            if inspect.isfunction(method) and getattr(inspect.unwrap(method), "__code__", None) in self._loops:
                del members[name]
        return members

    def _describe(self, item: Item) -> object:
        value = item.value
        if isinstance(value, Tensor):
            return self._describe_tensor(item, value)
        if isinstance(value, types.FunctionType) and value.__code__ is callers.OPTIMIZER_STEP:
            return "an optimizer's step"  # Its Python runs on every call, or is known.
        if id(value) not in self._paths:
            if isinstance(value, Optimizer) and "param_groups" in vars(value):
                return self._describe_optimizer(item, value)
            if isinstance(value, _HOST_GENERATORS):
                self._paths[id(value)] = item.path
                self.generators.append(value)
                return type(value)
            if isinstance(value, nn.Module):
                self._watch_tables(value)
            elif isinstance(value, types.FunctionType | types.ModuleType) and is_the_users(value):
                self.containers.append(vars(value))  # It may gain an attribute.
        fact = super()._describe(item)
        if isinstance(value, np.ndarray) and isinstance(fact, tuple):
            self.probes.append(value.tobytes)
            return *fact[:-1], hashlib.blake2b(fact[-1]).digest()  # Each key that is remembered keeps its facts.
        if isinstance(value, set | deque):
            self.probes.append(lambda: list(map(id, value)))
        elif isinstance(value, list | dict) and id(value) not in self._paths:  # It is too large to look into.
            self.containers.append(value)
            return fact, len(value)
        return fact

    def _describe_tensor(self, item: Item, tensor: Tensor) -> object:
        if is_on_host(tensor):
            self.on_host.append(item)
            return "a tensor on the CPU"
        if is_sparse(tensor) and storage.is_xla(tensor):
            # Its parts are found as hidden slots, but an in-place op may give it others.
            refuse_sparse([tensor] if tensor.requires_grad else [])
            self.probes.append(lambda: _slots_of_parts(tensor))
            return super()._describe(item), _slots_of_parts(tensor)
        if not is_on_device(tensor):
            return super()._describe(item)
        self.on_device.append(item)
        if id(tensor) not in self._paths and all(_have_own_state([tensor])):
            self._paths[id(tensor)] = item.path
            self.containers.append(vars(tensor))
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
            if name in MODULE_TABLES and not _IRRELEVANT_TABLES.search(name):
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
        self.cells += [(cell, value_in(cell)) for cell in map(own.pop, ("param_groups", "state"))]
        self._add_named(item, own)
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


def _have_own_state(tensors: Sequence[Tensor]) -> Iterable[bool]:
    """Whether each has attributes, or could have hooks. Any other tensor can take the place of another."""
    trained = map(operator.and_, map(_requires_grad, tensors), map(_is_leaf, tensors))
    return map(operator.or_, trained, map(bool, map(vars, tensors)))


def _slots_of_parts(tensor: Tensor) -> Hashable:
    return tensor.shape, *(weakref.ref(slot_of(part)) for part in parts_of(tensor))


def _is_generated(member: object) -> bool:
    return inspect.isfunction(member) and member.__code__.co_filename == "<string>" and member.__name__.startswith("__")


def _loops_in_progress() -> set[types.CodeType]:
    codes = (frame.f_code for frame, _ in traceback.walk_stack(sys._getframe()))
    return {code for code in codes if code.co_name in _NAMES_OF_LOOPS}


def _cell_of(item: Item) -> Cell:
    return item.cell or Cell(operator.getitem, (item.value,), 0)


class _Key:
    """Stands for some facts, which would be slow to compare at every call."""


_keys: weakref.WeakValueDictionary[Hashable, _Key] = weakref.WeakValueDictionary()


class Surroundings:
    """What a function can reach from its closure, its globals, and those of its arguments that are objects.

    Equal `facts` mean that the Python does the same, given tensors of the same kinds in the same places.
    """

    def __init__(self, function: object, objects: Sequence[object], loops: set[types.CodeType] | None = None) -> None:
        self._loops = _loops_in_progress() if loops is None else loops
        roots = {f"<object {at} of the arguments>": each for at, each in enumerate(objects)}
        with _torch_private.without_function_modes():
            walk = _Walk({"step": function, **roots, "<hooks>": _torch_private.global_module_hooks()}, self._loops)
        self._function, self.facts = function, walk.facts
        #: One object for all surroundings with equal facts.
        self.key = _keys.setdefault(walk.key(), _Key())
        self.optimizers = walk.optimizers
        #: That of the last call. It holds the tensors, so set it to None before a step replaces any.
        self.census: StateCensus | None = None
        self.device_generators = [each for each in walk.generators if isinstance(each, XlaGenerator)]
        self.host_generators = [each for each in walk.generators if not isinstance(each, XlaGenerator)]
        #: Where the tensors lie.
        self.on_device = Cells(list(map(_cell_of, walk.on_device)))
        self.on_host = Cells(list(map(_cell_of, walk.on_host)))

        open_cells = {id(item.cell) for item in (*walk.on_device, *walk.on_host)}
        fixed = [(cell, value) for cell, value in walk.cells if id(cell) not in open_cells]
        self._objects = list(objects)
        tensors: list[Any] = [item.value for item in walk.on_device]
        #: By cell, whether the facts depend on which tensor it holds; and those tensors.
        self._is_pinned = list(_have_own_state(tensors))
        self._pinned = list(itertools.compress(tensors, self._is_pinned))
        #: The cells that must keep holding the same objects.
        self.fixed, self._values = Cells([cell for cell, _ in fixed]), [value for _, value in fixed]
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
                and all(map(operator.is_, self.fixed.read(), self._values))
                and list(map(operator.call, self._probes)) == self._answers
            ):
                return None
            on_device, on_host = list(self.on_device.read()), list(self.on_host.read())
            if self.census and not self.census.still_holds_for(on_device):
                self.census = None
            if all(map(is_on_host, on_host)) and (self.census or self._were_described(on_device)):
                return on_device, on_host
        except _CELL_IS_GONE:
            pass
        return None

    def _were_described(self, on_device: list[Tensor]) -> bool:
        """Whether the facts hold for these tensors, which may have replaced others."""
        return (
            all(map(is_on_device, on_device))
            and all(map(operator.is_, itertools.compress(on_device, self._is_pinned), self._pinned))
            and all(itertools.compress(self._is_pinned, _have_own_state(on_device)))
        )

    def keeps_garbage(self) -> bool:
        """Whether the program has replaced an object, such as a model, which these cells would keep alive."""
        try:
            pairs = zip(self._values, self.fixed.read())
            if any(old is not new and type(old) not in SCALARS for old, new in pairs):
                return True
            return not self._were_described(list(self.on_device.read()))
        except _CELL_IS_GONE:
            return True

    def census_of(self, on_device: list[Tensor]) -> StateCensus:
        """For the tensors that `tensors_if_current` has just given."""
        self.census = self.census or StateCensus(on_device)
        return self.census

    def again(self) -> "Surroundings":
        return Surroundings(self._function, self._objects, self._loops)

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
