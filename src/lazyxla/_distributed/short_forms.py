"""A process group's methods also take one tensor with a root or a reduction, in place of lists and options."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch.distributed as dist
from torch import Tensor


class _Form(NamedTuple):
    #: How many arguments hold tensors.
    operands: int
    make_options: Callable[[], object]
    #: The arguments that follow those.
    settings: tuple[str, ...]


_FORMS = {
    "allreduce": _Form(1, dist.AllreduceOptions, ("op",)),
    "broadcast": _Form(1, dist.BroadcastOptions, ("root",)),
    "reduce": _Form(1, dist.ReduceOptions, ("root", "op")),
    "allgather": _Form(2, dist.distributed_c10d.AllgatherOptions, ()),
    "gather": _Form(2, dist.GatherOptions, ("root",)),
    "scatter": _Form(2, dist.ScatterOptions, ("root",)),
    "reduce_scatter": _Form(2, dist.ReduceScatterOptions, ("op",)),
}
_FIELDS = {"op": "reduceOp", "root": "rootRank"}


def in_full(method: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Any, ...]:
    """The arguments of a call, all by position: `([x], options)` for `broadcast(x, root=1)`."""
    form = _FORMS.get(method)
    if form is None or not any(isinstance(arg, Tensor) for arg in args[: form.operands]):
        if not kwargs.keys() <= {"opts", "op"}:
            raise TypeError(f"The xla backend's {method} takes {list(kwargs)} only by position")
        return *args, *kwargs.values()
    rest, options = args[form.operands :], form.make_options()
    if len(rest) > len(form.settings) or not kwargs.keys() <= set(form.settings):
        raise TypeError(f"Beside its tensors, the xla backend's {method} takes only {list(form.settings)}")
    for name, value in (*zip(form.settings, rest), *kwargs.items()):
        setattr(options, _FIELDS[name], value)
    return *([operand] for operand in args[: form.operands]), options
