"""Keeps the replicas of a model alike."""

from typing import Any

import torch
from torch import Tensor

from lazyxla._backend import platform
from lazyxla._distributed import collectives
from lazyxla._distributed.groups import Groups, resolve
from lazyxla._frontend import steps


def gradients_of(optimizer: torch.optim.Optimizer) -> list[Tensor]:
    """The gradients of those of the optimizer's parameters that have one."""
    return [p.grad for group in optimizer.param_groups for p in group["params"] if p.grad is not None]


def reduce_gradients(optimizer: torch.optim.Optimizer, groups: Groups = None) -> None:
    """Averages the optimizer's gradients over the ranks, with one collective for each dtype."""
    group = resolve(groups)
    if group.world_size > 1 and not platform.is_spmd():
        collectives.all_reduce_(gradients_of(optimizer), "sum", 1 / group.size, groups)


def optimizer_step(optimizer: torch.optim.Optimizer, groups: Groups = None, **options: Any) -> Any:
    """Averages the gradients over the ranks, and then calls `optimizer.step(**options)`."""
    closure = options.get("closure")
    if closure is None:
        reduce_gradients(optimizer, groups)
        return optimizer.step(**options)

    def reducing_closure() -> object:
        loss = closure()
        reduce_gradients(optimizer, groups)
        return loss

    options["closure"] = reducing_closure
    return optimizer.step(**options)


def broadcast_parameters(model: torch.nn.Module) -> None:
    """Gives the model rank 0's parameters and buffers."""
    collectives.broadcast_([*model.parameters(), *model.buffers()])
    steps.sync()
