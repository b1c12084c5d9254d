"""The positions of a sparse tensor's stored entries: finding them, merging equal ones, and converting their form."""

import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from lazyxla._frontend.sizes import counted, measuring
from lazyxla._frontend.sparse.table import COMPRESSED, COO, DENSE, on_any_device, require, sparse_kernel
from lazyxla._torch_private.sparse import compressed, coo, parts_of

_DISTINCT = measuring.Measure(measuring.count_true, "Coalesce once, outside the loop, or use a dense tensor.")


def entries_of(x: Tensor) -> tuple[Tensor, Tensor]:
    """The coordinates of the entries, a row for each sparse dimension, and their values, in the stored order."""
    if x.layout == torch.sparse_coo:
        indices, values = parts_of(x)
        return indices, values
    require(x.layout in (torch.sparse_csr, torch.sparse_csc) and x.ndim == 2)
    starts, plain, values = parts_of(x)
    return decompress(starts, plain, transpose=x.layout == torch.sparse_csc), values


def flat_positions(indices: Tensor, shape: Sequence[int]) -> Tensor:
    """Each entry's position in a contiguous tensor. A coordinate out of range raises at a later read."""
    if len(indices) == 1:
        return indices[0]
    positions = indices.new_zeros(indices.shape[1])
    for coordinates, size in zip(indices, shape):
        positions = positions * size + in_range(coordinates, size)
    return positions


def in_range(coordinates: Tensor, size: int) -> Tensor:
    """The same numbers, checked. PyTorch does not check a sparse tensor's, and indexing would wrap a negative one."""
    return torch.arange(size, device=coordinates.device).index_select(0, coordinates)


def per_entry(factors: Tensor, values: Tensor) -> Tensor:
    """A number for each entry, in a shape that broadcasts with the entries' values."""
    return factors.view(-1, *[1] * (values.ndim - 1))


def sorted_runs(positions: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """The positions in order, where each came from, and whether each is the first of its value."""
    ascending, order = positions.sort(stable=True)
    is_first = (ascending != ascending.roll(1)) | (torch.arange(len(positions), device=positions.device) == 0)
    return ascending, order, is_first


@sparse_kernel("_coalesce", COO)
def coalesce(x: Tensor) -> Tensor:
    """Reads how many distinct entries there are."""
    indices, values = parts_of(x)
    if x.is_coalesced() or len(values) < 2:
        return coo(indices.clone(), values.clone(), x.shape, is_coalesced=True)
    _, order, is_first = sorted_runs(flat_positions(indices, x.shape))
    firsts = order.index_select(0, counted.positions(is_first, "coalesce", _DISTINCT).squeeze(1))
    totals = values.new_zeros(len(firsts), *values.shape[1:])
    totals.index_add_(0, is_first.cumsum(0) - 1, values.index_select(0, order))
    return coo(indices.index_select(1, firsts), totals, x.shape, is_coalesced=True)


def look_up(source: Tensor, indices: Tensor) -> tuple[Tensor, Tensor]:
    """The values that a COO tensor has at these coordinates, and whether it has an entry at each."""
    own_indices, values = parts_of(source.coalesce())
    if not len(values):
        return values.new_zeros(indices.shape[1], *values.shape[1:]), indices.new_zeros(indices.shape[1]).bool()
    own, wanted = flat_positions(own_indices, source.shape), flat_positions(indices, source.shape)
    places = torch.searchsorted(own.contiguous(), wanted.contiguous()).clamp(max=len(own) - 1)
    is_found = own.index_select(0, places) == wanted
    return values.index_select(0, places).masked_fill(per_entry(~is_found, values), 0), is_found


def _running_counts(numbers: Tensor, length: int) -> Tensor:
    """For each integer below `length`, how many of `numbers` are no greater."""
    return numbers.new_zeros(length).index_add_(0, numbers, torch.ones_like(numbers)).cumsum(0)


def segment_of_each(starts: Tensor, count: int) -> Tensor:
    """The segment of each of `count` elements: [0, 0, 2] for the starts [0, 2, 2] and a count of 3."""
    return _running_counts(starts, count + 1)[:-1] - 1


@sparse_kernel("_convert_indices_from_coo_to_csr", DENSE)
def compress(rows: Tensor, size: int, *, out_int32: bool = False) -> Tensor:
    require(rows.ndim == 1 and rows.dtype in (torch.int32, torch.int64))
    return _running_counts(rows + 1, size + 1).to(torch.int32 if out_int32 else torch.int64)


@sparse_kernel("_convert_indices_from_csr_to_coo", DENSE)
def decompress(starts: Tensor, plain: Tensor, *, out_int32: bool = False, transpose: bool = False) -> Tensor:
    require(starts.ndim == plain.ndim == 1 and starts.dtype in (torch.int32, torch.int64))
    pair = segment_of_each(starts, len(plain)), plain.long()
    return torch.stack(pair[::-1] if transpose else pair).to(torch.int32 if out_int32 else torch.int64)


def _to_compressed(name: str, layout: torch.layout, x: Tensor, dense_dim: int | None = None) -> Any:
    """Between rows and columns, the entries only change their order."""
    if {x.layout, layout} != {torch.sparse_csr, torch.sparse_csc}:
        return on_any_device(name, COMPRESSED, x, dense_dim)
    require(x.ndim == 2 and dense_dim is None)
    old, plain, values = parts_of(x)
    new, order = plain.sort(stable=True)
    starts = compress(new, x.shape[layout == torch.sparse_csc], out_int32=old.dtype == torch.int32)
    others = segment_of_each(old, len(plain)).index_select(0, order).to(old.dtype)
    return compressed([starts, others, values.index_select(0, order)], x.shape, layout)


for _name, _layout in {"_to_sparse_csr": torch.sparse_csr, "_to_sparse_csc": torch.sparse_csc}.items():
    sparse_kernel(_name, COMPRESSED)(functools.partial(_to_compressed, _name, _layout))
