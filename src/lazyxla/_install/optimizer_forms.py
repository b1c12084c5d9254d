"""Which form an optimizer takes when the user chose none: fused, foreach, or one tensor after another."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from lazyxla._frontend import lists

_OTHER_FORMS = ("foreach", "fused", "grad_scale", "found_inf")
_OTHER_FEATURES = ("capturable", "differentiable", "has_complex")


def _is_on_device(params: list[Tensor]) -> bool:
    return bool(params) and params[0].device.type == "xla"


def _can_fuse(params: list[Tensor], options: dict[str, object]) -> bool:
    """The fused op rounds narrow floats less often than the CPU's default does, so those keep the foreach form."""
    return (
        _is_on_device(params)
        and not torch.compiler.is_compiling()
        and all(options.get(name) is None for name in _OTHER_FORMS)
        and not any(options.get(name) for name in _OTHER_FEATURES)
        and not any(isinstance(options[name], Tensor) for name in ("lr", "beta1", "beta2"))
        and len(set(map(id, params))) == len(params)  # A parameter listed twice takes two steps, with two counts.
        and params[0].dtype in (torch.float32, torch.float64)
        and all(type(p) in (torch.nn.Parameter, Tensor) and p.dtype is params[0].dtype and not p.is_cpu for p in params)
    )


def adam(original: Callable[..., None], *args: Any, **options: Any) -> None:
    """Records one fused op where it can. The state keeps the default form, with step counts on the CPU."""
    is_traced = torch.compiler.is_compiling() and bool(args) and _is_on_device(args[0])
    if is_traced and not options.get("foreach") and not options.get("fused"):
        # The Dynamo of torch 2.11 fails on the foreach form, and a region is one node in either.
        return original(*args, **options | {"foreach": False})
    if len(args) != 6 or not _can_fuse(args[0], options):
        return original(*args, **options)
    *tensors, steps = args
    counts = [count + 1 for count in map(Tensor.item, steps)]
    on_device = {count: torch.full((), count, dtype=torch.float64, device="xla") for count in dict.fromkeys(counts)}
    fused = torch.ops.aten._fused_adamw_ if options.get("decoupled_weight_decay") else torch.ops.aten._fused_adam_
    numbers = {name: float(options[name]) for name in ("lr", "beta1", "beta2", "weight_decay", "eps")}
    flags = {name: options[name] for name in ("amsgrad", "maximize")}
    fused.default(*tensors, [on_device[count] for count in counts], **numbers, **flags)
    torch.ops.aten._foreach_add_.Tensor(steps, torch.ones((), device=steps[0].device))
    torch.autograd.graph.increment_version(tensors[0])
    return None


def sgd(original: Callable[..., None], params: list[Tensor], *args: object, **options: object) -> None:
    is_default = options.get("foreach", False) is None and options.get("fused") is None
    if options.get("nesterov") and is_default and _is_on_device(params):
        options["foreach"] = False
    original(params, *args, **options)


def default_form(
    original: Callable[..., tuple[bool, bool]], params: list[Tensor], *args: object, **kwargs: object
) -> tuple[bool, bool]:
    fused, foreach = original(params, *args, **kwargs)
    if foreach and _is_on_device(params) and not torch.compiler.is_compiling():
        foreach = not lists.any_overlap(params)
    return fused, foreach
