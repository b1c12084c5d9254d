"""Collectives on Python values, which wait for the other ranks."""

import io
from collections.abc import Sequence
from typing import TypeVar

import numpy as np
import torch

from lazyxla._backend import peers, platform
from lazyxla._backend.devices import HostArray
from lazyxla._distributed import groups
from lazyxla._distributed.groups import Group
from lazyxla._engine.engine import engine

Value = TypeVar("Value")

_SMALLEST_MESSAGE = 256


def _gather(words: HostArray, group: Group) -> HostArray:
    return peers.gather(platform.of_this_rank(), words, group.callers)


def rendezvous(tag: str, payload: bytes = b"", ranks: Sequence[int] = ()) -> tuple[bytes, ...]:
    """Waits until all ranks, or all of `ranks`, reach the same tag, and returns the payload of each."""
    if not isinstance(payload, bytes | bytearray):
        raise TypeError(f"A payload must be bytes, but got {type(payload).__name__}")
    group = groups.among(ranks) if ranks else groups.resolve(None)
    if group.size == 1:
        return (bytes(payload),)
    engine.start()
    engine.ranks.agree(f"rendezvous {tag!r}", group.callers)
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


def connect(group: Group) -> None:
    """Waits until every rank of the group has come to its first collective."""
    engine.start()
    engine.ranks.connect(group.callers)
