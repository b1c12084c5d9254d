"""Ops on lists of tensors. The CPU takes the entries in turn, but a node reads all before it writes any."""

import functools
import itertools
from collections.abc import Callable, Iterator, Sequence
from operator import attrgetter
from typing import Any

import torch
from torch import Tensor, UntypedStorage

from lazyxla import _torch_private
from lazyxla._frontend import aliasing
from lazyxla._frontend.layout import layout_of
from lazyxla._lowering import schemas
from lazyxla._torch_private import OpOverload

Record = Callable[[tuple[object, ...], dict[str, object]], object]

_storage_of = Tensor.untyped_storage
_is_cpu = attrgetter("is_cpu")


@functools.cache
def _written_lists(op: OpOverload) -> list[str]:
    arguments = _torch_private.schema(op).arguments
    return [each.name for each in arguments if schemas.is_written(each) and str(each.type) == "List[Tensor]"]


def is_written_in_place(op: OpOverload) -> bool:
    """Whether the op goes through lists entry by entry, and writes some."""
    return op.name().startswith(("aten::_foreach_", "aten::_fused_", "aten::_amp_foreach_")) and bool(
        _written_lists(op)
    )


def on_any_device(op: OpOverload, record: Record, args: tuple[Any, ...], kwargs: dict[str, object]) -> object:
    """Records a `_foreach_` op. As on CUDA, if its entries are on several devices, each runs on its own."""
    # The first list decides the device, but the sources of a copy may be anywhere.
    lists = args[:2] if "_foreach_copy" in op.name() else [next((x for x in args if type(x) is list), [])]
    if any(map(_is_cpu, itertools.chain(*lists))):
        return _torch_private.registered_kernel(op, "CompositeExplicitAutograd")(*args, **kwargs)
    return record(args, kwargs)


def write_in_order(op: OpOverload, record: Record, args: tuple[object, ...], kwargs: dict[str, object]) -> None:
    """Records the call as one node, or as several if an entry uses memory that an earlier entry writes."""
    bound = schemas.bind(op, args, kwargs)
    names = _written_lists(op)
    written = [tensor for name in names for tensor in bound[name]]
    count = len(bound[names[0]])
    lists = {name: value for name, value in bound.items() if type(value) is list and value}

    def arguments_of(part: slice) -> tuple[tuple[object, ...], dict[str, object]]:
        sliced = {name: value[part] for name, value in lists.items()}
        positional = tuple(sliced.get(name, value) for name, value in zip(bound, args))
        return positional, {name: sliced.get(name, value) for name, value in kwargs.items()}

    has_equal_lists = all(len(value) == count for value in lists.values())
    is_foreach = op.name().startswith("aten::_foreach_")
    read = [
        tensor
        for name, value in lists.items()
        if name not in names and isinstance(value[0], Tensor)
        for tensor in value
    ]
    shared = [value for value in bound.values() if isinstance(value, Tensor)]
    storages = set(map(_storage_of, written))
    is_apart = len(storages) == len(written) and storages.isdisjoint(map(_storage_of, read + shared))
    # Lists of unequal lengths get the CPU's error from the whole call.
    if is_apart or not has_equal_lists:
        record(args, kwargs)
    else:
        for part in list(_independent_runs(lists, names, shared, count)):
            record(*arguments_of(part))
    if is_foreach:
        # PyTorch leaves this to the kernel. The CPU's fused optimizers do not do it.
        torch.autograd.graph.increment_version(written)


def _independent_runs(
    lists: dict[str, list[Any]], written: Sequence[str], shared: list[Tensor], count: int
) -> Iterator[slice]:
    start = 0
    # For each storage, a range that has every byte written since `start`.
    dirty: dict[UntypedStorage, range] = {}
    for index in range(count):
        used = [value[index] for value in lists.values() if isinstance(value[index], Tensor)] + shared
        if any(_overlap(_bytes(tensor), dirty.get(_storage_of(tensor), range(0))) for tensor in used):
            yield slice(start, index)
            start, dirty = index, {}
        for target in (lists[name][index] for name in written if name in lists):
            aliasing.check_overlap(target, used)
            own = _bytes(target)
            others = dirty.get(_storage_of(target), own)
            dirty[_storage_of(target)] = range(min(own.start, others.start), max(own.stop, others.stop))
    yield slice(start, count)


def _bytes(tensor: Tensor) -> range:
    layout = layout_of(tensor)
    start = int(tensor.storage_offset()) * layout.dtype.itemsize
    return range(start, start + layout.nbytes)


def _overlap(a: range, b: range) -> bool:
    return max(a.start, b.start) < min(a.stop, b.stop)


def any_overlap(tensors: list[Tensor]) -> bool:
    """Whether two of these tensors may cover the same bytes."""
    if len(set(map(_storage_of, tensors))) == len(tensors):
        return False
    return len(list(_independent_runs({"tensors": tensors}, ["tensors"], [], len(tensors)))) > 1
