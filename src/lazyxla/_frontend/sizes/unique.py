"""`unique` and `unique_consecutive`, written in ops that are the same for any number of rows, dynamic or not."""

from collections.abc import Callable

import torch
from torch import Tensor

from lazyxla._frontend.sizes.padded import NoRule
from lazyxla._frontend.sizes.shape_checks import wrap_dim

#: Sorting rows takes a sort for each column, so wider rows are first narrowed to this.
_MAX_COLUMNS = 4

Results = tuple[Tensor, Tensor, Tensor]
#: Takes the rows that a mask selects. It either reads their number, or leaves that dynamic.
Select = Callable[[Tensor, Tensor], Tensor]


def _previous(rows: Tensor) -> Tensor:
    """The row before each row. The first row stands for itself."""
    return rows.index_select(0, (torch.arange(rows.shape[0], device=rows.device) - 1).clamp(min=0))


def _narrowed(rows: Tensor) -> Tensor:
    """Rows of half the width that sort as these do. Each integer holds the ranks of two neighbours in their columns."""
    ascending, order = rows.sort(dim=0, stable=True)
    ranks = torch.empty_like(order).scatter(0, order, (ascending != _previous(ascending)).cumsum(0))
    if ranks.shape[1] % 2:
        ranks = torch.cat([ranks, ranks[:, -1:]], 1)
    return ranks[:, 0::2] * (1 << 32) + ranks[:, 1::2]


def _sorted(order: Tensor, rows: Tensor) -> Tensor:
    """The row numbers in `order`, sorted by their rows' first columns, then by their second, and so on."""
    while rows.shape[1] > _MAX_COLUMNS:
        rows = _narrowed(rows)
    for column in reversed(range(rows.shape[1])):
        order = order.index_select(0, rows.index_select(0, order).select(1, column).argsort(stable=True))
    return order


def _unique(select: Select, x: Tensor, dim: int | None, sort: bool, wants_inverse: bool, wants_counts: bool) -> Results:
    if x.is_complex() or (x.dim() == 0 and dim is not None) or any(type(size) is int and size == 0 for size in x.shape):
        raise NoRule
    rows = x.reshape(-1) if dim is None else x.movedim(wrap_dim(dim, x.dim()), 0)
    count, shape = rows.shape[0], rows.shape[1:]
    width = shape.numel() if all(type(size) is int for size in shape) else None
    if width is None:
        raise NoRule
    rows = rows.reshape(count, width)
    positions = torch.arange(count, device=x.device)
    order = _sorted(positions, rows) if sort else positions
    rows = rows.index_select(0, order)
    is_first = (rows != _previous(rows)).any(1) | (positions == 0)
    values, groups = select(rows, is_first), is_first.cumsum(0) - 1

    inverse, counts = order.new_empty(0), order.new_empty(0)
    if wants_inverse:
        inverse = torch.empty_like(groups).scatter(0, order, groups)
    if wants_counts:
        counts = groups.new_zeros(values.shape[0]).index_add(0, groups, torch.ones_like(groups))
    values = values.view(values.shape[0], *shape)
    if dim is None:
        return values, inverse.view(x.shape) if wants_inverse else inverse, counts
    return values.movedim(0, dim), inverse, counts


def _flat(select: Select, x: Tensor, sorted: bool = True, inverse: bool = False, counts: bool = False) -> Results:
    # `sorted=False` leaves the order open, and the CPU sorts regardless.
    return _unique(select, x, None, True, inverse, counts)


def _consecutive(
    select: Select, x: Tensor, inverse: bool = False, counts: bool = False, dim: int | None = None
) -> Results:
    # Along a dimension, the CPU gives all three results whether they are wanted or not.
    is_flat = dim is None or (dim == 0 and x.dim() == 1)
    return _unique(select, x, dim, False, inverse or not is_flat, counts or not is_flat)


KERNELS: dict[str, Callable[..., tuple[Tensor, ...]]] = {
    "aten::_unique": lambda *args: _flat(*args)[:2],
    "aten::_unique2": _flat,
    "aten::unique_dim": lambda select, x, dim, *_: _unique(select, x, dim, True, True, True),
    "aten::unique_consecutive": _consecutive,
    "aten::unique_dim_consecutive": lambda select, x, dim, *_: _unique(select, x, dim, False, True, True),
}
