"""Where dynamic sizes come from: ops whose result depends on data, and uploads with a bound."""

import functools
import operator
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from lazyxla import _settings, _torch_private
from lazyxla._containers import map_tensors
from lazyxla._diagnostics.registry import counters
from lazyxla._frontend import fallback, kernel_table, scalars, storage
from lazyxla._frontend.op_rules import AUTOGRAD_KEY
from lazyxla._frontend.sizes import composites, padded, unique
from lazyxla._frontend.sizes.expr import Dim, Symbol
from lazyxla._frontend.sizes.interception import interception
from lazyxla._frontend.sizes.padded import NoRule
from lazyxla._frontend.sizes.sym_node import dims, to_torch
from lazyxla._frontend.slot import NonzeroCount, slot_of

aten = torch.ops.aten

#: What `dynamic_shapes` has set, or None to follow the environment.
_setting: bool | None = None


class dynamic_shapes:
    """Turns bounded shapes for `nonzero`, boolean indexing and their kin on or off, for the whole process.

    As a call this lasts until the next one. As a context it lasts until the block ends.
    """

    def __init__(self, enabled: bool = True) -> None:
        global _setting
        self._before, _setting = _setting, bool(enabled)

    def __enter__(self) -> None:
        pass

    def __exit__(self, *_: Any) -> None:
        global _setting
        _setting = self._before


def _stays_lazy(switch: str, *tensors: Tensor) -> bool:
    is_on = switch in _settings.experimental.get() if _setting is None else _setting
    return (is_on and all(storage.is_xla(x) and not _torch_private.has_python_dispatch(x) for x in tensors)) or (
        _setting is not False and any(map(padded.is_symbolic, tensors))
    )


def _nonzero(x: Tensor) -> Tensor:
    if not _stays_lazy("nonzero", x):
        return fallback.kernel(aten.nonzero.default, x)
    interception.start()
    counters["xla::nonzero"] += 1
    found = padded.read(x).masked(0)
    if found.layout.numel == 0:
        return x.new_empty((0, x.dim()), dtype=torch.int64)
    flags = found.data
    indices = aten.nonzero_static.default(flags, size=found.layout.numel, fill_value=0)
    return padded.wrap(padded.of_buffer(indices, (_count(x, flags), x.dim())), "nonzero")


def _count(x: Tensor, flags: Tensor) -> Symbol:
    """One symbol for all selections by one mask, so that they are known to be equal, in the gradient too."""
    slot, (view, offset) = slot_of(x), padded.place(x)
    node, known = slot.node, slot.nonzero_count
    key = (node and weakref.ref(node), view.shape, view.stride, offset, view.dtype)
    if known is None or node is None or known.key != key or known.size.node.is_lost:
        count = storage.read(torch.count_nonzero(flags))[1]
        known = slot.nonzero_count = NonzeroCount(key, Symbol(flags.numel(), count, "nonzero"))
    return known.size


def nonzero_of_cpu_mask(mask: Tensor) -> Tensor:
    """The indices by which a mask on the CPU selects from a tensor on the device."""
    indices = mask.nonzero()
    return bounded(indices, 0, mask.numel()) if _stays_lazy("nonzero") and mask.numel() else indices


def _above_autograd(name: str, switch: str, rewrite: Callable[..., Tensor]) -> None:
    op = _torch_private.find_op(name)
    original = _torch_private.registered_kernel(op, "Autograd")

    def kernel(*args: Any) -> Tensor:
        if not _stays_lazy(switch, *args):
            return original(*args)
        counters[f"xla::{switch}"] += 1
        with dynamic_shapes():
            return rewrite(*args)

    def inference_kernel(*args: Any) -> Tensor:
        return kernel(*args) if _stays_lazy(switch, *args) else fallback.kernel(op, *args)

    kernel_table.declare(name, kernel, AUTOGRAD_KEY, needs_fixed_sizes=True)
    kernel_table.declare(name, inference_kernel)


def _unique(name: str, function: Any) -> None:
    op = _torch_private.find_op(name)

    def kernel(x: Tensor, *args: Any, **kwargs: Any) -> Any:
        if _stays_lazy("nonzero", x):
            try:
                with dynamic_shapes():
                    return function(x, *args, **kwargs)
            except NoRule:
                pass
        return fallback.kernel(op, x, *args, **kwargs)

    kernel_table.declare(name, kernel)


kernel_table.declare("nonzero", _nonzero)
_above_autograd("aten::masked_select", "masked_select", composites.masked_select)
for _name, _function in unique.KERNELS.items():
    _unique(_name, _function)


def bounded(tensors: Any, dim: int | Sequence[int], bound: int | Sequence[int]) -> Any:
    """Uploads tensors whose size along `dim` changes from call to call, so that one program serves every size.

    Args:
        tensors: a tensor, or a tuple, list or dict of tensors that share the size. The result has the same form.
        dim: a dimension, or several. With several tensors, one that lacks a dimension just does not share its size.
        bound: the largest size, for each dimension. Buffers are padded to it, so it sets the cost of every step.
    """
    wanted, bounds = _integers(dim, "dim"), _integers(bound, "bound")
    if len(wanted) != len(bounds):
        raise ValueError(f"bounded needs one bound for each dimension, but got dim={dim} and bound={bound}")
    if min(bounds, default=0) < 1:
        raise ValueError(f"A bound must be at least 1, but got {bound}")
    found: list[Tensor] = []
    map_tensors(tensors, found.append)
    if not found:
        raise TypeError(f"bounded needs a tensor or a container of tensors, but got {type(tensors).__name__}")
    interception.start()
    sizes = {axis: _shared_size(found, axis, limit) for axis, limit in zip(wanted, bounds)}
    for x in found:
        axes = [axis % x.dim() for axis in wanted if _has(x, axis)]
        if len(set(axes)) < len(axes):
            raise ValueError(f"dim={dim} names one dimension twice for a tensor of shape {list(x.shape)}")
    return map_tensors(tensors, functools.partial(_upload, sizes))


def _integers(value: Any, name: str) -> list[int]:
    try:
        return [operator.index(item) for item in (value if isinstance(value, Sequence) else [value])]
    except TypeError:
        raise TypeError(f"{name} must be an integer or a sequence of integers, but got {value!r}") from None


def _has(x: Tensor, dim: int) -> bool:
    return -x.dim() <= dim < x.dim()


def _shared_size(tensors: list[Tensor], dim: int, bound: int) -> Symbol:
    found = {int(x.shape[dim]) for x in tensors if _has(x, dim)}
    if not found:
        raise IndexError(f"Dimension {dim} is out of range for shape {list(tensors[0].shape)}")
    if len(found) > 1:
        raise ValueError(
            f"Tensors that are bounded together must agree along dimension {dim}, but have {sorted(found)}"
        )
    size = found.pop()
    if size > bound:
        raise ValueError(f"A tensor of size {size} along dimension {dim} is longer than its bound, {bound}")
    return Symbol(bound, scalars.number(size), "lazyxla.bounded", size)


def _upload(sizes: dict[int, Symbol], x: Tensor) -> Tensor:
    shape: list[Dim] = list(dims(x.shape))
    for dim, size in sizes.items():
        if _has(x, dim):
            shape[dim] = size
    # Copying, unlike a plain upload, passes gradients back to `x`.
    return torch.empty(list(map(to_torch, shape)), dtype=x.dtype, device="xla").copy_(x)
