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
from lazyxla._staging import python_state
from lazyxla._staging.control_flow import note_op_by_op, traced_scan
from lazyxla._staging.purity import PurityPromise
from lazyxla._staging.python_state import Container, Snapshot
from lazyxla._staging.tracer import Untraceable

#: The path of a submodule, and the name of one of its attributes.
Attribute = tuple[str, str]


def _tensors(layer: nn.Module) -> dict[str, Tensor]:
    return dict(layer.named_parameters(remove_duplicate=False)) | dict(layer.named_buffers(remove_duplicate=False))


def _structure(layer: nn.Module) -> tuple[object, ...]:
    """The submodules' types, and which of them are one module under two names."""
    everywhere = tuple((path, type(module)) for path, module in layer.named_modules(remove_duplicate=False))
    return everywhere, tuple(path for path, _ in layer.named_modules())


class _Attributes:
    """A layer's attributes and hooks. They are equal for equal copies, such as methods bound each to its own layer."""

    def __init__(self, layer: nn.Module) -> None:
        modules = dict(layer.named_modules())
        aliases = {id(module): path for path, module in modules.items()}
        self._values: dict[Attribute, object] = {}
        self._containers: list[Container] = list(map(vars, modules.values()))
        for path, module in modules.items():
            for name, value in vars(module).items():
                if type(value) in python_state.SCALARS:
                    self._values[path, name] = repr(value)
                elif name not in python_state.MODULE_TABLES or (value and "hooks" in name):
                    state = Snapshot({"": python_state.comparable(name, value)}, aliases=aliases, cpu_values=True)
                    self._values[path, name] = state.key()
                    self._containers += state.containers

    def differences_from(self, other: "_Attributes") -> set[Attribute]:
        if self._values == other._values:  # A shortcut for the usual case, since each call compares every layer.
            return set()
        return {attribute for attribute, _ in self._values.items() ^ other._values.items()}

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


def _forbid(layer: nn.Module, attributes: Sequence[Attribute], undo: contextlib.ExitStack) -> list[str]:
    """Makes each use of these attributes raise. Returns a list that collects the messages, which a layer may catch.

    It gives the modules a subclass with properties, because a stand-in for a value would miss `is None`.
    """
    refusals: list[str] = []

    def forbidden(attribute: Attribute) -> property:
        def refuse(*_: object) -> NoReturn:
            refusals.append(f"it uses {'.'.join(filter(None, attribute))}, which differs among the layers")
            raise Untraceable(refusals[-1])

        return property(refuse, refuse, refuse)

    for path in {path for path, _ in attributes}:
        module = layer.get_submodule(path)
        kind = type(module)
        properties = {name: forbidden((path, name)) for owner, name in attributes if owner == path}
        module.__class__ = type(kind.__name__, (kind,), properties | {"__module__": kind.__module__})
        undo.callback(object.__setattr__, module, "__class__", kind)
    return refusals


def _replace(layer: nn.Module, tensors: dict[str, Tensor], undo: contextlib.ExitStack) -> None:
    """Gives the layer other parameters and buffers."""
    for full_name, tensor in tensors.items():
        path, _, name = full_name.rpartition(".")
        table = _torch_private.table_with(layer.get_submodule(path), name)
        undo.callback(table.__setitem__, name, table[name])
        table[name] = tensor


def scan_layers(layers: Iterable[nn.Module], x: Any, *, pure: bool = False) -> Any:
    """Applies layers of one structure in turn, compiling only one.

    Layers that differ in a submodule's type, a hook or an attribute that their code uses run as a plain loop.
    """
    layers = list(layers)
    states = list(map(_tensors, layers))
    types = [[(name, x.shape, x.dtype) for name, x in state.items()] for state in states]
    for at, own_types in enumerate(types):
        if own_types != types[0]:
            raise ValueError(f"scan_layers needs layers of one structure, but layer {at} differs from layer 0")
    if layers and any(map(storage.is_xla, states[0].values())):
        try:
            return _scan_first_layer(layers, states, x, pure)
        except Untraceable as error:
            note_op_by_op("scan_layers", error)
    return functools.reduce(lambda carry, layer: layer(carry), layers, x)


def _scan_first_layer(layers: list[nn.Module], states: list[dict[str, Tensor]], x: object, pure: bool) -> object:
    """Traces the first layer alone, with a row of the stacked `states` in place of its parameters and buffers."""
    if len(set(map(_structure, layers))) > 1:
        raise Untraceable("the layers differ in their submodules")
    if not all(storage.is_xla(tensor) for state in states for tensor in state.values()):
        raise Untraceable("a parameter or buffer is not on the xla device")
    first, attributes = layers[0], _Attributes(layers[0])
    differing = sorted({name for layer in layers[1:] for name in _Attributes(layer).differences_from(attributes)})
    buffers = [name for name, _ in first.named_buffers(remove_duplicate=False)]
    owners = Counter(id(state[name]) for state in states for name in buffers)
    shared = [name for name in buffers if any(owners[id(state[name])] > 1 for state in states)]
    undo = contextlib.ExitStack()

    def apply(carry: object, state: dict[str, Tensor]) -> tuple[object, dict[str, Tensor]]:
        """Leaves the stand-ins in place, since a checkpoint runs the layer again while the gradient is traced."""
        state |= {name: state[name].clone() for name in buffers}
        before = {name: slot_of(state[name]).node for name in buffers}
        _replace(first, state, undo)
        refusals = _forbid(first, differing, undo)
        result, after = first(carry), _tensors(first)
        if refusals:
            raise Untraceable(refusals[0])
        with _torch_private.without_function_modes():
            if changed := _Attributes(first).differences_from(attributes):
                raise Untraceable(f"it changes {min(changed)[1]}, and would do so for one layer only")
        written = {name: after[name] for name in buffers if slot_of(after[name]).node is not before[name]}
        if not written.keys().isdisjoint(shared):
            raise Untraceable("it writes to a buffer that is shared")
        return result, written

    stacked = {name: torch.stack([state[name] for state in states]) for name in states[0]}
    promise = PurityPromise(first, first, (*differing, *shared)) if pure else None
    with attributes.undone_on_error():
        result, written = traced_scan(apply, x, stacked, promise, undo)
    for name, rows in written.items():
        for state, row in zip(states, rows.detach()):
            state[name].copy_(row)
    return result
