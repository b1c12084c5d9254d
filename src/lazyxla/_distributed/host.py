"""Collectives on Python values, which wait for the other ranks. The last of them is the end of the program."""

import io
import os
import sys
import traceback
from collections.abc import Sequence
from typing import TypeVar

import jax
import numpy as np
import torch

from lazyxla._backend import peers, platform, topology
from lazyxla._backend.devices import HostArray
from lazyxla._distributed import groups
from lazyxla._distributed.chain import chain
from lazyxla._distributed.groups import Group
from lazyxla._engine.engine import engine
from lazyxla._lowering import handshake

Value = TypeVar("Value")

_SMALLEST_MESSAGE = 256


def _gather(words: HostArray, group: Group) -> HostArray:
    return peers.gather(platform.of_this_rank(), words, group.callers)


def _agree(description: str, group: Group) -> None:
    """The handshake of a collective in the graph, so that it also notices a rank that is at such a collective."""
    connect(group)
    count = chain.flush()
    engine.runs.wait()
    ours = handshake.encode(description)
    for other, theirs in zip(group.callers, _gather(ours, group)):
        if (theirs != ours).any():
            raise RuntimeError(
                handshake.disagreement(count + 1, group.rank, description, other, handshake.decode(theirs))
            )


def rendezvous(tag: str, payload: bytes = b"", ranks: Sequence[int] = ()) -> tuple[bytes, ...]:
    """Waits until all ranks, or all of `ranks`, reach the same tag, and returns the payload of each."""
    if not isinstance(payload, bytes | bytearray):
        raise TypeError(f"A payload must be bytes, but got {type(payload).__name__}")
    group = groups.among(ranks) if ranks else groups.resolve(None)
    if group.size == 1:
        return (bytes(payload),)
    _agree(f"rendezvous {tag!r}", group)
    lengths = _gather(np.array([len(payload)], "<u8").view("<u4"), group).view("<u8")[:, 0].tolist()
    if not any(lengths):
        return (b"",) * group.size
    # A power of two, so that few sizes are ever compiled.
    size = max(_SMALLEST_MESSAGE, 1 << (max(lengths) - 1).bit_length())
    rows = _gather(np.frombuffer(bytes(payload).ljust(size, b"\0"), "<u4"), group)
    received = {rank: row.tobytes()[:length] for rank, row, length in zip(group.callers, rows, lengths)}
    return tuple(received[rank] for rank in group.members)


def all_gather_object(value: Value, tag: str = "all_gather_object", ranks: Sequence[int] = ()) -> list[Value]:
    """Each rank's `value`. It travels pickled, so ranks trust one another."""
    stream = io.BytesIO()
    torch.save(value, stream)
    return [torch.load(io.BytesIO(data), weights_only=False) for data in rendezvous(tag, stream.getvalue(), ranks)]


#: Whether `leave` has begun. A rank that `spawn` started reaches it twice, the second time at its exit.
_has_left = False


def leave() -> None:
    """Runs what is left of this rank's collectives and waits for the others to end. Raises if another goes on."""
    global _has_left
    if platform.is_started() and not platform.is_forked() and not _has_left and groups.resolve(None).size > 1:
        _has_left = True
        _agree(handshake.END, groups.resolve(None))
        jax.distributed.shutdown()


def end_now(code: int) -> None:
    """Skips JAX's own ending, which would wait for the other ranks."""
    for stream in (sys.stdout, sys.stderr):
        stream.flush()
    os._exit(code)


def leave_at_exit() -> None:
    """Calls `leave` for a rank that `torchrun` started. After an uncaught error, ends at once instead."""
    if not platform.is_started() or topology.current().world_size == 1:
        return
    if hasattr(sys, "last_value") and not _has_left and not platform.is_forked():
        end_now(1)
    try:
        leave()
    except Exception:
        traceback.print_exc()
        end_now(1)


def connect(group: Group) -> None:
    """Waits until every rank of the group has come to its first collective."""
    target = platform.of_this_rank()
    if not peers.is_connected(group.callers):
        chain.flush()
        peers.connect(target, group.callers)
