"""Errors that depend on more of a call than its signature, and so are looked for on every call."""

import contextlib
import functools
import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from lazyxla import _torch_private
from lazyxla._device import fallback, memory, plans
from lazyxla._device.kernels import decomposition, register
from lazyxla._device.layout import Symbolic, layout_of
from lazyxla._device.recorder import recording_kernel
from lazyxla._graph.node import flatten

#: Ops that write a number into a tensor: the op that has the lowering, and the position of the number.
FILLS = {
    "constant_pad_nd": ("constant_pad_nd", 2),
    "fill.Scalar": ("fill.Scalar", 1),
    "fill_.Scalar": ("fill_.Scalar", 1),
    "full": ("full", 1),
    "full_like": ("full_like", 1),
    "index_fill.int_Scalar": ("index_fill.int_Scalar", 3),
    "index_fill_.int_Scalar": ("index_fill.int_Scalar", 3),
    "masked_fill.Scalar": ("masked_fill.Scalar", 2),
    "masked_fill_.Scalar": ("masked_fill.Scalar", 2),
    "new_full": ("new_full", 2),
    "scalar_tensor": ("scalar_tensor", 0),
    "scatter.value": ("scatter.value", 3),
    "scatter_.value": ("scatter.value", 3),
}
#: The `out=` forms that read their inputs out of order, so that the CPU lets `out` share no memory with them.
SELECTIONS = ("cat", "gather", "index_select", "masked_select", "take")


@functools.cache
def _limits(dtype: torch.dtype) -> tuple[float, float]:
    if dtype == torch.bool:
        return -math.inf, math.inf
    info = torch.finfo(dtype) if dtype.is_floating_point or dtype.is_complex else torch.iinfo(dtype)
    return info.min, info.max


def _surely_fits(value: Any, dtype: torch.dtype) -> bool:
    if type(value) not in (int, float):
        return type(value) is not complex or dtype == torch.complex128
    lowest, highest = _limits(dtype)
    return lowest <= value <= highest or (dtype.is_floating_point and not math.isfinite(value))


def _refusing_overflow(name: str, lowered_name: str, position: int) -> Callable[..., Any]:
    record = recording_kernel(f"aten::{name}", f"aten::{lowered_name}")

    def kernel(*args: Any, **kwargs: Any) -> Any:
        dtype = kwargs.get("dtype") or (args[0].dtype if isinstance(args[0], Tensor) else torch.get_default_dtype())
        if len(args) > position and not _surely_fits(args[position], dtype):
            with contextlib.suppress(Symbolic):
                plans.validate(_torch_private.find_op(f"aten::{name}"), args, kwargs)
        return record(*args, **kwargs)

    return kernel


def _covers_same_bytes(a: Tensor, b: Tensor) -> bool:
    return (
        a.untyped_storage() is b.untyped_storage()
        and a.storage_offset() * a.itemsize == b.storage_offset() * b.itemsize
        and all(layout.is_dense and layout.numel for layout in map(layout_of, (a, b)))
    )


def _refusing_overlap(name: str) -> Callable[..., Any]:
    run: Callable[..., Any] = recording_kernel(f"aten::{name}.out", f"aten::{name}")
    if name == "masked_select":  # The size of its result depends on values.
        run = functools.partial(fallback.kernel, torch.ops.aten.masked_select.out)

    def kernel(*args: Any, out: Tensor, **kwargs: Any) -> Any:
        inputs = [value for value in flatten(list(args)) if isinstance(value, Tensor)]
        memory.check_overlap(out, inputs)
        # `gather` reads each index just before it writes that element, so `out` may be its index.
        if any(_covers_same_bytes(out, value) for value in inputs[: 1 if name == "gather" else None]):
            raise RuntimeError(
                "unsupported operation: some elements of the input tensor and the written-to tensor refer to a "
                "single memory location. Please clone() the tensor before performing the operation."
            )
        return run(*args, **kwargs, out=out)

    return kernel


for name, (lowered_name, position) in FILLS.items():
    register(name, _refusing_overflow(name, lowered_name, position))
for name in SELECTIONS:
    decomposition(f"{name}.out")(_refusing_overlap(name))
