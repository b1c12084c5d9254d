"""What a function takes from outside, for telling whether a trace of it holds for another call or another layer."""

import abc
import argparse
import contextlib
import dis
import enum
import functools
import numbers
import operator
import os
import site
import sys
import sysconfig
import types
import weakref
from collections import deque
from collections.abc import Callable, Collection, Hashable, Mapping
from dataclasses import dataclass
from typing import Any, Generic, NamedTuple, Protocol

import jax
import numpy as np
import torch
from torch import Tensor, nn

Container = list[Any] | dict[Any, Any] | set[Any]

SCALARS = frozenset((bool, int, float, complex, str, bytes, type(None)))
#: Their text tells all about them. Unlike `==`, it tells 1 from 1.0 and 0.0 from -0.0, and finds NaN equal to itself.
PRINTABLE = (numbers.Number, str, bytes, range, slice, np.generic, np.dtype, torch.dtype, torch.device)
_PLAIN_COLLECTIONS = (tuple, list, dict)
_COLLECTIONS = (*_PLAIN_COLLECTIONS, deque, set, frozenset)
_NAMESPACES = (types.SimpleNamespace, argparse.Namespace)
#: Their own code reads no attribute of a subclass, and calls only its `forward` and its special methods.
_PASSIVE_BASES = (object, nn.Module, abc.ABC, Generic, Protocol, *_NAMESPACES)
#: Code that mentions one of these may read any attribute.
_REFLECTION = frozenset(("getattr", "vars", "__dict__", "asdict", "astuple", "asdict()", "astuple()"))
_CALLED = "()"
#: They name every attribute, and take no part in a call.
_SETUP_METHODS = ("__init__", "__post_init__", "__repr__", "__setstate__", "__setattr__", "__delattr__", "__dir__")
#: Where a module keeps its parameters, buffers, submodules and hooks, and its mode.
MODULE_TABLES = vars(nn.Module()).keys()
_LIBRARY_FOLDERS = (
    *site.getsitepackages(),
    site.getusersitepackages(),
    sysconfig.get_path("stdlib"),
    os.path.dirname(os.path.dirname(__file__)),
)
#: The only globals of an installed library that are looked at. Its tables and registries would cost too much.
_SETTINGS_AND_WEIGHTS = (numbers.Number, str, Tensor, nn.Module)
#: CPython's Py_TPFLAGS_IMMUTABLETYPE, which no class statement sets.
_IMMUTABLE_TYPE = 1 << 8
#: What lies deeper or is larger, such as a data set, counts by its identity.
_MAX_DEPTH, _MAX_ITEMS, _MAX_ELEMENTS = 12, 4096, 1 << 22


def torch_modes() -> Hashable:
    """PyTorch's global state that decides which ops a function records."""
    autocast = [(torch.is_autocast_enabled(device), torch.get_autocast_dtype(device)) for device in ("xla", "cpu")]
    return torch.is_grad_enabled(), torch.get_default_dtype(), *autocast


def contents_of(tensor: Tensor) -> Hashable:
    """Equal for CPU tensors that hold the same bits. A version counter would miss a write through NumPy or `.data`."""
    flat = tensor.detach().to_dense().resolve_conj().resolve_neg().reshape(-1)
    data = flat.clone(memory_format=torch.contiguous_format).view(torch.uint8).numpy().tobytes()
    return tensor.shape, tensor.dtype, tensor.requires_grad, data


class Identity:
    """A part of a key that is equal only for the same object. It holds the object weakly, if the type allows."""

    __slots__ = ("_get", "_id")

    def __init__(self, value: object) -> None:
        self._id = id(value)
        self._get: Callable[[], object]
        try:
            self._get = weakref.ref(value)
        except TypeError:
            self._get = lambda: value

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Identity) and self._id == other._id and self._get() is other._get() is not None

    def __hash__(self) -> int:
        return self._id


class Opaque:
    """The base of lazyxla's own bookkeeping that lies in a user's reach, and takes no part in what a call records."""


class Cell(NamedTuple):
    """Where a value lies, such as an entry of a dict: `read(holder, key)` gives what lies there now."""

    read: Callable[[Any, Any], object]
    holder: Any
    key: Any


@dataclass(slots=True)
class Item:
    """A value that is yet to be described, and how it was reached."""

    path: str
    value: object
    depth: int
    #: None if the value can only be replaced together with its parent.
    cell: Cell | None = None


class Snapshot:
    """Describes a value and all that can be reached from it: items, attributes, closures, defaults and globals.

    `facts` has an entry for each path, such as "f.scale", and is equal for equal copies. A tensor counts by its
    identity, and so does an object that Python cannot look into. Installed libraries' classes are taken as fixed.

    Args:
        roots: the values to describe, each under a name.
        ignored: paths to leave out, with all that lies behind them.
        aliases: by `id`, objects to describe by a name alone.
        only_named: leave out the attributes that no code in reach mentions, such as a trainer's count of steps.
        cpu_values: describe a CPU tensor by its value.
    """

    def __init__(
        self,
        roots: Mapping[str, object],
        ignored: Collection[str] = (),
        aliases: Mapping[int, str] | None = None,
        only_named: bool = False,
        cpu_values: bool = False,
    ) -> None:
        self.facts: dict[str, object] = {}
        #: False if something in reach could change without a change in `facts`.
        self.is_complete = True
        #: The lists, dicts and sets in reach, those behind attributes included.
        self.containers: list[Container] = []
        #: The cells in reach, each with the value that it had.
        self.cells: list[tuple[Cell, object]] = []
        self._ignored, self._only_named, self._cpu_values = ignored, only_named, cpu_values
        self._paths = dict(aliases or {})
        self._names: set[str] = set()
        self._classes: set[type] = set()
        #: Attributes that no code has mentioned so far, by their name.
        self._unnamed: dict[str, list[Item]] = {}
        self._queue = deque(Item(name, value, 0) for name, value in roots.items())
        self._walk()

    def _walk(self) -> None:
        while self._queue:
            item = self._queue.popleft()
            if item.path not in self._ignored:
                if item.cell:
                    self.cells.append((item.cell, item.value))
                self.facts[item.path] = self._describe(item)

    def key(self) -> Hashable:
        return tuple(self.facts.items())

    def changes_since(self, earlier: "Snapshot") -> set[str]:
        """The paths whose facts differ."""
        return {path for path, _ in self.facts.items() ^ earlier.facts.items()}

    def _add(self, parent: Item, name: object, value: object, cell: Cell | None = None) -> None:
        path = f"{parent.path}.{name}"
        if type(value) not in SCALARS:
            self._queue.append(Item(path, value, parent.depth + 1, cell))
        elif path not in self._ignored:
            self.facts[path] = repr(value)
            if cell:
                self.cells.append((cell, value))

    def _describe(self, item: Item) -> object:
        value = item.value
        if type(value) in SCALARS:
            return repr(value)
        if isinstance(value, Opaque):
            return type(value)
        if isinstance(value, Tensor):
            is_copyable = value.is_cpu and not value.requires_grad and value.numel() <= _MAX_ELEMENTS
            return contents_of(value) if self._cpu_values and is_copyable else Identity(value)
        if id(value) in self._paths:
            return "same as", self._paths[id(value)]
        if isinstance(value, nn.Module):  # Modules may nest to any depth.
            self._paths[id(value)], item.depth = item.path, 0
            return self._describe_instance(item)
        if type(value) not in _PLAIN_COLLECTIONS and isinstance(value, PRINTABLE):
            return type(value), repr(value)
        if isinstance(value, np.ndarray) and (value.size <= _MAX_ELEMENTS or item.depth <= 1):
            return value.shape, value.dtype, value.tobytes()
        if item.depth > _MAX_DEPTH or (isinstance(value, _COLLECTIONS) and len(value) > _MAX_ITEMS):
            self.is_complete = False
            return Identity(value)
        if not isinstance(value, tuple | types.MethodType):  # Equal ones are one object or two by chance.
            self._paths[id(value)] = item.path
        return self._describe_items(item, value) if isinstance(value, _COLLECTIONS) else self._describe_object(item)

    def _describe_items(self, item: Item, value: Collection[object]) -> object:
        if isinstance(value, list | dict | set):
            self.containers.append(value)
        if type(value) not in _PLAIN_COLLECTIONS:  # A subclass may have attributes too.
            self._add_attributes(item, cells_of(namespace := getattr(value, "__dict__", {})))
            if not is_library_class(type(value)):
                self.containers.append(namespace)
                self._add_class_of(item)
        if not isinstance(value, dict):
            entries = list(value)
            for at, entry in enumerate(entries):
                self._add(item, at, entry, Cell(operator.getitem, value, at) if isinstance(value, list) else None)
            return type(value), len(entries)
        for at, (key, entry) in enumerate(list(value.items())):
            if type(key) in SCALARS:
                self._add(item, repr(key), entry, Cell(dict.get, value, key))
            else:
                self._add(item, f"<key {at}>", key)
                self._add(item, f"<entry {at}>", entry, Cell(dict.get, value, key))
        return type(value)

    def _describe_object(self, item: Item) -> object:
        value = item.value
        if isinstance(value, types.FunctionType):
            return self._describe_function(item, value)
        if isinstance(value, functools.partial):
            self._add(item, "<partial>", (value.func, value.args, value.keywords))
            return type(value)
        if isinstance(value, types.MethodType):
            self._add(item, "<method>", (value.__func__, value.__self__))
            return type(value)
        if isinstance(value, types.BuiltinMethodType) and not isinstance(value.__self__, types.ModuleType | None):
            self._add(item, "<owner>", value.__self__)
            return value.__qualname__
        if isinstance(value, property | staticmethod | classmethod):
            self._add(item, "<function>", value.fget if isinstance(value, property) else value.__func__)
            return type(value)
        if isinstance(value, types.ModuleType):
            if is_the_users(value):
                self._add_named(item, cells_of(vars(value)))
        elif isinstance(value, type):
            self._add_class(item, value)
        elif not isinstance(value, torch.SymInt | torch.SymFloat | torch.SymBool):
            return self._describe_instance(item)
        return Identity(value)

    def _describe_function(self, item: Item, function: types.FunctionType) -> object:
        code = function.__code__
        is_in_library = _is_in_library(code.co_filename)
        # A library's `getattr`, as in a decorator or a dataclass's methods, is no sign that all attributes are read.
        self._mention(set(_names_in(code)) - _REFLECTION if is_in_library else _names_in(code))
        for name, cell in zip(code.co_freevars, function.__closure__ or ()):
            with contextlib.suppress(ValueError):  # It has not been assigned yet.
                self._add(item, name, cell.cell_contents, Cell(getattr, cell, "cell_contents"))
        if function.__defaults__ or function.__kwdefaults__:
            self._add(item, "<defaults>", (function.__defaults__, function.__kwdefaults__))
        for name in _globals_in(code):
            value = function.__globals__.get(name)
            if not is_in_library or isinstance(value, _SETTINGS_AND_WEIGHTS):
                self._add(item, f"<global {name}>", value, Cell(dict.get, function.__globals__, name))
        if not is_in_library:
            self._add_attributes(item, cells_of(vars(function)))
        return code

    def _describe_instance(self, item: Item) -> object:
        value = item.value
        kind: type = type(value)
        namespace = getattr(value, "__dict__", None)
        if isinstance(namespace, dict):
            self.containers.append(namespace)
        attributes = cells_of(namespace or {})
        for name, slot in _slots_of(kind):
            with contextlib.suppress(AttributeError):
                slot.__get__(value)
                attributes[name] = Cell(object.__getattribute__, value, name)
        if isinstance(value, nn.Module):
            for name in MODULE_TABLES:
                if (cell := attributes.pop(name, None)) and (table := value_in(cell)):
                    self._add(item, name, comparable(name, table))
        if self._only_named and not _is_read_by_library(kind):
            self._add_named(item, attributes)
        else:
            self._add_attributes(item, attributes)
        self._add_class_of(item)
        if _is_all_in_python(kind) and (attributes or callable(value)):  # Without either, it serves as a marker.
            return kind
        self.is_complete &= callable(value) or isinstance(value, jax.Array | enum.Enum)
        return Identity(value)

    def _add_class_of(self, item: Item) -> None:
        if self._only_named and (kind := type(item.value)) not in self._classes:
            self._classes.add(kind)
            self._add(item, "<class>", kind)

    def _add_class(self, item: Item, kind: type) -> None:
        overrides = _called_by_libraries(kind) if self._only_named else ()
        for at, base in enumerate(kind.__mro__):
            if not is_library_class(base):
                owner, members = Item(f"{item.path}.{at}", base, item.depth), self._members_of(base)
                self._add_attributes(owner, {name: members.pop(name) for name in overrides if name in members})
                self._add_named(owner, members)
        if self._only_named:
            self._mention(_names_called_implicitly(kind))

    def _members_of(self, kind: type) -> dict[str, Cell]:
        """Those that could take part in a call."""
        return {name: cell for name, cell in cells_of(vars(kind)).items() if name not in _SETUP_METHODS}

    def _add_attributes(self, item: Item, attributes: Mapping[str, Cell]) -> None:
        for name, cell in attributes.items():
            self._add(item, name, value_in(cell), cell)

    def _add_named(self, item: Item, attributes: Mapping[str, Cell]) -> None:
        """Adds the attributes that code mentions. The others wait, since code that is reached later may do so."""
        for name, cell in attributes.items():
            self._add_once_named(name, Item(f"{item.path}.{name}", value_in(cell), item.depth + 1, cell))

    def _add_once_named(self, name: str, item: Item) -> None:
        # The `step` of `optimizer.step()` says nothing about a trainer's count of that name.
        spelling = name if type(item.value) in SCALARS else name + _CALLED
        if self._is_mentioned(spelling):
            self._queue.append(item)
        else:
            self._unnamed.setdefault(spelling, []).append(item)

    def _is_mentioned(self, name: str) -> bool:
        if name in self._names or name.removesuffix(_CALLED) in self._names:
            return True
        return not (name.startswith("__") or self._names.isdisjoint(_REFLECTION))

    def _mention(self, names: Collection[str]) -> None:
        if not self._names.issuperset(names):
            self._names.update(names)
            for name in list(filter(self._is_mentioned, self._unnamed)):
                self._queue.extend(self._unnamed.pop(name))


def value_in(cell: Cell) -> object:
    return cell.read(cell.holder, cell.key)


def can_put_in(cell: Cell) -> bool:
    return not isinstance(cell.holder, types.MappingProxyType | tuple)


def put_in(cell: Cell, value: object) -> None:
    write = operator.setitem if cell.read in (dict.get, operator.getitem) else object.__setattr__
    write(cell.holder, cell.key, value)


def cells_of(namespace: Mapping[str, object]) -> dict[str, Cell]:
    read = dict.get if isinstance(namespace, dict) else operator.getitem
    return {name: Cell(read, namespace, name) for name in list(namespace)}


def comparable(name: str, attribute: object) -> object:
    """A module's attribute. Its hooks lose the numbers of their handles, which differ for equal hooks."""
    is_hooks = name in MODULE_TABLES and "hooks" in name
    return tuple(attribute.values()) if is_hooks and isinstance(attribute, dict) else attribute


@functools.lru_cache(4096)
def _names_in(code: types.CodeType) -> tuple[str, ...]:
    """The globals and attributes that the code may use. A method that is only called ends in `_CALLED`."""
    inner = [name for part in code.co_consts if isinstance(part, types.CodeType) for name in _names_in(part)]
    texts = [part for part in code.co_consts if isinstance(part, str) and part.isidentifier()]
    own = [
        each.argval + _CALLED * _loads_a_method(each)
        for each in dis.get_instructions(code)
        if each.opcode in dis.hasname
    ]
    return tuple(dict.fromkeys([*own, *inner, *texts]))


def _loads_a_method(instruction: dis.Instruction) -> bool:
    """Python 3.12 merged the two instructions, and tells them apart by the argument's lowest bit."""
    if sys.version_info < (3, 12):
        return instruction.opname == "LOAD_METHOD"
    return instruction.opname == "LOAD_ATTR" and bool((instruction.arg or 0) & 1)


@functools.lru_cache(4096)
def _globals_in(code: types.CodeType) -> tuple[str, ...]:
    """The globals that the code may use."""
    if "globals" in code.co_names:
        return _names_in(code)
    inner = [name for part in code.co_consts if isinstance(part, types.CodeType) for name in _globals_in(part)]
    own = [each.argval for each in dis.get_instructions(code) if each.opname.endswith(("_GLOBAL", "_NAME"))]
    return tuple(dict.fromkeys([*own, *inner]))


@functools.lru_cache(1024)
def _names_called_implicitly(kind: type) -> tuple[str, ...]:
    """The methods that Python or `nn.Module` calls without naming them in the user's code."""
    special = [name for name in dir(kind) if name.startswith("__") and callable(getattr(kind, name, None))]
    return "forward", *special


@functools.lru_cache(1024)
def _called_by_libraries(kind: type) -> tuple[str, ...]:
    """The members of its libraries' bases, such as an autograd function's `backward`, which a user may override."""
    bases = [base for base in kind.__mro__ if is_library_class(base) and base not in _PASSIVE_BASES]
    if issubclass(kind, torch.optim.Optimizer):  # They are for its step, which is not looked into, and for checkpoints.
        return ()
    return tuple({name: None for base in bases for name in vars(base) if not name.startswith("__")})


@functools.lru_cache(1024)
def _is_all_in_python(kind: type) -> bool:
    """Whether an instance is no more than its attributes. Types in C, such as that of `torch.relu`, hide state."""
    constructor: object = kind.__new__
    return kind in _NAMESPACES or (constructor is object.__new__ and not kind.__flags__ & _IMMUTABLE_TYPE)


@functools.lru_cache(1024)
def _slots_of(kind: type) -> list[tuple[str, types.MemberDescriptorType]]:
    members = [member for base in kind.__mro__ if "__slots__" in vars(base) for member in vars(base).items()]
    return [(name, member) for name, member in members if isinstance(member, types.MemberDescriptorType)]


def is_the_users(value: types.FunctionType | types.ModuleType) -> bool:
    file = vars(value).get("__file__") if isinstance(value, types.ModuleType) else value.__code__.co_filename
    return bool(file and not _is_in_library(file))


def _is_in_library(file: str) -> bool:
    return file.startswith(_LIBRARY_FOLDERS)


@functools.lru_cache(1024)
def is_library_class(kind: type) -> bool:
    if kind.__module__ in sys.builtin_module_names:
        return True
    return _is_in_library(getattr(sys.modules.get(kind.__module__), "__file__", None) or "")


@functools.lru_cache(1024)
def _is_read_by_library(kind: type) -> bool:
    """Whether code that is not looked into may read its attributes, as that of `nn.Dropout` reads `p`."""
    return any(is_library_class(base) for base in kind.__mro__ if base not in _PASSIVE_BASES)
