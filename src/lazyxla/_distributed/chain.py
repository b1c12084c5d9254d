"""Records collectives in one chain, so that every rank runs them in the order in which it called them."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from lazyxla._backend import platform
from lazyxla._diagnostics.registry import counters
from lazyxla._distributed.groups import Group
from lazyxla._engine import calls, transfer
from lazyxla._engine.engine import engine
from lazyxla._engine.node import Node
from lazyxla._engine.scope import scope
from lazyxla._frontend import host, storage
from lazyxla._frontend.layout import contiguous
from lazyxla._frontend.sizes import padded
from lazyxla._ir.op import COLLECTIVE, RECEIVED

_TOKEN = _RANK = contiguous((), torch.int64)

#: The count of collectives so far. Holding it makes every recorded collective run, read or not.
_token: Node | None = None


def record(
    kind: str,
    x: Tensor,
    shape: Sequence[int],
    group: Group,
    description: str,
    options: tuple[Any, ...] = (),
    after: Sequence[Tensor] = (),
) -> Tensor:
    """The result of a collective on `x`, which does not start before the tensors in `after` are computed."""
    global _token
    if platform.is_spmd() and group.world_size > 1:
        raise RuntimeError(f"{kind} has no meaning under SPMD, where a tensor is one value across all the devices")
    scope.refuse_while_tracing(f"{kind} must keep its place among the collectives")
    counters[f"xla::{kind}"] += 1
    value, waits = storage.read(x)[1], [padded.read(tensor).node for tensor in after]
    results = [contiguous(shape, x.dtype).leaf_op, _TOKEN.leaf_op, _RANK.leaf_op]
    with engine.lock:
        if _token is None:
            _token = transfer.upload(torch.zeros((), dtype=torch.int64, device="cpu"), _TOKEN.leaf_op)
        args = _token, value, waits, kind, options, group, description
        result, _token, culprit = calls.record_call(COLLECTIVE, args, results)
    return storage.from_node(*calls.record_call(RECEIVED, (result, culprit, value), [result.op.leaf_op]))


def flush() -> int:
    """Runs the pending collectives and waits for them, since a peer may be waiting too. Returns the count so far."""
    if (token := _token) is None:
        return 0
    return int(host.download(storage.from_node(token)))
