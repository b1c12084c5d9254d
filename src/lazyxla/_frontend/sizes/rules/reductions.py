"""Reductions, which fill the padding with their identity, and ops that work along one dimension."""

import math
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from lazyxla._frontend.recorder import recording_kernel
from lazyxla._frontend.sizes import expr, in_graph, padded, strides
from lazyxla._frontend.sizes.expr import Dim, Expr
from lazyxla._frontend.sizes.padded import NoRule, Padded
from lazyxla._frontend.sizes.padded_call import PaddedCall, Result
from lazyxla._frontend.sizes.rule_table import buffer_rule, tensor_rule
from lazyxla._frontend.sizes.rules.pointwise import pointwise
from lazyxla._frontend.sizes.shape_checks import unify_shapes, valid_size, with_size, wrap_dim
from lazyxla._frontend.sizes.sym_node import dims, to_torch

Axes = int | Sequence[int] | None

_record_quotient: Callable[..., Tensor] = recording_kernel("aten::div.Tensor", "aten::div.Tensor")


def divided(buffer: Tensor, count: Dim) -> Tensor:
    """`buffer / count`. Going round the dispatcher spares the size its trip through `cpu_operands`."""
    return _record_quotient(buffer, to_torch(count))


def _lowest(dtype: torch.dtype) -> float:
    return False if dtype == torch.bool else -math.inf if dtype.is_floating_point else torch.iinfo(dtype).min


def _highest(dtype: torch.dtype) -> float:
    return True if dtype == torch.bool else math.inf if dtype.is_floating_point else torch.iinfo(dtype).max


def _axes_of(dim: Axes, rank: int) -> list[int]:
    chosen = [dim] if isinstance(dim, int) else dim or range(rank)
    return [wrap_dim(axis, rank) for axis in chosen] if rank else []


def _reduce(call: PaddedCall, fill: Callable[[torch.dtype], float] | None, needs_elements: bool = False) -> Result:
    """Reduces with `fill(dtype)` in the padding. Without a fill, no reduced dimension may be dynamic."""
    x = call["self"]
    axes = [] if call.name in ("any", "all") and call.get("dim") == [] else _axes_of(call.get("dim"), x.rank)
    if dynamic := [x.shape[axis] for axis in axes if isinstance(x.shape[axis], Expr)]:
        if fill is None or (x.dtype.is_complex and fill in (_lowest, _highest)):
            raise NoRule
        if needs_elements:
            _require_elements(call, strides.numel(dynamic))
        x = x.masked(fill(x.dtype), axes)
    kept = [1 if axis in axes else size for axis, size in enumerate(x.shape) if call.get("keepdim") or axis not in axes]
    return call.run_as(kept, self=x)


def _require_elements(call: PaddedCall, count: Dim) -> None:
    error = RuntimeError if call.get("dim") in (None, []) and "arg" not in call.name else IndexError
    message = f"{call.name}(): Expected reduction dim to have non-zero size"
    in_graph.require(expr.compare("gt", count, 0), error, message)


@buffer_rule("sum", "nansum", "any", "count_nonzero", "_is_any_true")
def from_zero(call: PaddedCall) -> Result:
    return _reduce(call, lambda dtype: 0)


@buffer_rule("prod", "all", "_is_all_true")
def from_one(call: PaddedCall) -> Result:
    return _reduce(call, lambda dtype: 1)


@buffer_rule("amax", "max", "argmax", "amin", "min", "argmin")
def extreme(call: PaddedCall) -> Result:
    if "other" in call:
        return pointwise(call)
    x = call["self"]
    if "arg" in call.name and call["dim"] is None and expr.has_dynamic(x.shape[1:]):
        # The result counts real elements, so the padding between rows has to go.
        call["self"] = padded.read(padded.to_tensor(x, call.name).reshape(-1))
        result = extreme(call)
        assert isinstance(result, Padded)
        return result.to_buffer().view([1] * x.rank) if call["keepdim"] else result
    # Among equals the first wins, and padding comes last.
    return _reduce(call, _lowest if "max" in call.name else _highest, needs_elements=True)


@tensor_rule("aminmax")
def aminmax(x: Tensor, *, dim: int | None, keepdim: bool) -> tuple[Tensor, Tensor]:
    axes = [] if dim is None else [dim]
    return x.amin(axes, keepdim), x.amax(axes, keepdim)


@buffer_rule("logsumexp")
def logsumexp(call: PaddedCall) -> Result:
    return _reduce(call, _lowest if call["self"].dtype.is_floating_point else None)


@buffer_rule("linalg_vector_norm", "norm")
def norm(call: PaddedCall) -> Result:
    order = call.get("ord", call.get("p"))
    order = 2 if order is None else order
    return _reduce(call, lambda dtype: math.inf if order < 0 else 0, needs_elements=order < 0 or order == math.inf)


@buffer_rule("median", "nanmedian", "kthvalue", "mode")
def over_fixed_dimensions(call: PaddedCall) -> Result:
    return _reduce(call, None)


def widened(x: Tensor) -> Tensor:
    """The tensor in at least 32 bits, in which the CPU accumulates too."""
    if not (x.is_floating_point() or x.is_complex()):
        raise NoRule
    return x.float() if x.dtype.itemsize < 4 else x


def _count(x: Tensor, axes: Sequence[int]) -> Dim:
    shape = dims(x.shape)
    return strides.numel([shape[axis] for axis in axes])


@tensor_rule("mean")
def mean(x: Tensor, dim: Axes = None, keepdim: bool = False, *, dtype: torch.dtype | None = None) -> Tensor:
    x = x.to(dtype or x.dtype)
    axes = _axes_of(dim, x.dim())
    return divided(widened(x).sum(axes, keepdim), _count(x, axes)).to(x.dtype)


def _moments(x: Tensor, dim: Axes, correction: float | None, keepdim: bool, root: bool) -> tuple[Tensor, Tensor]:
    axes, wide = _axes_of(dim, x.dim()), widened(x)
    centre = mean(wide, axes, True)
    freedom = torch.sym_max(to_torch(_count(x, axes)) - (1 if correction is None else correction), 0)
    spread = (wide - centre).abs().square().sum(axes, keepdim) / freedom
    spread = spread.sqrt() if root else spread
    return spread.to(x.dtype.to_real()), (centre if keepdim else centre.squeeze(axes)).to(x.dtype)


def _register_moments(name: str, root: bool) -> None:
    def both(
        x: Tensor, dim: Axes = None, *, correction: float | None = None, keepdim: bool = False
    ) -> tuple[Tensor, Tensor]:
        return _moments(x, dim, correction, keepdim, root)

    tensor_rule(f"{name}_mean")(both)
    tensor_rule(name)(lambda *args, **kwargs: both(*args, **kwargs)[0])


_register_moments("var", root=False)
_register_moments("std", root=True)


@buffer_rule("cumsum", "cumprod", "cummax", "cummin", "logcumsumexp")
def scan(call: PaddedCall) -> Result:
    """The padding comes last, so it reaches no real element."""
    return call.run_as(call["self"].shape)


@buffer_rule("_softmax", "_log_softmax", "_safe_softmax")
def softmax(call: PaddedCall) -> Result:
    x = call["self"]
    if not x.dtype.is_floating_point:
        raise NoRule
    return call.run_as(x.shape, self=x.masked(-math.inf, _axes_of(call["dim"], x.rank)))


@buffer_rule("_softmax_backward_data", "_log_softmax_backward_data")
def softmax_backward(call: PaddedCall) -> Result:
    shape = unify_shapes(call["output"].shape, call["grad_output"].shape)
    axes = _axes_of(call["dim"], len(shape))
    return call.run_as(shape, **{name: x.resized(shape).masked(0, axes) for name, x in call.tensors().items()})


def _sorted(x: Padded, dim: int, descending: bool) -> tuple[Padded, ...]:
    if x.dtype.is_complex:
        raise NoRule
    # NaN sorts above everything, and a stable sort leaves the padding behind its equals.
    last = _lowest(x.dtype) if descending else math.nan if x.dtype.is_floating_point else _highest(x.dtype)
    results = x.masked(last, _axes_of(dim, x.rank)).to_buffer().sort(stable=True, dim=dim, descending=descending)
    return tuple(padded.from_buffer(result, x.shape) for result in results)


@buffer_rule("sort")
def sort(call: PaddedCall) -> tuple[Padded, ...]:
    return _sorted(call["self"], call["dim"], call["descending"])


@buffer_rule("topk")
def topk(call: PaddedCall) -> Result:
    x, (k,) = call["self"], dims([call["k"]])
    dim = wrap_dim(call["dim"], x.rank)
    if x.rank == 0 or expr.span(k)[0] > expr.bound(x.shape[dim]):
        raise NoRule
    shape = with_size(x.shape, dim, valid_size(k))
    if isinstance(x.shape[dim], int) and isinstance(k, int):
        return call.run_as(shape)
    if not (isinstance(k, Expr) and k.op == "min" and x.shape[dim] in k.args):
        message = "selected index k out of range for a dimension of size {value}"
        in_graph.require(expr.compare("le", k, x.shape[dim]), RuntimeError, message, x.shape[dim])
    return tuple(result.resized(shape) for result in _sorted(x, dim, call["largest"]))
