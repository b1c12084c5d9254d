"""Records collectives in one chain, so that every rank runs them in the order in which it called them.

XLA would reorder, merge or drop independent collectives, and differently on each rank. So each takes a token from the
collective before it.
"""

import contextlib
import threading
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from lazyxla._backend import platform
from lazyxla._diagnostics.registry import counters
from lazyxla._distributed.groups import Group
from lazyxla._engine import calls, transfer
from lazyxla._engine.engine import engine
from lazyxla._engine.scope import scope
from lazyxla._frontend import scalars, storage
from lazyxla._frontend.layout import contiguous
from lazyxla._frontend.sizes import padded
from lazyxla._ir.op import COLLECTIVE, RECEIVED

_TOKEN = _RANK = contiguous((), torch.int64)


class _ThreadState(threading.local):
    has_recorded = False
    awaited: Sequence[Tensor] = ()


_thread = _ThreadState()


@contextlib.contextmanager
def after(tensors: Sequence[Tensor]) -> Iterator[None]:
    """The block's collectives do not start before these tensors are computed."""
    before = _thread.awaited
    _thread.awaited = [*before, *tensors]
    try:
        yield
    finally:
        _thread.awaited = before


def flush_own() -> None:
    """Runs the pending collectives, unless this thread records none, and would only cut another thread's step."""
    if _thread.has_recorded:
        engine.ranks.flush()


def record(
    kind: str,
    x: Tensor,
    shape: Sequence[int],
    group: Group,
    description: str,
    options: tuple[object, ...],
    tag: int | None = None,
) -> Tensor:
    """The result of a collective on `x`.

    The `tag` of a send or a receive is an input of the program, so a new one compiles nothing.
    """
    if platform.is_spmd() and group.world_size > 1:
        raise RuntimeError(f"{kind} has no meaning under SPMD, where a tensor is one value across all the devices")
    scope.refuse_while_tracing(f"{kind} must keep its place among the collectives")
    counters[f"xla::{kind}"] += 1
    _thread.has_recorded = True
    value, waits = storage.read(x)[1], [padded.read(tensor).node for tensor in _thread.awaited]
    results = [contiguous(shape, x.dtype).leaf_op, _TOKEN.leaf_op, _RANK.leaf_op]
    with engine.lock:
        token = engine.ranks.token
        token = token or transfer.upload(torch.zeros((), dtype=torch.int64, device="cpu"), _TOKEN.leaf_op)
        args = token, value, waits, None if tag is None else scalars.number(int(tag)), kind, options, group, description
        result, engine.ranks.token, culprit = calls.record_call(COLLECTIVE, args, results)
    return storage.from_node(*calls.record_call(RECEIVED, (result, culprit, value), [result.op.leaf_op]))
