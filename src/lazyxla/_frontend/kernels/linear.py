"""`linear` as one op with one gradient op. PyTorch's decomposition costs a dozen calls, most of them views."""

import torch
from torch import Tensor

from lazyxla import _torch_private
from lazyxla._frontend.kernel_table import declare
from lazyxla._frontend.op_rules import AUTOGRAD_KEY
from lazyxla._frontend.recorder import recording_kernel
from lazyxla._frontend.storage import PLAIN_TYPES
from lazyxla._torch_private import transforms

_decomposed = _torch_private.composite_kernel(torch.ops.aten.linear.default)
_with_gradient = _torch_private.registered_kernel(torch.ops.aten.linear.default, "Autograd")
_record = recording_kernel("aten::linear", "aten::linear")


def _is_ordinary(x: Tensor, weight: Tensor, bias: Tensor | None) -> bool:
    shape = weight.shape
    return (
        len(shape) == 2
        and type(shape[0]) is type(shape[1]) is int
        and weight.dtype.is_floating_point
        and x.ndim > 1
        and (bias is None or bias.shape == (shape[0],))
    )


def _above_autograd(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    # Subclasses, modes, functorch, forward-mode AD and the CPU know the decomposition's ops, but not `linear_backward`.
    is_plain = type(x) in PLAIN_TYPES and type(weight) in PLAIN_TYPES and (bias is None or type(bias) in PLAIN_TYPES)
    if not (is_plain and _is_ordinary(x, weight, bias)) or _torch_private.is_transformed():
        return _decomposed(x, weight, bias)
    return _with_gradient(x, weight, bias)


def _on_device(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    return (_record if _is_ordinary(x, weight, bias) else _decomposed)(x, weight, bias)


def _backward_under_a_transform(
    x: Tensor, grad: Tensor, weight: Tensor, wanted: list[bool]
) -> tuple[Tensor | None, ...]:
    """For a transform that began after the forward pass, as when the rows of a Jacobian are batched."""
    count = x.shape[:-1].numel()
    rows = grad.reshape(count, grad.shape[-1])
    return (
        grad @ weight if wanted[0] else None,
        rows.t() @ x.reshape(count, x.shape[-1]) if wanted[1] else None,
        rows.sum(0) if wanted[2] else None,
    )


for _key in transforms.KEYS:
    declare("linear_backward", _backward_under_a_transform, _key)
declare("linear", _above_autograd, AUTOGRAD_KEY, needs_fixed_sizes=True)
declare("linear", _on_device, needs_fixed_sizes=True)
