"""`unique` and `unique_consecutive`, written in ops that keep a dynamic size lazy."""

from collections.abc import Callable

import torch
from torch import Tensor

from lazyxla._frontend.sizes.padded import NoRule
from lazyxla._frontend.sizes.shape_checks import wrap_dim

#: Sorting rows takes a sort for each column.
_MAX_COLUMNS = 32

Results = tuple[Tensor, Tensor, Tensor]


def _unique(x: Tensor, dim: int | None, sort: bool, wants_inverse: bool, wants_counts: bool) -> Results:
    if x.is_complex() or x.dim() == 0 or any(type(size) is int and size == 0 for size in x.shape):
        raise NoRule
    rows = x.reshape(-1) if dim is None else x.movedim(wrap_dim(dim, x.dim()), 0)
    count, shape = rows.shape[0], rows.shape[1:]
    width = shape.numel() if all(type(size) is int for size in shape) else None
    if width is None or (sort and width > _MAX_COLUMNS):
        raise NoRule
    rows = rows.reshape(count, width)
    positions = order = torch.arange(count, device=x.device)
    for column in reversed(range(width) if sort else ()):
        order = order.index_select(0, rows.select(1, column).index_select(0, order).argsort(stable=True))
    rows = rows.index_select(0, order)
    is_first = (rows != rows.index_select(0, (positions - 1).clamp(min=0))).any(1) | (positions == 0)
    values, groups = rows[is_first], is_first.cumsum(0) - 1

    inverse = counts = order.new_empty(0)
    if wants_inverse:
        inverse = torch.empty_like(groups).scatter(0, order, groups)
    if wants_counts:
        counts = groups.new_zeros(values.shape[0]).index_add(0, groups, torch.ones_like(groups))
    values = values.view(values.shape[0], *shape)
    if dim is None:
        return values, inverse.view(x.shape) if wants_inverse else inverse, counts
    return values.movedim(0, dim), inverse, counts


# `sorted=False` leaves the order open, and the CPU sorts regardless.
KERNELS: dict[str, Callable[..., tuple[Tensor, ...]]] = {
    "aten::_unique": lambda x, sorted=True, inverse=False: _unique(x, None, True, inverse, False)[:2],
    "aten::_unique2": lambda x, sorted=True, inverse=False, counts=False: _unique(x, None, True, inverse, counts),
    "aten::unique_dim": lambda x, dim, sorted=True, inverse=False, counts=False: _unique(x, dim, True, True, True),
    "aten::unique_consecutive": lambda x, inverse=False, counts=False, dim=None: _unique(
        x, dim, False, inverse, counts
    ),
    "aten::unique_dim_consecutive": lambda x, dim, inverse=False, counts=False: _unique(x, dim, False, True, True),
}
