"""The ways in which an entry is called. Each takes the entry, a sample's arguments and a device."""

from collections.abc import Callable
from typing import Any

import torch
from torch.utils._pytree import tree_leaves, tree_map_only

import lazyxla

Arguments = tuple[Any, tuple[Any, ...], dict[str, Any]]


class Skip(Exception):
    """The mode does not apply to this sample."""


def moved(arguments: Arguments, device: str, entry: Any) -> Arguments:
    """Copies of the arguments on `device`, with the same strides and the same aliasing."""
    storages: dict[int, Any] = {}

    def move(x: torch.Tensor) -> torch.Tensor:
        if x.layout != torch.strided:
            raise Skip
        memory = x.untyped_storage()
        if id(memory) not in storages:
            whole = torch.empty(memory.nbytes() // x.itemsize, dtype=x.dtype).set_(memory)
            storages[id(memory)] = (memory, whole.to(device, copy=True).untyped_storage())
        copy = torch.empty(0, dtype=x.dtype, device=device)
        copy.set_(storages[id(memory)][1], x.storage_offset(), x.shape, x.stride())
        copy = copy.conj() if x.is_conj() else copy
        return copy.requires_grad_(x.requires_grad)

    return _moved_by(move, arguments, device, entry)


def uploaded(arguments: Arguments, device: str, entry: Any) -> Arguments:
    """Copies of the arguments on `device`, each with a storage of its own shape, as `to` makes them."""

    def move(x: torch.Tensor) -> torch.Tensor:
        return x.detach().to(device, copy=True).requires_grad_(x.requires_grad)

    return _moved_by(move, arguments, device, entry)


def _moved_by(move: Callable[[torch.Tensor], torch.Tensor], arguments: Arguments, device: str, entry: Any) -> Arguments:
    first, args, kwargs = tree_map_only(torch.Tensor, move, arguments)
    if entry.name == "tensor_split":  # Its indices must be on the CPU.
        args = arguments[1]
    if entry.name == "to":
        args = tuple(device if isinstance(arg, str | torch.device) else arg for arg in args)
    return first, args, kwargs | ({"device": device} if "device" in kwargs or entry.is_factory_function else {})


def values(entry: Any, first: Any, args: Any, kwargs: Any, sample: Any) -> Any:
    return entry(first, *args, **kwargs)


def in_place(entry: Any, first: Any, args: Any, kwargs: Any, sample: Any) -> Any:
    if entry.inplace_variant is None or sample.broadcasts_input:
        raise Skip
    entry.inplace_variant(first, *args, **kwargs)
    return first


def out(entry: Any, first: Any, args: Any, kwargs: Any, sample: Any) -> Any:
    if not entry.supports_out:
        raise Skip
    outs = tree_map_only(torch.Tensor, lambda x: x.new_empty(0), entry(first, *args, **kwargs))
    outs = outs if isinstance(outs, torch.Tensor) else tuple(outs)
    entry(first, *args, **kwargs, out=outs)
    return outs


def gradients(entry: Any, first: Any, args: Any, kwargs: Any, sample: Any) -> Any:
    return backward(sample.output_process_fn_grad(entry(first, *args, **kwargs)), (first, args, kwargs))


def backward(results: Any, arguments: Any) -> Any:
    inputs, outputs = (
        [x for x in tree_leaves(tree) if isinstance(x, torch.Tensor) and x.requires_grad]
        for tree in (arguments, results)
    )
    if not inputs or not outputs:
        raise Skip
    weights = []
    for output in outputs:
        # Weights that vary along every dimension, made without asking for a size's value.
        weight = torch.ones((), device=output.device)
        for dim, size in enumerate(output.shape):
            weight = weight.unsqueeze(-1) + torch.arange(size, device=output.device) * (dim + 2) % 5
        weights.append(((weight % 7 - 2) / 4).to(output.dtype))
    return torch.autograd.grad(outputs, inputs, weights, allow_unused=True)


def _with_dynamic_rows(first: Any) -> Any:
    """`first`, with a bounded leading dimension on the device and NaN in its padding."""
    if not isinstance(first, torch.Tensor) or first.dim() == 0:
        raise Skip
    if first.is_cpu:
        # A copy, as on the device, so that `as_strided` cannot reach the rest of a larger storage.
        return first.detach().clone(memory_format=torch.contiguous_format).requires_grad_(first.requires_grad)
    rows, ones = lazyxla.bounded([first.detach().cpu(), torch.ones(first.shape, dtype=first.dtype)], 0, len(first) + 3)
    if rows.is_floating_point() or rows.is_complex():
        # Padding is zero, so this leaves 0 / 0 there and the values elsewhere.
        rows = rows / ones
    return rows.requires_grad_(first.requires_grad)


def _with_selected_rows(first: Any) -> Any:
    """`first`, whose leading size on the device comes from a mask. The rows that the mask drops are NaN."""
    if not isinstance(first, torch.Tensor) or first.dim() == 0 or first.is_cpu:
        return _with_dynamic_rows(first)
    junk = torch.nan if first.is_floating_point() else 0
    rows = torch.cat([first.new_full((3, *first.shape[1:]), junk), first])
    with lazyxla.dynamic_shapes():
        return rows[torch.arange(len(rows), device=first.device) >= 3]


def selected(entry: Any, first: Any, args: Any, kwargs: Any, sample: Any) -> Any:
    with lazyxla.dynamic_shapes():
        return values(entry, _with_selected_rows(first), args, kwargs, sample)


def dynamic(entry: Any, first: Any, args: Any, kwargs: Any, sample: Any) -> Any:
    return values(entry, _with_dynamic_rows(first), args, kwargs, sample)


def dynamic_gradients(entry: Any, first: Any, args: Any, kwargs: Any, sample: Any) -> Any:
    return gradients(entry, _with_dynamic_rows(first), args, kwargs, sample)


MODES: dict[str, Callable[..., Any]] = {
    "values": values,
    "noncontiguous": values,
    "in_place": in_place,
    "out": out,
    "gradients": gradients,
    "selected": selected,
    "dynamic": dynamic,
    "dynamic_gradients": dynamic_gradients,
}
