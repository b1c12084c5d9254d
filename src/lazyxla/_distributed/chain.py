"""Records collectives in one chain, so that every rank runs them in the order in which it called them.

XLA would reorder, merge or drop independent collectives, and differently on each rank. So each takes a token from the
collective before it.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from lazyxla._backend import platform
from lazyxla._diagnostics.registry import counters
from lazyxla._distributed.groups import Group
from lazyxla._engine import calls, transfer
from lazyxla._engine.engine import engine
from lazyxla._engine.scope import scope
from lazyxla._frontend import storage
from lazyxla._frontend.layout import contiguous
from lazyxla._frontend.sizes import padded
from lazyxla._ir.op import COLLECTIVE, RECEIVED

_TOKEN = _RANK = contiguous((), torch.int64)


def record(
    kind: str,
    x: Tensor,
    shape: Sequence[int],
    group: Group,
    description: str,
    options: tuple[object, ...],
    after: Sequence[Tensor],
) -> Tensor:
    """The result of a collective on `x`, which does not start before the tensors in `after` are computed."""
    if platform.is_spmd() and group.world_size > 1:
        raise RuntimeError(f"{kind} has no meaning under SPMD, where a tensor is one value across all the devices")
    scope.refuse_while_tracing(f"{kind} must keep its place among the collectives")
    counters[f"xla::{kind}"] += 1
    value, waits = storage.read(x)[1], [padded.read(tensor).node for tensor in after]
    results = [contiguous(shape, x.dtype).leaf_op, _TOKEN.leaf_op, _RANK.leaf_op]
    with engine.lock:
        token = engine.ranks.token
        token = token or transfer.upload(torch.zeros((), dtype=torch.int64, device="cpu"), _TOKEN.leaf_op)
        args = token, value, waits, kind, options, group, description
        result, engine.ranks.token, culprit = calls.record_call(COLLECTIVE, args, results)
    return storage.from_node(*calls.record_call(RECEIVED, (result, culprit, value), [result.op.leaf_op]))
