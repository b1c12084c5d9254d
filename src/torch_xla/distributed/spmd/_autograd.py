"""The functions with which PyTorch/XLA steers its partitioner through a backward pass."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

import lazyxla
from lazyxla import _torch_private, spmd


class MarkShardingFunction:
    """`apply(tensor, mesh, partition_spec)` is `mark_sharding_with_gradients`."""

    apply = staticmethod(spmd.mark_sharding_with_gradients)


class XLAPatchedLinear:
    """`apply` is `linear`, which under SPMD already keeps its input's dimensions apart, and so their sharding."""

    apply = staticmethod(nn.functional.linear)


def xla_patched_nn_linear_forward(m: nn.Linear, input: Tensor) -> Tensor:
    """What `nn.Linear.forward` does. See `XLAPatchedLinear`."""
    return nn.functional.linear(input, m.weight, m.bias)


def apply_backward_optimization_barrier(m: nn.Module) -> None:
    """Has XLA finish the gradients of the module's parameters before it goes on to the modules in front."""

    def barrier(module: nn.Module, grad_input: Sequence[Tensor | None], grad_output: object) -> tuple[Tensor, ...]:
        passed_on = _torch_private.tree_map_only(Tensor, torch.clone, tuple(grad_input))
        gradients = [*passed_on, *(parameter.grad for parameter in module.parameters())]
        lazyxla.optimization_barrier_([x for x in gradients if x is not None and x.device.type == "xla"])
        return tuple(passed_on)

    m.register_full_backward_hook(barrier)  # type: ignore[arg-type]


def shard_as(a: object, b: object) -> tuple[object, object]:
    """Copies of two trees of tensors, for each pair of which XLA chooses one sharding."""
    (firsts, structure), (seconds, other_structure) = map(_torch_private.tree_flatten, (a, b))
    if structure != other_structure or any(x.shape != y.shape for x, y in zip(firsts, seconds)):
        raise ValueError("shard_as needs two trees of one structure, whose tensors have the same shapes")
    # XLA gives the operands of a select one sharding, and cannot see that an uploaded condition always holds.
    always = torch.tensor(True, device="cpu").to("xla")

    def tied(own: list[Tensor], others: list[Tensor]) -> object:
        return structure.unflatten([x.where(always, y.detach().to(x.dtype)) for x, y in zip(own, others)])

    return tied(firsts, seconds), tied(seconds, firsts)
