"""Reads the size that an op's result will have, such as the count of a mask, so that the op can be recorded with it."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from lazyxla._diagnostics import events
from lazyxla._diagnostics.registry import counters
from lazyxla._engine.scope import scope
from lazyxla._frontend import host, storage
from lazyxla._frontend.slot import counts_of
from lazyxla._tables import remember

#: Up to this many elements, a download costs less than a program that measures them.
_FEW_ELEMENTS = 1 << 18


class Measure(NamedTuple):
    """What must be read from a tensor, and how the user can do without that read."""

    #: Gives a row of integers, on either device.
    function: Callable[[Tensor], Tensor]
    remedy: str


def read(op_name: str, measure: Measure, x: Tensor) -> list[int]:
    """The measure of `x`, with one read at most. It is remembered until the storage of `x` is written."""
    node, _, layout, offset = storage.locate(x)
    if node is None or layout.numel == 0:  # The values are zeros.
        return measure.function(host.download(x)).tolist()
    if scope.is_tracing:  # Even a known size would not hold for the function's next call.
        raise _refusal(op_name, measure)
    known, key = counts_of(x, node).read, (measure.function, layout, offset, x.is_neg())
    return known.get(key) or remember(known, key, _read(op_name, measure, x, node.result is not None))


def _read(op_name: str, measure: Measure, x: Tensor, is_computed: bool) -> list[int]:
    # The host could count a denormal float that the device takes for zero.
    can_download = is_computed and not (x.is_floating_point() or x.is_complex())
    if scope.launch_bans and not can_download:
        raise _refusal(op_name, measure)
    on_host = can_download and (x.numel() <= _FEW_ELEMENTS or bool(scope.launch_bans))
    counters["SizeRead"] += 1
    with events.span(events.SIZE_READ, f"{_depends(op_name)}, and was read back", measure.remedy):
        found = measure.function(host.download(x)) if on_host else host.download(measure.function(x))
    return found.tolist()


def _depends(op_name: str) -> str:
    return f"the size of the result of {op_name} depends on the data"


def _refusal(op_name: str, measure: Measure) -> RuntimeError:
    return RuntimeError(
        f"A read would split the step, since {_depends(op_name)}, but {scope.launch_bans[-1]}. {measure.remedy}"
    )


def count_true(x: Tensor) -> Tensor:
    return torch.count_nonzero(x).unsqueeze(0)


def least_and_most(x: Tensor) -> Tensor:
    return torch.stack(torch.aminmax(x))


def least_and_total(x: Tensor) -> Tensor:
    return torch.stack([x.amin().long(), x.sum()])
