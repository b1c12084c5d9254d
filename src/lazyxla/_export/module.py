"""An exported program, which is called on CPU tensors and needs nothing of the model's code."""

import os
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass, field
from typing import Any, Self, TypeAlias, TypedDict

import jax
import numpy as np
import torch
from jax.export import Exported
from jax.typing import ArrayLike
from torch import Tensor

from lazyxla import _torch_private
from lazyxla._backend import platform, xla_flags
from lazyxla._engine import random_stream, transfer
from lazyxla._engine.engine import engine
from lazyxla._errors import ExportError
from lazyxla._export import stored
from lazyxla._torch_private import TreeSpec

_ERRORS = {error.__name__: error for error in (IndexError, ValueError, torch.linalg.LinAlgError)}


#: How a tree nests, in JSON's terms, with each leaf's position in its place: `((x, y), {})` is `[[0, 1], {}]`.
Outline: TypeAlias = "int | list[Outline] | dict[str, Outline]"


class Input(TypedDict, total=False):
    """A weight, or the caller's next leaf with its name. A leaf that was exported as fixed is only compared."""

    weight: str
    name: str
    fixed: object


class Output(TypedDict, total=False):
    """A result, or the new value of the weight or input that the model writes. It is an array unless it is fixed."""

    writes: str
    fixed: object
    #: The caller gets a Python number.
    number: bool
    #: The array is padded, and a second array has the number of its real rows.
    rows: bool


@dataclass
class Interface:
    """How the StableHLO function's flat arguments and results map to the model's. It is saved as JSON."""

    #: The function takes a seed last.
    is_random: bool = False
    inputs: list[Input] = field(default_factory=list)
    outputs: list[Output] = field(default_factory=list)
    #: Errors' types and messages. If there are any, the last result is the number of the first that failed, or 0.
    checks: list[tuple[str, str]] = field(default_factory=list)
    #: Of `(args, kwargs)`, and of what the model returns.
    arguments: Outline = 0
    results: Outline = 0


def _children(tree: object) -> dict[str, object] | list[object] | None:
    """A container's items, or None for a leaf."""
    if isinstance(tree, Mapping):
        return {str(key): item for key, item in tree.items()}
    items, structure = _torch_private.tree_flatten(tree, is_leaf=lambda item: item is not tree)
    return None if structure.is_leaf() else items


def outline_of(structure: TreeSpec) -> Outline:
    """A `TreeSpec` may name the model's own classes, which a saved export must do without."""

    def plain(tree: Any) -> Outline:
        items = _children(tree)
        if isinstance(items, dict):
            return {key: plain(item) for key, item in items.items()}
        return int(tree) if items is None else list(map(plain, items))

    return plain(_torch_private.tree_unflatten(range(structure.num_leaves), structure))


def _leaves_of(tree: object, outline: Outline) -> Iterator[tuple[int, object]]:
    """Each leaf of the caller's tree, with its position."""
    if isinstance(outline, int):
        yield outline, tree
        return
    items = _children(tree)
    if isinstance(outline, dict) and isinstance(items, dict) and items.keys() == outline.keys():
        parts = [(items[key], inner) for key, inner in outline.items()]
    elif isinstance(outline, list) and isinstance(items, list) and len(items) == len(outline):
        parts = list(zip(items, outline))
    else:
        wanted = f"the keys {sorted(outline)}" if isinstance(outline, dict) else f"{len(outline)} items"
        raise TypeError(f"Pass the arguments as they were exported: expected {wanted}, but got {tree!r:.100}")
    for item, inner in parts:
        yield from _leaves_of(item, inner)


def _fill(outline: Outline, leaves: Sequence[object]) -> object:
    if isinstance(outline, dict):
        return {key: _fill(inner, leaves) for key, inner in outline.items()}
    return leaves[outline] if isinstance(outline, int) else tuple(_fill(inner, leaves) for inner in outline)


class StableHLOModule:
    """Call it as the model was called. Results are CPU tensors; after `load`, in plain tuples and dicts."""

    def __init__(
        self, exported: Exported, interface: Interface, weights: dict[str, Tensor], structure: TreeSpec | None = None
    ) -> None:
        self._exported, self._interface, self._weights, self._structure = exported, interface, weights, structure
        self._function = jax.jit(exported.call, compiler_options=xla_flags.for_platform(platform.name()))
        self._on_device: dict[str, jax.Array] = {}

    def text(self) -> str:
        """The program as MLIR, for reading."""
        return str(self._exported.mlir_module())

    def bytecode(self) -> bytes:
        """The program in StableHLO's portable form."""
        return self._exported.mlir_module_serialized

    def save(self, folder: str | os.PathLike[str], with_text: bool = True, with_weights: bool = True) -> None:
        """Replaces an earlier export in the folder in one move. Without weights, `load` must be given them."""
        text = self.text() if with_text else None
        stored.write(folder, self._exported, asdict(self._interface), self._weights if with_weights else {}, text)

    @classmethod
    def load(cls, folder: str | os.PathLike[str], weights: Mapping[str, Tensor] | None = None) -> Self:
        """Opens a saved export. `weights`, by the model's names, take the place of the saved weights."""
        exported, interface, saved = stored.read(folder)
        given = {name: x.detach().cpu() for name, x in (weights or {}).items()}
        return cls(exported, Interface(**interface), saved | given)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        names = [entry["name"] for entry in self._interface.inputs if "name" in entry]
        named = {names[position]: leaf for position, leaf in _leaves_of((args, kwargs), self._interface.arguments)}
        engine.start()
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

    def _input(self, entry: Input, named: dict[str, object]) -> list[ArrayLike]:
        """The array that the function takes for this entry, if it takes one."""
        if name := entry.get("weight"):
            if name not in self._weights:
                raise ExportError(f"The export was saved without its weight {name}. Pass the weights to load.")
            if name not in self._on_device:
                self._on_device[name] = jax.device_put(_host_array(self._weights[name]))
            return [self._on_device[name]]
        value = named[entry["name"]]
        if "fixed" in entry:
            if isinstance(value, Tensor) or value != entry["fixed"]:
                raise ValueError(f"The argument {entry['name']} was exported as {entry['fixed']!r}, but got {value!r}")
            return []
        if not isinstance(value, Tensor):
            raise TypeError(f"The argument {entry['name']} must be a tensor, but got {type(value).__name__}")
        return [_host_array(value)]

    def _outputs(self, results: list[Tensor], named: dict[str, Any]) -> list[object]:
        """Carries out the model's writes, and returns the leaves of its result."""
        remaining, leaves = iter(results), []
        for entry in self._interface.outputs:
            value: Any = entry["fixed"] if "fixed" in entry else next(remaining)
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


def _host_array(tensor: Tensor) -> ArrayLike:
    return transfer.as_numpy(tensor.detach().cpu().resolve_conj().resolve_neg().contiguous())
