"""Which form an optimizer takes on the device: fused, foreach, or one tensor after another."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from lazyxla._frontend import lists
from lazyxla._frontend.optimizers import fused, reads
from lazyxla._frontend.storage import PLAIN_TYPES


def _is_on_device(args: Sequence[Any]) -> bool:
    """Whether the first argument is a list of tensors on the device."""
    return bool(args) and bool(args[0]) and args[0][0].device.type == "xla"


def adam(original: Callable[..., None], *args: Any, **options: Any) -> None:
    if torch.compiler.is_compiling():
        if _is_on_device(args) and not options.get("foreach") and not options.get("fused"):
            # The Dynamo of torch 2.11 fails on the foreach form, and a region is one node in either.
            options["foreach"] = False
    elif fused.adam(args, options):
        return
    original(*args, **options)


def sgd(original: Callable[..., None], *args: Any, **options: Any) -> None:
    if not torch.compiler.is_compiling() and fused.sgd(args, options):
        return
    is_default = options.get("foreach", False) is None and options.get("fused") is None
    if options.get("nesterov") and is_default and _is_on_device(args):
        options["foreach"] = False
    original(*args, **options)


def adafactor(original: Callable[..., None], *args: Any, **options: Any) -> None:
    is_scaled = options.get("grad_scale") is not None or options.get("found_inf") is not None
    if len(args) == 6 and _is_on_device(args) and not is_scaled:
        reads.adafactor(*args, options=options)
    else:
        original(*args, **options)


def asgd(original: Callable[..., None], *args: Any, **options: Any) -> None:
    """ASGD makes its counts on the device, and only its capturable form leaves them there."""
    is_on_device = len(args) == 6 and {x.device.type for x in (*args[0], *args[5])} == {"xla"}
    if is_on_device and not options.get("differentiable"):
        options["capturable"] = True
    original(*args, **options)


def _has_gradient_of_another_dtype(param: Tensor) -> bool:
    """The foreach forms of torch 2.11 refuse such a gradient, which the CPU's default form promotes."""
    return param.is_leaf and param.grad is not None and param.grad.dtype != param.dtype


def _are_dense_and_of_one_kind(params: list[Tensor]) -> bool:
    """The foreach ops of a subclass such as DTensor refuse plain tensors, which the CPU's default form takes."""
    return {(x.layout, type(x) in PLAIN_TYPES) for x in params} in ({(torch.strided, True)}, {(torch.strided, False)})


def default_form(
    original: Callable[..., tuple[bool, bool]], params: list[Tensor], *args: object, **kwargs: object
) -> tuple[bool, bool]:
    is_fused, foreach = original(params, *args, **kwargs)
    if foreach and _is_on_device([params]) and not torch.compiler.is_compiling():
        is_alike = _are_dense_and_of_one_kind(params) and not any(map(_has_gradient_of_another_dtype, params))
        foreach = is_alike and not lists.any_overlap(params)
    return is_fused, foreach
