"""Sends and receives. A device tensor's are recorded in the chain of collectives, and a CPU tensor's happen at once."""

from collections import deque
from dataclasses import replace
from datetime import timedelta

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor

from lazyxla._backend import topology
from lazyxla._backend.mailbox import Route
from lazyxla._distributed import chain, collectives
from lazyxla._distributed.groups import Group
from lazyxla._distributed.work import Recorded
from lazyxla._engine.engine import engine
from lazyxla._frontend import storage
from lazyxla._frontend.sizes import padded

#: A tag reaches the host as an int32, as it does PyTorch's own backends.
_TAGS = range(-(1 << 31), 1 << 31)
_CHANNELS = Route("channels", None, dist.default_pg_timeout.total_seconds())


def _name_of(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def _as_bytes(x: Tensor) -> Tensor:
    return x.resolve_conj().resolve_neg().reshape(-1).clone(memory_format=torch.contiguous_format).view(torch.uint8)


def _check_tag(tag: int) -> None:
    if not isinstance(tag, int) or tag not in _TAGS:
        raise ValueError(f"A tag must be an integer that fits in 32 bits, but got {tag!r}")


def _record(kind: str, row: Tensor, dtype: torch.dtype, route: Route, tag: int) -> Tensor:
    place = topology.current()
    # No other rank makes this call at the same place in its chain.
    group = Group(place.rank, place.world_size, (place.rank,), (place.rank,))
    options = (None if place.is_alone else route, _name_of(dtype))
    engine.start()
    row = row.clone() if padded.is_dynamic(row) else row
    return chain.record(kind, row, row.shape, group, f"{kind} of {_name_of(dtype)}", options, tag)


def send(x: Tensor, route: Route, tag: int) -> None:
    """Sends the present value of `x`, and does not wait for the receive."""
    _check_tag(tag)
    if storage.is_xla(x):
        _record("send", _as_bytes(collectives.exact(x)), x.dtype, route, tag)
    elif not topology.current().is_alone:
        engine.ranks.flush()  # Earlier sends must not be overtaken.
        route.put(tag, _name_of(x.dtype), _as_bytes(x.detach()).numpy().tobytes(), is_junk=False)


def _record_receive(x: Tensor, route: Route, tag: int) -> None:
    exact = collectives.exact(x)
    room = exact.new_empty(exact.numel() * exact.element_size(), dtype=torch.uint8)
    x.detach().copy_(_record("recv", room, x.dtype, route, tag).view(x.dtype).view(exact.shape))


def _receive_now(x: Tensor, route: Route, tag: int) -> int:
    """Waits on the host, and returns the source."""
    if (place := topology.current()).is_alone:
        return (place.rank + 1) % place.world_size if route.peer is None else route.peer
    engine.ranks.flush()  # The source may be waiting for what this rank has recorded.
    try:
        message = route.take(tag, _name_of(x.dtype), x.numel() * x.element_size())
    except (OSError, ValueError) as error:
        raise RuntimeError(str(error)) from None
    if message.is_junk:
        raise RuntimeError(f"Rank {message.source} sent a value that depends on a failed check.")
    if x.numel():
        row = torch.from_numpy(np.frombuffer(message.data, np.uint8).copy())
        x.detach().copy_(row.view(x.dtype).view(x.shape))
    return message.source


class Receive(Recorded):
    """What `irecv` returns. The receive takes its place among the rank's other work when it is waited for.

    `posted` holds the unfinished receives of the same route and tag, which get their messages in the order of posting.
    """

    def __init__(self, x: Tensor, route: Route, tag: int, members: tuple[int, ...], posted: "deque[Receive]") -> None:
        super().__init__([x])
        _check_tag(tag)
        self._tensor, self._route, self._tag, self._members, self._posted = x, route, tag, members, posted
        self._source = route.peer
        posted.append(self)

    def wait(self, timeout: timedelta | None = None) -> bool:
        """Gives the tensor its value. A recorded receive has the group's time limit, as it runs in a later program."""
        while self in self._posted:
            self._posted.popleft()._finish(timeout)
        return True

    def is_completed(self) -> bool:
        """Whether the message has come. The pending sends leave first, since the source may be waiting for one."""
        if self in self._posted and not topology.current().is_alone:
            engine.ranks.flush()
            if self._route.count_unread(self._tag) <= self._posted.index(self):
                return False
        return self.wait()

    is_success = is_completed

    def _finish(self, timeout: timedelta | None) -> None:
        if storage.is_xla(self._tensor) and self._source is not None:
            _record_receive(self._tensor, self._route, self._tag)
        else:
            route = replace(self._route, seconds_to_wait=timeout.total_seconds()) if timeout else self._route
            self._source = _receive_now(self._tensor, route, self._tag)

    def source_rank(self) -> int:
        """The sender's rank in the group."""
        self.wait()
        return self._members.index(self._source)

    _source_rank = source_rank


def send_on_channel(x: Tensor, channel: int) -> None:
    """Sends `x` to whichever rank receives on this channel."""
    send(collectives.exact(x), _CHANNELS, channel)


def receive_on_channel(x: Tensor, channel: int) -> None:
    """Gives `x` the next value that is sent on this channel, which from then on leads to this rank."""
    _check_tag(channel)
    if not topology.current().is_alone:
        _CHANNELS.claim(channel)
    _record_receive(x, _CHANNELS, channel)
