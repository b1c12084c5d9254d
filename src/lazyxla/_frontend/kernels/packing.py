"""Packing and padding sequences, each as one gather. PyTorch would record a slice for each length or each sequence.

The CPU's own op rearranges the elements' numbers. That gives the indices of the gather, and any error in the lengths.
A function that is being traced keeps PyTorch's slices, since an upload would make each call trace it again.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from lazyxla import _torch_private
from lazyxla._engine.scope import scope
from lazyxla._frontend import storage
from lazyxla._frontend.kernel_table import composite
from lazyxla._frontend.sizes import padded

aten = torch.ops.aten

#: The row number of a position beyond the end of its sequence.
_PADDING = -1


def _numbers(count: int) -> Tensor:
    return torch.arange(count, device="cpu")


def _rows_or_padding(data: Tensor, rows: Tensor, padding: complex) -> Tensor:
    rows = rows.to(data.device)
    is_padding = (rows == _PADDING).view(*rows.shape, *[1] * (data.dim() - 1))
    taken = data[rows]
    return torch.where(is_padding, data.new_full(taken.shape, padding), taken).contiguous()


@composite("_pack_padded_sequence")
def pack_padded_sequence(x: Tensor, lengths: Tensor, batch_first: bool) -> Any:
    op = aten._pack_padded_sequence.default
    if scope.is_tracing or x.dim() < 2 or x.numel() == 0 or not lengths.is_cpu:
        return _torch_private.registered_kernel(op, "CompositeExplicitAutograd")(x, lengths, batch_first)
    height, width = map(int, x.shape[:2])
    taken, batch_sizes = op(_numbers(height * width).view(height, width), lengths, batch_first)
    return x[(taken // width).to(x.device), (taken % width).to(x.device)].contiguous(), batch_sizes


@composite("_pad_packed_sequence")
def pad_packed_sequence(data: Tensor, batch_sizes: Tensor, batch_first: bool, padding: complex, length: int) -> Any:
    op = aten._pad_packed_sequence.default
    if scope.is_tracing or data.dim() == 0 or not batch_sizes.is_cpu:
        return _torch_private.composite_kernel(op)(data, batch_sizes, batch_first, padding, length)
    rows, lengths = op(_numbers(len(data)), batch_sizes, False, _PADDING, length)
    result = _rows_or_padding(data, rows, padding)
    return result.transpose(0, 1) if batch_first else result, lengths


def _can_be_joined(sequences: Sequence[Tensor]) -> bool:
    """False where PyTorch would move, cast or broadcast a sequence, and where a length is dynamic or none has a row."""
    if not all(
        type(x) in storage.PLAIN_TYPES and storage.is_xla(x) and x.dim() and not padded.is_symbolic(x)
        for x in sequences
    ):
        return False
    first = sequences[0]
    is_alike = all((x.dtype, x.shape[1:]) == (first.dtype, first.shape[1:]) for x in sequences)
    return is_alike and any(map(len, sequences))


@composite("pad_sequence")
def pad_sequence(sequences: Sequence[Tensor], batch_first: bool = False, padding: float = 0.0, *side: str) -> Any:
    op = aten.pad_sequence.default
    if scope.is_tracing or not _can_be_joined(sequences):
        return _torch_private.composite_kernel(op)(sequences, batch_first, padding, *side)
    lengths = list(map(len, sequences))
    rows = op(_numbers(sum(lengths)).split_with_sizes(lengths), batch_first, _PADDING, *side)
    return _rows_or_padding(torch.cat(list(sequences)), rows, padding)
