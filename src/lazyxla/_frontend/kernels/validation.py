"""Errors that depend on more of a call than its signature, and so are looked for on every call."""

from collections.abc import Callable
from typing import Any

from torch import Tensor

from lazyxla._frontend import aliasing
from lazyxla._frontend.kernel_table import decomposition
from lazyxla._frontend.layout import layout_of
from lazyxla._frontend.recorder import recording_kernel
from lazyxla._frontend.sizes import counted
from lazyxla._ir.nested import flatten

#: The `out=` forms that read their inputs out of order, so that the CPU lets `out` share no memory with them.
SELECTIONS = ("cat", "gather", "index_select", "masked_select", "take")


def _covers_same_bytes(a: Tensor, b: Tensor) -> bool:
    return (
        a.untyped_storage() is b.untyped_storage()
        and a.storage_offset() * a.itemsize == b.storage_offset() * b.itemsize
        and all(layout.is_dense and layout.numel for layout in map(layout_of, (a, b)))
    )


def _refusing_overlap(name: str) -> Callable[..., Any]:
    run: Callable[..., Any] = recording_kernel(f"aten::{name}.out", f"aten::{name}")
    if name == "masked_select":  # The size of its result depends on values.
        run = counted.masked_select_out

    def kernel(*args: Any, out: Tensor, **kwargs: Any) -> Any:
        inputs = [value for value in flatten(list(args)) if isinstance(value, Tensor)]
        aliasing.check_overlap(out, inputs)
        # `gather` reads each index just before it writes that element, so `out` may be its index.
        if any(_covers_same_bytes(out, value) for value in inputs[: 1 if name == "gather" else None]):
            raise aliasing.partial_overlap_error()
        return run(*args, **kwargs, out=out)

    return kernel


for name in SELECTIONS:
    decomposition(f"{name}.out")(_refusing_overlap(name))
