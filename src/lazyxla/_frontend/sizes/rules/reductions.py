"""Reductions, which fill the padding with their identity, and ops that work along one dimension."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from lazyxla._frontend.recorder import recording_kernel
from lazyxla._frontend.sizes import expr, padded, shapes, sizes, strides
from lazyxla._frontend.sizes.expr import Dim, Expr
from lazyxla._frontend.sizes.padded import NoRule, Padded
from lazyxla._frontend.sizes.registry import Call, composed, rule
from lazyxla._frontend.sizes.rules.pointwise import pointwise
from lazyxla._frontend.sizes.sym_node import dims, to_torch

_record_quotient = recording_kernel("aten::div.Tensor", "aten::div.Tensor")


def divided(buffer: Tensor, count: Dim) -> Tensor:
    """`buffer / count`. Going round the dispatcher spares the size its trip through `cpu_operands`."""
    return _record_quotient(buffer, to_torch(count))


def lowest(dtype: torch.dtype) -> Any:
    return False if dtype == torch.bool else -math.inf if dtype.is_floating_point else torch.iinfo(dtype).min


def highest(dtype: torch.dtype) -> Any:
    return True if dtype == torch.bool else math.inf if dtype.is_floating_point else torch.iinfo(dtype).max


def axes_of(dim: int | Sequence[int] | None, rank: int) -> list[int]:
    chosen = [dim] if isinstance(dim, int) else dim or range(rank)
    return [shapes.axis(axis, rank) for axis in chosen] if rank else []


def _reduce(call: Call, fill: Callable[[torch.dtype], Any] | None, needs_elements: bool = False) -> Any:
    x = call["self"]
    axes = [] if call.name in ("any", "all") and call.get("dim") == [] else axes_of(call.get("dim"), x.rank)
    if dynamic := [x.shape[axis] for axis in axes if isinstance(x.shape[axis], Expr)]:
        if fill is None or (x.dtype.is_complex and fill in (lowest, highest)):
            raise NoRule
        if needs_elements:
            _require_elements(call, strides.numel(dynamic))
        x = x.masked(fill(x.dtype), axes)
    kept = [1 if axis in axes else size for axis, size in enumerate(x.shape) if call.get("keepdim") or axis not in axes]
    return call.run_as(kept, self=x)


def _require_elements(call: Call, count: Dim) -> None:
    error = RuntimeError if call.get("dim") in (None, []) and "arg" not in call.name else IndexError
    sizes.require(expr.compare("gt", count, 0), error, f"{call.name}(): Expected reduction dim to have non-zero size")


@rule("sum", "nansum", "any", "count_nonzero", "_is_any_true")
def from_zero(call: Call) -> Any:
    return _reduce(call, lambda dtype: 0)


@rule("prod", "all", "_is_all_true")
def from_one(call: Call) -> Any:
    return _reduce(call, lambda dtype: 1)


@rule("amax", "max", "argmax", "amin", "min", "argmin")
def extreme(call: Call) -> Any:
    if "other" in call:
        return pointwise(call)
    x = call["self"]
    if "arg" in call.name and call["dim"] is None and any(isinstance(size, Expr) for size in x.shape[1:]):
        # The result counts real elements, so the padding between rows has to go.
        call["self"] = padded.read(padded.wrap(x, call.name).reshape(-1))
        result = extreme(call)
        return result.data.view([1] * x.rank) if call["keepdim"] else result
    # Among equals the first wins, and padding comes last.
    return _reduce(call, lowest if "max" in call.name else highest, needs_elements=True)


@composed("aminmax")
def aminmax(x: Tensor, *, dim: int | None, keepdim: bool) -> tuple[Tensor, Tensor]:
    axes = [] if dim is None else [dim]
    return x.amin(axes, keepdim), x.amax(axes, keepdim)


@rule("logsumexp")
def logsumexp(call: Call) -> Any:
    return _reduce(call, lowest if call["self"].dtype.is_floating_point else None)


@rule("linalg_vector_norm", "norm")
def norm(call: Call) -> Any:
    order = call.get("ord", call.get("p"))
    order = 2 if order is None else order
    return _reduce(call, lambda dtype: math.inf if order < 0 else 0, needs_elements=order < 0 or order == math.inf)


@rule("median", "nanmedian", "kthvalue", "mode")
def over_fixed_dimensions(call: Call) -> Any:
    return _reduce(call, None)


def widened(x: Tensor) -> Tensor:
    if not (x.is_floating_point() or x.is_complex()):
        raise NoRule
    return x.float() if x.dtype.itemsize < 4 else x


def _count(x: Tensor, axes: Sequence[int]) -> Dim:
    shape = dims(x.shape)
    return strides.numel([shape[axis] for axis in axes])


@composed("mean")
def mean(x: Tensor, dim: Any = None, keepdim: bool = False, *, dtype: Any = None) -> Tensor:
    x = x.to(dtype or x.dtype)
    axes = axes_of(dim, x.dim())
    return divided(widened(x).sum(axes, keepdim), _count(x, axes)).to(x.dtype)


def _moments(x: Tensor, dim: Any, correction: Any, keepdim: bool, root: bool) -> tuple[Tensor, Tensor]:
    axes, wide = axes_of(dim, x.dim()), widened(x)
    centre = mean(wide, axes, True)
    freedom = torch.sym_max(to_torch(_count(x, axes)) - (1 if correction is None else correction), 0)
    spread = (wide - centre).abs().square().sum(axes, keepdim) / freedom
    spread = spread.sqrt() if root else spread
    return spread.to(x.dtype.to_real()), (centre if keepdim else centre.squeeze(axes)).to(x.dtype)


def _register_moments(name: str, root: bool) -> None:
    def both(x: Tensor, dim: Any = None, *, correction: Any = None, keepdim: bool = False) -> tuple[Tensor, Tensor]:
        return _moments(x, dim, correction, keepdim, root)

    composed(f"{name}_mean")(both)
    composed(name)(lambda *args, **kwargs: both(*args, **kwargs)[0])


_register_moments("var", root=False)
_register_moments("std", root=True)


@rule("cumsum", "cumprod", "cummax", "cummin", "logcumsumexp")
def scan(call: Call) -> Any:
    """The padding comes last, so it reaches no real element."""
    return call.run_as(call["self"].shape)


@rule("_softmax", "_log_softmax", "_safe_softmax")
def softmax(call: Call) -> Padded:
    x = call["self"]
    if not x.dtype.is_floating_point:
        raise NoRule
    return call.run_as(x.shape, self=x.masked(-math.inf, axes_of(call["dim"], x.rank)))


@rule("_softmax_backward_data", "_log_softmax_backward_data")
def softmax_backward(call: Call) -> Padded:
    shape = shapes.unify_shapes(call["output"].shape, call["grad_output"].shape)
    axes = axes_of(call["dim"], len(shape))
    return call.run_as(shape, **{name: x.resized(shape).masked(0, axes) for name, x in call.tensors().items()})


def _sorted(x: Padded, dim: int, descending: bool) -> tuple[Padded, ...]:
    if x.dtype.is_complex:
        raise NoRule
    # NaN sorts above everything, and a stable sort leaves the padding behind its equals.
    last = lowest(x.dtype) if descending else math.nan if x.dtype.is_floating_point else highest(x.dtype)
    results = x.masked(last, axes_of(dim, x.rank)).data.sort(stable=True, dim=dim, descending=descending)
    return tuple(padded.of_buffer(result, x.shape) for result in results)


@rule("sort")
def sort(call: Call) -> tuple[Padded, ...]:
    return _sorted(call["self"], call["dim"], call["descending"])


@rule("topk")
def topk(call: Call) -> tuple[Padded, ...]:
    x, (k,) = call["self"], dims([call["k"]])
    dim = shapes.axis(call["dim"], x.rank)
    if x.rank == 0 or expr.span(k)[0] > expr.bound(x.shape[dim]):
        raise NoRule
    shape = shapes.with_size(x.shape, dim, shapes.not_negative(k))
    if isinstance(x.shape[dim], int) and isinstance(k, int):
        return call.run_as(shape)
    if not (isinstance(k, Expr) and k.op == "min" and x.shape[dim] in k.args):
        message = "selected index k out of range for a dimension of size {value}"
        sizes.require(expr.compare("le", k, x.shape[dim]), RuntimeError, message, x.shape[dim])
    return tuple(result.resized(shape) for result in _sorted(x, dim, call["largest"]))
