"""Adam's default form as one fused op. Its foreach form takes longer to record than most models do."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

_OTHER_FORMS = ("foreach", "fused", "grad_scale", "found_inf")
_OTHER_FEATURES = ("capturable", "differentiable", "has_complex")


def _can_fuse(params: list[Tensor], options: dict[str, Any]) -> bool:
    """The fused op rounds narrow floats less often than the CPU's default does, so those keep the foreach form."""
    return (
        bool(params)
        and not torch.compiler.is_compiling()
        and all(options.get(name) is None for name in _OTHER_FORMS)
        and not any(options.get(name) for name in _OTHER_FEATURES)
        and not any(isinstance(options[name], Tensor) for name in ("lr", "beta1", "beta2"))
        and params[0].device.type == "xla"
        and len(set(map(id, params))) == len(params)  # One that is listed twice takes two steps, with two counts.
        and params[0].dtype in (torch.float32, torch.float64)
        and all(type(p) in (torch.nn.Parameter, Tensor) and p.dtype is params[0].dtype and not p.is_cpu for p in params)
    )


def step(original: Callable[..., None], *lists: Any, **options: Any) -> None:
    """Stands in for `torch.optim.adam.adam`. The state keeps the default form, with step counts on the CPU."""
    is_traced = torch.compiler.is_compiling() and bool(lists and lists[0]) and lists[0][0].device.type == "xla"
    if is_traced and not options.get("foreach") and not options.get("fused"):
        # The Dynamo of torch 2.11 fails on the foreach form, and a region is one node in either.
        return original(*lists, **options | {"foreach": False})
    if len(lists) != 6 or not _can_fuse(lists[0], options):
        return original(*lists, **options)
    *tensors, steps = lists
    counts = [count + 1 for count in map(Tensor.item, steps)]
    on_device = {count: torch.full((), count, dtype=torch.float64, device="xla") for count in dict.fromkeys(counts)}
    fused = torch.ops.aten._fused_adamw_ if options.get("decoupled_weight_decay") else torch.ops.aten._fused_adam_
    numbers = {name: float(options[name]) for name in ("lr", "beta1", "beta2", "weight_decay", "eps")}
    flags = {name: options[name] for name in ("amsgrad", "maximize")}
    fused.default(*tensors, [on_device[count] for count in counts], **numbers, **flags)
    torch.ops.aten._foreach_add_.Tensor(steps, torch.ones((), device=steps[0].device))
    torch.autograd.graph.increment_version(tensors[0])
    return None
