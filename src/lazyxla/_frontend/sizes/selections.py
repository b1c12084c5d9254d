"""Sizes that come from data: `nonzero` and the ops that select by it, and the switch that makes those sizes dynamic."""

import contextlib
import functools
import operator
from collections.abc import Callable

import torch
from torch import Tensor

from lazyxla import _settings, _torch_private
from lazyxla._diagnostics.registry import counters
from lazyxla._frontend import fallback, host, kernel_table, storage
from lazyxla._frontend.op_rules import AUTOGRAD_KEY
from lazyxla._frontend.sizes import composites, counted, padded, unique
from lazyxla._frontend.sizes.expr import Symbol
from lazyxla._frontend.sizes.interception import interception
from lazyxla._frontend.sizes.padded import NoRule
from lazyxla._frontend.sizes.sym_node import to_torch
from lazyxla._frontend.sizes.uploads import bounded
from lazyxla._frontend.slot import counts_of, slot_of

aten = torch.ops.aten


class _Switch:
    """Whether selections stay lazy. The process has one switch."""

    #: What `dynamic_shapes` has set, or None to follow the environment.
    setting: bool | None = None

    def keeps_lazy(self, feature: str, *tensors: Tensor) -> bool:
        """`feature` is a word of `XLA_EXPERIMENTAL`. A tensor that is already dynamic needs none."""
        is_on = feature in _settings.experimental.get() if self.setting is None else self.setting
        if is_on and all(storage.is_xla(x) and not _torch_private.has_python_dispatch(x) for x in tensors):
            return True
        return self.setting is not False and any(map(padded.is_symbolic, tensors))


switch = _Switch()


class dynamic_shapes:
    """Turns bounded shapes for `nonzero`, boolean indexing and their kin on or off, for the whole process.

    As a call this lasts until the next one. As a context it lasts until the block ends.
    """

    def __init__(self, enabled: bool = True) -> None:
        self._before, switch.setting = switch.setting, bool(enabled)

    def __enter__(self) -> None:
        pass

    def __exit__(self, *_: object) -> None:
        switch.setting = self._before


_counted_nonzero = kernel_table.handing_over_dynamic_sizes("nonzero", counted.nonzero)


def _nonzero(x: Tensor) -> object:
    if not switch.keeps_lazy("nonzero", x):
        return _counted_nonzero(x)
    interception.start()
    counters["xla::nonzero"] += 1
    if padded.read(x).layout.numel == 0:
        return x.new_empty((0, x.dim()), dtype=torch.int64)
    return aten.nonzero_static.default(x, size=to_torch(_count(x)), fill_value=0)


def _count(x: Tensor) -> Symbol:
    """One symbol for all selections by one mask, so that they are known to be equal, in the gradient too."""
    node, (view, offset) = slot_of(x).node, padded.place(x)
    counts, key = node and counts_of(x, node), (view.shape, view.stride, offset, view.dtype)
    if counts and counts.lazy and counts.lazy[0] == key and not counts.lazy[1].node.is_lost:
        return counts.lazy[1]
    size = Symbol(view.padded.numel, storage.read(torch.count_nonzero(x.detach()))[1], "nonzero")
    if counts:
        counts.lazy = key, size
    return size


def nonzero_of_cpu_mask(mask: Tensor) -> Tensor:
    """The indices by which a mask on the CPU selects from a tensor on the device."""
    indices = mask.nonzero()
    return bounded(indices, 0, mask.numel()) if switch.keeps_lazy("nonzero") and mask.numel() else indices


def _masked_select(otherwise: Callable[..., object], x: Tensor, mask: Tensor) -> object:
    if not switch.keeps_lazy("masked_select", x, mask):
        return otherwise(x, mask)
    counters["xla::masked_select"] += 1
    with dynamic_shapes():
        return composites.masked_select(x, mask)


def _unique(name: str, x: Tensor, *args: object, **kwargs: object) -> object:
    function, op = unique.KERNELS[name], _torch_private.find_op(name)
    if switch.keeps_lazy("nonzero", x) and x.dim():
        with contextlib.suppress(NoRule), dynamic_shapes():
            return function(operator.getitem, x, *args, **kwargs)
    if storage.locate(x)[2].numel == 0:  # There are no values for the results to depend on.
        return tuple(map(host.upload, op(host.download(x), *args, **kwargs)))
    with contextlib.suppress(NoRule):
        return function(functools.partial(counted.rows_where, op_name="unique"), x, *args, **kwargs)
    return fallback.run_on_cpu(op, x, *args, **kwargs)  # For its error.


kernel_table.declare("nonzero", _nonzero)
kernel_table.decomposition("nonzero.out")(counted.nonzero_out)
# Above autograd, because the op's own gradient reads the size. Inference mode skips that key, and needs the other.
_with_gradient = _torch_private.registered_kernel(aten.masked_select.default, "Autograd")
_counted_select = kernel_table.handing_over_dynamic_sizes("masked_select", counted.masked_select)
_above_autograd = functools.partial(_masked_select, _with_gradient)
kernel_table.declare("masked_select", _above_autograd, AUTOGRAD_KEY, needs_fixed_sizes=True)
kernel_table.declare("masked_select", functools.partial(_masked_select, _counted_select))
for _name in unique.KERNELS:
    kernel_table.decomposition(_name)(functools.partial(_unique, _name))
