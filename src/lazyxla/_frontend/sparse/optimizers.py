"""Optimizers' steps on sparse gradients, in shapes that do not depend on how many distinct rows a batch has.

PyTorch's own forms coalesce each gradient, and so would read that number and split the step at every table.
"""

import math
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from lazyxla._frontend import storage
from lazyxla._frontend.sparse.entries import per_entry, sorted_runs
from lazyxla._torch_private.sparse import coo, parts_of


def is_by_rows(param: Tensor, grad: Tensor) -> bool:
    """Whether this is a dense, real table on the device, whose gradient is sparse in its first dimension."""
    return (
        grad.is_sparse
        and param.layout == torch.strided
        and storage.is_xla(grad)
        and grad.sparse_dim() == 1
        and grad.is_floating_point()
        and not torch.is_grad_enabled()
    )


class _Rows:
    """A gradient's entries in sorted order, where every entry of a row has the sum for that row."""

    def __init__(self, grad: Tensor, maximize: bool) -> None:
        indices, values = parts_of(grad)
        self._rows, order, is_first = sorted_runs(indices[0])
        runs = is_first.cumsum(0) - 1
        totals = values.new_zeros(values.shape).index_add_(0, runs, values.index_select(0, order)).index_select(0, runs)
        self.grad = -totals if maximize else totals
        self._is_repeat = per_entry(~is_first, values)

    def of(self, table: Tensor) -> Tensor:
        return table.index_select(0, self._rows)

    def add_to(self, table: Tensor, change: Tensor) -> None:
        """Adds each row's change once."""
        table.index_add_(0, self._rows, change.masked_fill(self._is_repeat, 0).to(table.dtype))


def adagrad(param: Tensor, grad: Tensor, squares: Tensor, count: Tensor, options: Mapping[str, Any]) -> None:
    rate = options["lr"] / (1 + (count.add_(1).item() - 1) * options["lr_decay"])
    rows = _Rows(grad, options["maximize"])
    rows.add_to(squares, rows.grad.square())
    rows.add_to(param, rows.grad / (rows.of(squares).sqrt() + options["eps"]) * -rate)


def adam(param: Tensor, grad: Tensor, means: Tensor, squares: Tensor, step: int, options: Mapping[str, Any]) -> None:
    beta1, beta2, rows = options["beta1"], options["beta2"], _Rows(grad, options["maximize"])
    rows.add_to(means, (rows.grad - rows.of(means)) * (1 - beta1))
    rows.add_to(squares, (rows.grad.square() - rows.of(squares)) * (1 - beta2))
    rate = options["lr"] * math.sqrt(1 - beta2**step) / (1 - beta1**step)
    rows.add_to(param, rows.of(means) / (rows.of(squares).sqrt() + options["eps"]) * -rate)


def as_dense(velocity: Tensor | None) -> Tensor | None:
    """SGD's momentum buffer. If that has all its rows, the two share their memory."""
    if velocity is None or not velocity.is_sparse:
        return velocity
    return parts_of(velocity)[-1] if _has_all_rows(velocity) else velocity.to_dense()


def as_kept(dense: Tensor, before: Tensor | None) -> Tensor:
    """The buffer after a step, with an entry for every row. The CPU's grows by each step's entries, without end."""
    if before is not None and (not before.is_sparse or _has_all_rows(before)):
        return before
    return coo(torch.arange(len(dense), device=dense.device).unsqueeze(0), dense, dense.shape, is_coalesced=True)


def _has_all_rows(x: Tensor) -> bool:
    return x.is_coalesced() and parts_of(x)[-1].shape == x.shape
