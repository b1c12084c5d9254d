"""Dynamic sizes that come from data: `nonzero` and the ops that select by it, and the switch that makes them lazy."""

import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from lazyxla import _settings, _torch_private
from lazyxla._diagnostics.registry import counters
from lazyxla._frontend import fallback, kernel_table, storage
from lazyxla._frontend.op_rules import AUTOGRAD_KEY
from lazyxla._frontend.sizes import composites, padded, unique
from lazyxla._frontend.sizes.expr import Symbol
from lazyxla._frontend.sizes.interception import interception
from lazyxla._frontend.sizes.padded import NoRule
from lazyxla._frontend.sizes.uploads import bounded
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
