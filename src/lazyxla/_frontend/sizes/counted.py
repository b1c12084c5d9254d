"""`nonzero` and its kin with plain integer sizes: each reads its count, and is then recorded like any other op."""

import torch
from torch import Tensor

from lazyxla._frontend import aliasing, storage
from lazyxla._frontend.layout import layout
from lazyxla._frontend.sizes import measuring
from lazyxla._frontend.sizes.measuring import Measure

_COUNT = Measure(
    measuring.count_true, "Turn on lazyxla.dynamic_shapes(), or use a form of fixed size, such as torch.where(c, a, b)."
)
_COUNT_FOR_OUT = Measure(measuring.count_true, "Leave out out=, and turn on lazyxla.dynamic_shapes().")


def positions(mask: Tensor, op_name: str, measure: Measure = _COUNT) -> Tensor:
    """The coordinates of the mask's true elements, in contiguous rows."""
    (count,) = measuring.read(op_name, measure, mask)
    return torch.nonzero_static(mask, size=count)


def rows_where(rows: Tensor, mask: Tensor, op_name: str) -> Tensor:
    return rows.index_select(0, positions(mask, op_name).squeeze(1))


def nonzero(x: Tensor, measure: Measure = _COUNT) -> Tensor:
    found = positions(x, "nonzero", measure)
    count, rank = found.shape
    by_columns = layout((count, rank), (1, max(count, 1)), found.dtype)
    return storage.new_tensor(by_columns, storage.read(found)[1] if found.numel() else None)


def nonzero_out(x: Tensor, *, out: Tensor) -> Tensor:
    storage.locate(out)
    torch.nonzero(_stand_in(x), out=_stand_in(out))
    return aliasing.write_out(out, nonzero(x, _COUNT_FOR_OUT))


def masked_select(x: Tensor, mask: Tensor, measure: Measure = _COUNT) -> Tensor:
    x, mask = (_on_device(operand) for operand in (x, mask))
    torch.masked_select(_stand_in(x), _stand_in(mask))
    mask, x = torch.broadcast_tensors(mask, torch.atleast_1d(x))
    return x[positions(mask, "masked_select", measure).unbind(1)]


def masked_select_out(x: Tensor, mask: Tensor, *, out: Tensor) -> Tensor:
    storage.locate(out)
    torch.masked_select(_stand_in(x), _stand_in(mask), out=_stand_in(out))
    return aliasing.write_out(out, masked_select(x, mask, _COUNT_FOR_OUT))


def _stand_in(x: Tensor) -> Tensor:
    """An empty CPU tensor, on which the CPU's op raises its error for the dtype of `x`."""
    return torch.empty(0, dtype=x.dtype, device="cpu")


def _on_device(x: Tensor) -> Tensor:
    """Takes a 0-d CPU tensor too, as every op does, and refuses any other."""
    if x.is_cpu and x.dim() == 0:
        return x.to(storage.DEVICE)
    storage.locate(x)
    return x
