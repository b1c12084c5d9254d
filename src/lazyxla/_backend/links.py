"""A TCP connection from this rank to each of the others, over which a group of ranks swaps rows of bytes."""

import hashlib
import os
import re
import selectors
import socket
import threading
from collections.abc import Sequence
from dataclasses import dataclass

from lazyxla._backend.topology import Topology

_RANK_BYTES = 4
_LABEL_BYTES = 8
#: XLA's own default.
_SECONDS_TO_WAIT = 30 * 60


@dataclass
class _Transfer:
    """What is left to send to one peer, and to receive from it. Each message is a label and then a row."""

    peer: int
    outgoing: list[memoryview]
    incoming: list[memoryview]

    @property
    def events(self) -> int:
        return (selectors.EVENT_WRITE if self.outgoing else 0) | (selectors.EVENT_READ if self.incoming else 0)

    def advance(self, link: socket.socket, ready: int) -> None:
        if ready & selectors.EVENT_WRITE:
            self.outgoing = _without_first(link.sendmsg(self.outgoing), self.outgoing)
        if ready & selectors.EVENT_READ:
            count = link.recvmsg_into(self.incoming)[0]
            if count == 0:
                raise ConnectionError(f"Rank {self.peer} has closed its connection")
            self.incoming = _without_first(count, self.incoming)


def _without_first(count: int, buffers: list[memoryview]) -> list[memoryview]:
    rest = []
    for buffer in buffers:
        if count < len(buffer):
            rest.append(buffer[count:])
        count = max(0, count - len(buffer))
    return rest


class Links:
    """This rank's sockets, by the rank at their other end."""

    def __init__(self, place: Topology) -> None:
        """Every rank makes this call. Each connects to the ranks below it, and accepts those above."""
        self.rank, self.world_size = place.rank, place.world_size
        self._lock = threading.Lock()
        self._sockets: dict[int, socket.socket] = {}
        with socket.create_server((place.own_address(), 0), backlog=place.world_size) as listener:
            listener.settimeout(_time_limit())
            place.store.set(f"link/{self.rank}", "{}:{}".format(*listener.getsockname()))
            for peer in range(self.rank):
                address, port = place.store.get(f"link/{peer}").decode().split(":")
                self._sockets[peer] = socket.create_connection((address, int(port)))
                self._sockets[peer].sendall(self.rank.to_bytes(_RANK_BYTES))
            for _ in range(self.rank + 1, self.world_size):
                link, _ = listener.accept()
                self._sockets[int.from_bytes(link.recv(_RANK_BYTES, socket.MSG_WAITALL))] = link
        for link in self._sockets.values():
            link.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, True)
            link.setblocking(False)

    def swap(self, members: Sequence[int], sent: Sequence[memoryview], received: Sequence[memoryview]) -> None:
        """Gives `sent[i]` to `members[i]`, and fills `received[i]` with what that rank gives. Rows have one size."""
        label = hashlib.blake2b(f"{list(members)} {len(sent[0])}".encode(), digest_size=_LABEL_BYTES).digest()
        labels = {peer: bytearray(_LABEL_BYTES) for peer in members if peer != self.rank}
        with self._lock, selectors.DefaultSelector() as selector:
            for peer, row, room in zip(members, sent, received):
                if peer == self.rank:
                    room[:] = row
                else:
                    transfer = _Transfer(peer, [memoryview(label), row], [memoryview(labels[peer]), room])
                    selector.register(self._sockets[peer], transfer.events, transfer)
            self._complete(selector)
        for peer, theirs in labels.items():
            if theirs != label:
                raise RuntimeError(f"Rank {self.rank} is at a collective of {list(members)}, but rank {peer} is not")

    def _complete(self, selector: selectors.BaseSelector) -> None:
        """Sends and receives at once. Two ranks that each sent a large row first would block one another."""
        seconds = _time_limit()
        while selector.get_map():
            ready = selector.select(seconds)
            if not ready:
                peers = sorted(key.data.peer for key in selector.get_map().values())
                raise TimeoutError(f"Rank {self.rank} has waited {seconds} s for the ranks {peers}")
            for key, events in ready:
                transfer: _Transfer = key.data
                transfer.advance(self._sockets[transfer.peer], events)
                if transfer.events:
                    selector.modify(key.fileobj, transfer.events, transfer)
                else:
                    selector.unregister(key.fileobj)


def _time_limit() -> int:
    """The limit that XLA's own collectives would have."""
    flag = re.search(r"--xla_cpu_collective_timeout_seconds=(\d+)", os.environ.get("XLA_FLAGS", ""))
    return int(flag[1]) if flag else _SECONDS_TO_WAIT
