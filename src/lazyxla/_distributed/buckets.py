"""Collectives on many tensors, which travel side by side in a few buckets."""

from collections.abc import Callable, Hashable, Sequence

import torch
from torch import Tensor

from lazyxla._distributed import collectives
from lazyxla._distributed.groups import Groups, resolve

#: From this many bytes, copying a row next to others costs more time and memory than a collective of its own.
_LARGE_ROW = 1 << 20
_MEGABYTE = 1 << 20


def _keys_within(tensors: Sequence[Tensor], cap_mb: float) -> list[Hashable]:
    """A key for each tensor. Those that share one have one dtype, and fit the cap unless there is only one."""
    if cap_mb < 0:
        raise ValueError(f"A bucket's size cannot be negative, but got {cap_mb}")
    keys: list[Hashable] = []
    filling: dict[torch.dtype, tuple[int, int]] = {}
    for index, x in enumerate(tensors):
        first, used = filling.get(x.dtype, (index, 0))
        if used + x.nbytes > cap_mb * _MEGABYTE:
            first, used = index, 0
        filling[x.dtype] = first, used + x.nbytes
        keys.append(first)
    return keys


def side_by_side(tensors: Sequence[Tensor], collective: Callable[[Tensor], Tensor], cap_mb: float = 0) -> list[Tensor]:
    """Applies a collective to tensors of rows. With no cap, the small ones go together and each large one alone."""
    if cap_mb:
        keys = _keys_within(tensors, cap_mb)
    else:
        keys = [index if x.shape[1] * x.element_size() >= _LARGE_ROW else x.dtype for index, x in enumerate(tensors)]
    return collectives.in_batches(
        tensors, keys, lambda batch: torch.split(collective(torch.cat(batch, 1)), [x.shape[1] for x in batch], 1)
    )


def all_gather(tensors: Sequence[Tensor], dim: int, groups: Groups, cap_mb: float) -> list[Tensor]:
    """`collectives.all_gather` of each tensor."""
    tensors = [torch.atleast_1d(collectives.exact(x)) for x in tensors]
    rows = [x.reshape(1, x.numel()) for x in tensors]
    gathered = side_by_side(rows, lambda row: collectives.all_gather(row, 0, groups), cap_mb)
    return [collectives.joined(part, x.shape, collectives.axis(x, dim)) for part, x in zip(gathered, tensors)]


def reduce_scatter(
    tensors: Sequence[Tensor], kind: str, scale: float, dim: int, groups: Groups, cap_mb: float
) -> list[Tensor]:
    """`collectives.reduce_scatter` of each tensor."""
    count = resolve(groups).size
    cut = [collectives.as_rows(x, collectives.axis(x, dim), count) for x in map(collectives.exact, tensors)]
    parts = side_by_side(
        [rows for rows, _ in cut], lambda x: collectives.reduce_scatter(x, kind, scale, 0, groups), cap_mb
    )
    return [part.view(shape) for part, (_, shape) in zip(parts, cut)]


def all_reduce_(tensors: Sequence[Tensor], kind: str, scale: float, groups: Groups, cap_mb: float) -> None:
    """`collectives.all_reduce_`, with a collective for each bucket."""

    def reduce(batch: list[Tensor]) -> list[Tensor]:
        collectives.all_reduce_(batch, kind, scale, groups)
        return batch

    collectives.in_batches(tensors, _keys_within(tensors, cap_mb) if cap_mb else [x.dtype for x in tensors], reduce)
