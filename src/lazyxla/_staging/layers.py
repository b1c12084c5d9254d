"""A stack of equal layers as a scan over their stacked parameters."""

import contextlib
import copy
import functools
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NoReturn

import torch
from torch import Tensor, nn

from lazyxla import _torch_private
from lazyxla._frontend import storage
from lazyxla._frontend.slot import slot_of
from lazyxla._staging import control_flow, functions, python_state
from lazyxla._staging.tracer import Untraceable

#: The path of a submodule, and the name of one of its attributes.
Attribute = tuple[str, str]


def _tensors(layer: nn.Module) -> dict[str, Tensor]:
    return dict(layer.named_parameters(remove_duplicate=False)) | dict(layer.named_buffers(remove_duplicate=False))


def _table(layer: nn.Module, name: str) -> tuple[dict[str, Any], str]:
    path, _, own = name.rpartition(".")
    return _torch_private.table_with(layer.get_submodule(path), own), own


def _structure(layer: nn.Module) -> tuple[object, ...]:
    """The submodules' types, and which of them are one module under two names."""
    everywhere = tuple((path, type(module)) for path, module in layer.named_modules(remove_duplicate=False))
    return everywhere, tuple(path for path, _ in layer.named_modules())


class _PythonState:
    """A layer's attributes and hooks. They are equal for equal copies, such as methods bound each to its own layer."""

    def __init__(self, layer: nn.Module) -> None:
        modules = dict(layer.named_modules())
        aliases = {id(module): path for path, module in modules.items()}
        self.attributes: dict[Attribute, object] = {}
        self._containers: list[Any] = list(map(vars, modules.values()))
        for path, module in modules.items():
            for name, value in vars(module).items():
                if type(value) in python_state.SCALARS:
                    self.attributes[path, name] = repr(value)
                elif name not in python_state.MODULE_TABLES or (value and "hooks" in name):
                    state = python_state.State(
                        {"": python_state.comparable(name, value)}, aliases=aliases, cpu_values=True
                    )
                    self.attributes[path, name] = state.key()
                    self._containers += state.containers

    def differences_from(self, other: "_PythonState") -> set[Attribute]:
        if self.attributes == other.attributes:
            return set()
        return {attribute for attribute, _ in self.attributes.items() ^ other.attributes.items()}

    @contextlib.contextmanager
    def undone_on_error(self) -> Iterator[None]:
        """Takes back what a failed trace appended or assigned, since the plain loop will do it again."""
        copies = list(map(copy.copy, self._containers))
        try:
            yield
        except Untraceable:
            for container, before in zip(self._containers, copies):
                if _identities(container) != _identities(before):
                    container.clear()
                    (container.extend if isinstance(container, list) else container.update)(before)
            raise


def _identities(container: Iterable[object]) -> list[int]:
    return list(map(id, [*container, *container.values()] if isinstance(container, dict) else container))


@contextlib.contextmanager
def _watching(layer: nn.Module, attributes: Sequence[Attribute], used: list[Attribute]) -> Iterator[None]:
    """Notes in `used` each use of these attributes. A stand-in for a value would miss `is None`."""

    def watch(attribute: Attribute) -> property:
        def refuse(*_: object) -> NoReturn:
            used.append(attribute)
            raise _differs(attribute)

        return property(refuse, refuse, refuse)

    with contextlib.ExitStack() as stack:
        for path in {path for path, _ in attributes}:
            module = layer.get_submodule(path)
            kind = type(module)
            properties = {name: watch((path, name)) for owner, name in attributes if owner == path}
            module.__class__ = type(kind.__name__, (kind,), properties | {"__module__": kind.__module__})
            stack.callback(object.__setattr__, module, "__class__", kind)
        yield


def _differs(attribute: Attribute) -> Untraceable:
    return Untraceable(f"it uses {'.'.join(filter(None, attribute))}, which differs among the layers")


@contextlib.contextmanager
def _replacing(layer: nn.Module, tensors: dict[str, Tensor]) -> Iterator[None]:
    saved = [(table, own, table[own]) for table, own in (_table(layer, name) for name in tensors)]
    try:
        for (table, own, _), tensor in zip(saved, tensors.values()):
            table[own] = tensor
        yield
    finally:
        for table, own, value in saved:
            table[own] = value


def scan_layers(layers: Iterable[nn.Module], x: Any, *, pure: bool = False) -> Any:
    """Applies layers of one structure in turn, compiling only one.

    Layers that differ in a submodule's type, a hook or an attribute that their code uses run as a plain loop.
    """
    layers = list(layers)
    states = list(map(_tensors, layers))
    forms = [[(name, x.shape, x.dtype) for name, x in state.items()] for state in states]
    for at, form in enumerate(forms):
        if form != forms[0]:
            raise ValueError(f"scan_layers needs layers of one structure, but layer {at} differs from layer 0")
    if layers and any(map(storage.is_xla, states[0].values())):
        try:
            return _scanned(layers, states, x, pure)
        except Untraceable as error:
            functions.note_op_by_op("scan_layers", error)
    return functools.reduce(lambda carry, layer: layer(carry), layers, x)


def _scanned(layers: list[nn.Module], states: list[dict[str, Tensor]], x: Any, pure: bool) -> Any:
    if len(set(map(_structure, layers))) > 1:
        raise Untraceable("the layers differ in their submodules")
    if not all(storage.is_xla(tensor) for state in states for tensor in state.values()):
        raise Untraceable("a parameter or buffer is not on the xla device")
    first, layer_state = layers[0], _PythonState(layers[0])
    differing = sorted({name for layer in layers[1:] for name in _PythonState(layer).differences_from(layer_state)})
    buffers = [name for name, _ in first.named_buffers(remove_duplicate=False)]
    owners = Counter(id(state[name]) for state in states for name in buffers)
    shared = [name for name in buffers if any(owners[id(state[name])] > 1 for state in states)]
    stand_ins = contextlib.ExitStack()
    used: list[Attribute] = []

    def apply(carry: Any, state: dict[str, Tensor]) -> tuple[Any, dict[str, Tensor]]:
        """Leaves the stand-ins in place, since a checkpoint runs the layer again while the gradient is traced."""
        state |= {name: state[name].clone() for name in buffers}
        before = {name: slot_of(state[name]).node for name in buffers}
        stand_ins.enter_context(_replacing(first, state))
        stand_ins.enter_context(_watching(first, differing, used))
        result, after = first(carry), _tensors(first)
        if used:  # The layer caught the error.
            raise _differs(used[0])
        with _torch_private.without_function_modes():
            if changed := _PythonState(first).differences_from(layer_state):
                raise Untraceable(f"it changes {min(changed)[1]}, and would do so for one layer only")
        written = {name: after[name] for name in buffers if slot_of(after[name]).node is not before[name]}
        if not written.keys().isdisjoint(shared):
            raise Untraceable("it writes to a buffer that is shared")
        return result, written

    stacked = {name: torch.stack([state[name] for state in states]) for name in states[0]}
    promise = functions.Pure(first, (*differing, *shared)) if pure else None
    with layer_state.undone_on_error():
        result, written = control_flow.traced_scan(apply, x, stacked, promise, stand_ins)
    for name, rows in written.items():
        for state, row in zip(states, rows.detach()):
            state[name].copy_(row)
    return result
