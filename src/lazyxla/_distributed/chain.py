"""Records collectives in one chain, so that every rank runs them in the order in which it called them."""

import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from lazyxla._backend import platform
from lazyxla._diagnostics.registry import counters
from lazyxla._distributed.groups import Group
from lazyxla._engine import executor, transfer
from lazyxla._frontend import host, storage
from lazyxla._frontend.layout import TABLE_LIMIT, contiguous
from lazyxla._frontend.sizes import padded
from lazyxla._ir import tape
from lazyxla._ir.node import RECEIVED, Node, Op, Spec, intern, map_entries

_TOKEN = contiguous((), torch.int64)
_RANK = Spec((), torch.int64)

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
    executor.refuse_while_tracing(f"{kind} must keep its place among the collectives")
    counters[f"xla::{kind}"] += 1
    value, waits = storage.read(x)[1], [padded.read(tensor).node for tensor in after]
    types = tuple(node.op.data for node in waits)
    op = _op(value.op.data, types, kind, options, group, description, tuple(shape))
    with executor.lock:
        if _token is None:
            _token = transfer.upload(torch.zeros((), dtype=torch.int64, device="cpu"), _TOKEN.data)
        result, _token, culprit = tape.record_all(op, (_token, value, *waits))
    received = storage.engine_op(RECEIVED, (result.op.data, culprit.op.data, value.op.data), result.op.data)
    return storage.from_node(tape.record(received, (result, culprit, value)))


@functools.lru_cache(TABLE_LIMIT)
def _op(data: Op, waits: tuple[Op, ...], *rest: Any) -> Op:
    *constants, shape = rest
    inputs = map_entries(lambda op: op.spec, (_TOKEN.data, data, waits))
    return intern("xla::collective", (*inputs, *constants), (Spec(shape, data.spec.dtype), _TOKEN.spec, _RANK))


def flush() -> int:
    """Runs the pending collectives and waits for them, since a peer may be waiting too. Returns the count so far."""
    if (token := _token) is None:
        return 0
    return int(host.download(storage.from_node(token)))
