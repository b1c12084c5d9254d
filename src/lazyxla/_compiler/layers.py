"""A stack of equal layers as a scan over their stacked parameters."""

import contextlib
import functools
from collections.abc import Iterable, Iterator
from typing import Any, NoReturn

import torch
from torch import Tensor, nn

from lazyxla import _torch_private
from lazyxla._compiler import control_flow, functions, outer
from lazyxla._compiler.tracer import Untraceable
from lazyxla._device import storage


class _Differs:
    """Stands in for an attribute that differs among the layers, such as their index, while the first is traced."""

    def _refuse(self, *_: Any) -> NoReturn:
        raise Untraceable("it uses an attribute that differs among the layers")

    __bool__ = __eq__ = __hash__ = __repr__ = __index__ = __getattr__ = _refuse


def _tensors(layer: nn.Module) -> dict[str, Tensor]:
    return dict(layer.named_parameters(remove_duplicate=False)) | dict(layer.named_buffers(remove_duplicate=False))


def _table(layer: nn.Module, name: str) -> tuple[dict[str, Any], str]:
    path, _, own = name.rpartition(".")
    return _torch_private.table_with(layer.get_submodule(path), own), own


def _differing_attributes(layers: list[nn.Module]) -> list[str]:
    names = []
    for (path, first), *others in zip(*(layer.named_modules() for layer in layers)):
        for name, value in vars(first).items():
            theirs = [vars(other).get(name) for _, other in others]
            is_same = type(value) not in (*outer.SCALARS, tuple) or all(each == value for each in theirs)
            if isinstance(value, Tensor):
                is_same = all(each is value for each in theirs)
            if not is_same and (value is None or any(each is None for each in theirs)):
                raise Untraceable(f"{name} is None in only some of the layers")
            names += [] if is_same else [f"{path}.{name}"]
    return names


@contextlib.contextmanager
def _restoring(layer: nn.Module, names: Iterable[str]) -> Iterator[None]:
    saved = [(table, own, table[own]) for table, own in (_table(layer, name) for name in names)]
    try:
        yield
    finally:
        for table, own, value in saved:
            table[own] = value


def scan_layers(layers: Iterable[nn.Module], x: Any, *, pure: bool = False) -> Any:
    """Applies layers of one structure in turn, compiling only one. The first layer's code and hooks stand for all."""
    layers = list(layers)
    states = list(map(_tensors, layers))
    forms = [
        ([(name, x.shape, x.dtype) for name, x in state.items()], list(map(type, layer.modules())))
        for state, layer in zip(states, layers)
    ]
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
    first, differing = layers[0], _differing_attributes(layers)
    buffers = [name for name, _ in first.named_buffers(remove_duplicate=False)]

    def apply(carry: Any, state: dict[str, Tensor]) -> tuple[Any, dict[str, Tensor]]:
        """Leaves the stand-ins in place, since a checkpoint runs the layer again while the gradient is traced."""
        state |= {name: state[name].clone() for name in buffers}
        before = {name: storage.contents(state[name])[0] for name in buffers}
        for name, value in (*state.items(), *((name, _Differs()) for name in differing)):
            table, own = _table(first, name)
            table[own] = value
        result, after = first(carry), _tensors(first)
        return result, {name: after[name] for name in buffers if storage.contents(after[name])[0] is not before[name]}

    stacked = {name: torch.stack([state[name] for state in states]) for name in states[0]}
    with _restoring(first, [*stacked, *differing]):
        result, written = control_flow.traced_scan(apply, x, stacked, first if pure else None)
    for name, rows in written.items():
        for state, row in zip(states, rows.detach()):
            state[name].copy_(row)
    return result
