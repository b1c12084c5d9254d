"""The parameters that one wrapper shards, gathers and frees together."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from lazyxla import _torch_private
from lazyxla._distributed import sharding
from lazyxla._distributed.groups import Group


@dataclass
class Original:
    """A parameter as the model had it."""

    shape: tuple[int, ...]
    #: The modules and attributes that hold the parameter, more than one if it is tied.
    places: list[tuple[nn.Module, str]]


@dataclass
class Shard:
    """This rank's part of some parameters that are laid end to end."""

    parameter: nn.Parameter
    originals: list[Original]
    is_flat: bool


def make_shard(found: dict[nn.Parameter, Original], group: Group, is_flat: bool, on_dim_0: bool) -> Shard:
    """Keeps this rank's part of these parameters, and lets go of their whole values."""
    first = next(iter(found))
    shape = [sharding.share_of(sum(parameter.numel() for parameter in found), group.size)]
    if on_dim_0 and not is_flat and first.dim():
        shape = [sharding.share_of(len(first), group.size), *first.shape[1:]]
    # On whichever device the model is, so that one built on the CPU never has to fit the accelerator.
    part = sharding.own_row(list(found), group, math.prod(shape)).view(shape).to("xla")
    for parameter in found:
        parameter.grad = None
        parameter.data = part.new_empty(0) if is_flat else part
    shard = nn.Parameter(part, first.requires_grad) if is_flat else first
    return Shard(shard, list(found.values()), is_flat)


class Unit:
    """The shards of one wrapper. Turns them into whole parameters, and whole gradients into theirs."""

    def __init__(
        self, shards: list[Shard], group: Group, compute_dtype: torch.dtype | None, reduce_dtype: torch.dtype | None
    ) -> None:
        self.shards, self.group = shards, group
        self.compute_dtype, self.reduce_dtype = compute_dtype, reduce_dtype
        #: False under `no_sync`.
        self.reduces = True
        #: Whole gradients, as rows, that `no_sync` has held back, by shard.
        self._held_back: dict[int, Tensor] = {}
        self.show(None)

    def show(self, full: Sequence[Tensor] | None) -> None:
        """Makes the modules hold these whole parameters, or the shards again."""
        values = iter(full or ())
        for shard in self.shards:
            for original in shard.originals:
                value = next(values, None if shard.is_flat else shard.parameter)
                for module, name in original.places:
                    _torch_private.parameters_of(module)[name] = value

    def gather(self, after: Sequence[Tensor]) -> list[Tensor]:
        """The whole parameters, each on a storage of its own. Waiting for `after` keeps XLA from gathering early."""
        parts = [shard.parameter.detach() for shard in self.shards]
        parts = [x.to(self.compute_dtype or x.dtype) if x.is_floating_point() else x for x in parts]
        return [
            x.clone()
            for shard, rows in zip(self.shards, sharding.gather_rows(parts, self.group, after))
            for x in sharding.from_rows(rows, [original.shape for original in shard.originals])
        ]

    def reduce(self, grads: Sequence[Tensor | None]) -> list[Tensor | None]:
        """The shards' gradients, from those of the whole parameters."""
        remaining = iter(grads)
        rows = dict(self._held_back)
        self._held_back.clear()
        for index, shard in enumerate(self.shards):
            own = [(next(remaining), original.shape) for original in shard.originals]
            given = next((grad for grad, _ in own if grad is not None), None)
            if given is not None and shard.parameter.requires_grad:
                whole = [given.new_zeros(shape) if grad is None else grad for grad, shape in own]
                dtype = self.reduce_dtype or given.dtype
                new = sharding.as_rows(whole, self.group.size, shard.parameter.numel()).to(dtype)
                rows[index] = rows[index] + new if index in rows else new
        if not self.reduces:
            self._held_back.update(rows)
            rows = {}
        means = dict(zip(rows, sharding.average_rows(list(rows.values()), self.group)))
        return [
            means[index].to(shard.parameter.dtype, copy=True).view(shard.parameter.shape) if index in means else None
            for index, shard in enumerate(self.shards)
        ]


class Gathered:
    """The whole parameters of one forward call, from then until its backward pass."""

    def __init__(self, unit: Unit, after: Sequence[Tensor]) -> None:
        self._unit, self._is_freed = unit, False
        parts = [shard.parameter for shard in unit.shards]
        self.full: Sequence[Tensor] = _Gather.apply(unit, after, *parts)  # type: ignore[no-untyped-call]

    def free(self) -> None:
        """Empties the storages, because `.data =` would leave autograd's views of the parameters on the old ones."""
        self._is_freed = True
        for x in self.full:
            x.untyped_storage().resize_(0)

    def before_backward(self, grad: Tensor) -> None:
        """A hook on the module's outputs. Brings the whole parameters back until the backward pass ends."""
        if self._is_freed:
            self._is_freed = False
            for x, value in zip(self.full, self._unit.gather([grad])):
                x.untyped_storage().resize_(x.numel() * x.element_size())
                x.data.copy_(value)
        # Activation checkpointing runs the modules again.
        self._unit.show(self.full)
        _torch_private.after_backward(self._after_backward)

    def _after_backward(self) -> None:
        self._unit.show(None)
        self.free()


class _Gather(torch.autograd.Function):
    """Joins the shards to the whole parameters in autograd's graph, so that the backward pass calls `reduce`."""

    @staticmethod
    def forward(ctx: Any, unit: Unit, after: Sequence[Tensor], *shards: Tensor) -> tuple[Tensor, ...]:
        ctx.unit = unit
        ctx.set_materialize_grads(False)
        full = unit.gather(after)
        trains = [shard.parameter.requires_grad for shard in unit.shards for _ in shard.originals]
        ctx.mark_non_differentiable(*(x for x, is_trained in zip(full, trains) if not is_trained))
        return tuple(full)

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
        return None, None, *ctx.unit.reduce(grads)
