"""An exported program, which is called on CPU tensors and needs nothing of the model's code."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, field
from typing import Any

import jax
import numpy as np
import torch
from torch import Tensor

from lazyxla import _torch_private
from lazyxla._backend import platform, xla_flags
from lazyxla._engine import random_stream, transfer
from lazyxla._engine.engine import engine
from lazyxla._errors import ExportError
from lazyxla._export import stored

_ERRORS = {error.__name__: error for error in (IndexError, ValueError, torch.linalg.LinAlgError)}


@dataclass
class Interface:
    """How the StableHLO function's flat arguments and results map to the model's, in JSON's terms."""

    #: The function takes a seed last.
    is_random: bool = False
    #: A "weight" by name, or the caller's next leaf with its "name". One that is "fixed" is not passed on.
    inputs: list[dict[str, Any]] = field(default_factory=list)
    #: A result, or one that "writes" a weight or an input. It may be "fixed", a "number", or "rows" and their count.
    outputs: list[dict[str, Any]] = field(default_factory=list)
    #: If there are any, the function's last result is the number of the first that failed, or 0.
    checks: list[Any] = field(default_factory=list)
    #: The nesting of `(args, kwargs)` and of the result, with each leaf's position in its place.
    arguments: Any = None
    results: Any = None


def _children(tree: Any) -> Any:
    """A container's items as a dict or a list, or None for a leaf."""
    if isinstance(tree, Mapping):
        return {str(key): item for key, item in tree.items()}
    items, structure = _torch_private.tree_flatten(tree, is_leaf=lambda item: item is not tree)
    return None if structure.is_leaf() else items


def outline(structure: Any) -> Any:
    def plain(tree: Any) -> Any:
        items = _children(tree)
        if isinstance(items, dict):
            return {key: plain(item) for key, item in items.items()}
        return tree if items is None else list(map(plain, items))

    return plain(_torch_private.tree_unflatten(range(structure.num_leaves), structure))


def _gather(form: Any, given: Any, leaves: dict[int, Any]) -> None:
    if isinstance(form, int):
        leaves[form] = given
        return
    items = _children(given)
    if type(items) is not type(form) or len(items) != len(form) or (type(form) is dict and items.keys() != form.keys()):
        wanted = f"the keys {sorted(form)}" if type(form) is dict else f"{len(form)} items"
        raise TypeError(f"Pass the arguments as they were exported: expected {wanted}, but got {given!r:.100}")
    for key in form if type(form) is dict else range(len(form)):
        _gather(form[key], items[key], leaves)


def _fill(form: Any, leaves: Sequence[Any]) -> Any:
    if isinstance(form, dict):
        return {key: _fill(item, leaves) for key, item in form.items()}
    return leaves[form] if isinstance(form, int) else tuple(_fill(item, leaves) for item in form)


class StableHLOModule:
    """Call it as the model was called. Results are CPU tensors; after `load`, in plain tuples and dicts."""

    def __init__(
        self, exported: jax.export.Exported, interface: Interface, weights: dict[str, Tensor], structure: Any = None
    ) -> None:
        self._exported, self._interface, self._weights, self._structure = exported, interface, weights, structure
        self._function = jax.jit(exported.call, compiler_options=xla_flags.for_platform(platform.name()))
        self._on_device: dict[str, jax.Array] = {}

    def text(self) -> str:
        return self._exported.mlir_module()

    def bytecode(self) -> bytes:
        """In StableHLO's portable form."""
        return self._exported.mlir_module_serialized

    def save(self, folder: str | os.PathLike[str], with_text: bool = True, with_weights: bool = True) -> None:
        """Replaces an earlier export in the folder in one move. Without weights, `load` must be given them."""
        text = self.text() if with_text else None
        stored.write(folder, self._exported, asdict(self._interface), self._weights if with_weights else {}, text)

    @classmethod
    def load(cls, folder: str | os.PathLike[str], weights: Mapping[str, Tensor] | None = None) -> Any:
        """`weights`, by the model's names, take the place of the saved ones."""
        exported, interface, saved = stored.read(folder)
        return cls(
            exported, Interface(**interface), saved | {key: x.detach().cpu() for key, x in (weights or {}).items()}
        )

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        given: dict[int, Any] = {}
        _gather(self._interface.arguments, (args, kwargs), given)
        own = [entry for entry in self._interface.inputs if "name" in entry]
        named = {entry["name"]: given[at] for at, entry in enumerate(own)}
        with jax.enable_x64(True), jax.default_device(platform.of_this_rank().device):
            arrays = [array for entry in self._interface.inputs for array in self._input(entry, named)]
            seed = [np.int64(random_stream.seed_of(engine.random.skip(1 << 32)))] if self._interface.is_random else []
            results = list(map(transfer.to_torch, self._function(*arrays, *seed)))
        if self._interface.checks and (failed := int(results.pop())):
            kind, message = self._interface.checks[failed - 1]
            raise _ERRORS.get(kind, RuntimeError)(message)
        leaves = self._outputs(results, named)
        if self._structure is not None:
            return _torch_private.tree_unflatten(leaves, self._structure)
        return _fill(self._interface.results, leaves)

    def _input(self, entry: dict[str, Any], named: dict[str, Any]) -> list[Any]:
        if name := entry.get("weight"):
            if name not in self._weights:
                raise ExportError(f"The export was saved without its weight {name}. Pass the weights to load.")
            if name not in self._on_device:
                self._on_device[name] = jax.device_put(_host_array(self._weights[name]))
            return [self._on_device[name]]
        value = named[entry["name"]]
        if "fixed" in entry and (isinstance(value, Tensor) or value != entry["fixed"]):
            raise ValueError(f"The argument {entry['name']} was exported as {entry['fixed']!r}, but got {value!r}")
        if "fixed" not in entry and not isinstance(value, Tensor):
            raise TypeError(f"The argument {entry['name']} must be a tensor, but got {type(value).__name__}")
        return [] if "fixed" in entry else [_host_array(value)]

    def _outputs(self, results: list[Tensor], named: dict[str, Any]) -> list[Any]:
        remaining, leaves = iter(results), []
        for entry in self._interface.outputs:
            value = entry["fixed"] if "fixed" in entry else next(remaining)
            if entry.get("rows"):
                value = value[: next(remaining)]
            if "writes" not in entry:
                leaves.append(value.item() if entry.get("number") else value)
            elif entry["writes"] in self._weights:
                self._weights[entry["writes"]] = value
                del self._on_device[entry["writes"]]
            else:
                named[entry["writes"]].detach().copy_(value)
        return leaves


def _host_array(tensor: Tensor) -> np.ndarray[Any, Any]:
    return transfer.as_numpy(tensor.detach().cpu().resolve_conj().resolve_neg().contiguous())
