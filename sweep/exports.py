"""Calls an entry through `torch.export` and StableHLO, which uses the lowerings' forms for accelerators."""

from typing import Any

import torch
from torch.export import Dim, export
from torch.utils._pytree import tree_flatten, tree_unflatten

import lazyxla
from sweep.modes import Arguments, Skip

#: Whether each mode makes every dimension dynamic that PyTorch can.
MODES = {"export": False, "export_dynamic": True}


class _Call(torch.nn.Module):
    def __init__(self, entry: Any, arguments: Arguments) -> None:
        super().__init__()
        self.entry = entry
        self.leaves, self.structure = tree_flatten(arguments)

    def forward(self, tensors: list[torch.Tensor]) -> Any:
        remaining = iter(tensors)
        leaves = [next(remaining) if isinstance(leaf, torch.Tensor) else leaf for leaf in self.leaves]
        first, args, kwargs = tree_unflatten(leaves, self.structure)
        return self.entry.op(first, *args, **kwargs)


def call(entry: Any, mode: str, arguments: Arguments) -> tuple[Any, bool]:
    """The result, and whether it is random."""
    model = _Call(entry, arguments)
    tensors = [leaf for leaf in model.leaves if isinstance(leaf, torch.Tensor)]
    if any(x.layout != torch.strided for x in tensors):
        raise Skip
    shapes = ([dict.fromkeys(range(x.dim()), Dim.AUTO) for x in tensors],) if MODES[mode] else None
    try:
        program = export(model, (tensors,), dynamic_shapes=shapes)
    except Exception:
        raise Skip from None
    exported, state = lazyxla.export.to_stablehlo(program), lazyxla.get_rng_state()
    return exported(tensors), lazyxla.get_rng_state() != state
