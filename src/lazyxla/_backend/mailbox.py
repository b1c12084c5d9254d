"""Messages from one rank to another, which wait at the receiver until it asks for them.

A collective makes both ranks take part at one moment, so the two would have to order their sends and receives alike.
Here a thread takes in whatever arrives, so a send never waits for its receive.
"""

import functools
import json
import socket
import threading
import time
from collections import Counter
from dataclasses import dataclass
from typing import NamedTuple

from lazyxla._backend import topology
from lazyxla._backend.topology import Topology

_LENGTH_BYTES = 4
#: How often a receive that is waiting asks the store whether its source has ended.
_SECONDS_BETWEEN_LOOKS = 1.0
_SECONDS_BETWEEN_LOOKUPS = 0.01


class Message(NamedTuple):
    source: int
    #: The name of a process group. Messages of different groups never match.
    group: str
    tag: int
    dtype: str
    #: Whether a failed check has left the source with junk to send.
    is_junk: bool
    data: bytes

    def is_for(self, source: int | None, group: str, tag: int) -> bool:
        return (self.group, self.tag) == (group, tag) and source in (None, self.source)


class Mailbox:
    """This rank's end. It connects to another rank when it first sends there."""

    def __init__(self, place: Topology) -> None:
        self._place = place
        self._links: dict[int, socket.socket] = {}
        self._sending = threading.Lock()
        #: How many messages have gone to each rank, and have come from each.
        self.sent, self._received = Counter[int](), Counter[int]()
        #: In the order of arrival, which for one source is that of sending.
        self._unread: list[Message] = []
        self._arrival = threading.Condition()
        self._looked_up: dict[str, str] = {}
        listener = socket.create_server((place.own_address(), 0))
        place.store.set(f"mailbox/{place.rank}", "{}:{}".format(*listener.getsockname()))
        threading.Thread(target=self._accept, args=(listener,), name="lazyxla-mailbox", daemon=True).start()

    def _accept(self, listener: socket.socket) -> None:
        while True:
            link, _ = listener.accept()
            threading.Thread(target=self._take_in, args=(link,), name="lazyxla-mailbox", daemon=True).start()

    def _take_in(self, link: socket.socket) -> None:
        with link, link.makefile("rb") as stream:
            while length := int.from_bytes(stream.read(_LENGTH_BYTES)):
                source, group, tag, dtype, is_junk, size = json.loads(stream.read(length))
                if len(data := stream.read(size)) < size:
                    return
                with self._arrival:
                    self._unread.append(Message(source, group, tag, dtype, is_junk, data))
                    self._received[source] += 1
                    self._arrival.notify_all()

    def look_up(self, key: str, seconds: float, awaited: str) -> str:
        """What another rank has put into the store. The store's own wait would keep other threads out of it."""
        deadline = time.monotonic() + seconds
        endings = [_closing_key(rank) for rank in range(self._place.world_size) if rank != self._place.rank]
        while key not in self._looked_up:
            if self._place.store.check([key]):
                self._looked_up[key] = self._place.store.get(key).decode()
            elif self._place.store.check(endings) and not self._place.store.check([key]):
                raise ConnectionError(f"Rank {self._place.rank} waits for {awaited}, but the others have ended")
            elif time.monotonic() > deadline:
                raise TimeoutError(f"Rank {self._place.rank} has waited {seconds:g} s for {awaited}")
            else:
                time.sleep(_SECONDS_BETWEEN_LOOKUPS)
        return self._looked_up[key]

    def put(self, target: int, message: Message, seconds: float) -> None:
        header = json.dumps([*message[:-1], len(message.data)]).encode()
        with self._sending:
            if target not in self._links:
                address, port = self.look_up(f"mailbox/{target}", seconds, f"rank {target} to listen").split(":")
                self._links[target] = socket.create_connection((address, int(port)))
                self._links[target].setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, True)
            self._links[target].sendall(len(header).to_bytes(_LENGTH_BYTES) + header)
            self._links[target].sendall(message.data)
            self.sent[target] += 1

    def take(self, source: int | None, group: str, tag: int, seconds: float) -> Message:
        """Waits for the oldest such message. With no `source`, it may be from any rank."""
        rank, deadline = self._place.rank, time.monotonic() + seconds
        awaited = f"a message with tag {tag}" + ("" if source is None else f" from rank {source}")
        senders = set(range(self._place.world_size)) - {rank} if source is None else {source}
        with self._arrival:
            while True:
                for index, message in enumerate(self._unread):
                    if message.is_for(source, group, tag):
                        return self._unread.pop(index)
                if time.monotonic() > deadline:
                    raise TimeoutError(f"Rank {rank} has waited {seconds:g} s for {awaited}")
                received = self._received.total()
                self._arrival.wait(_SECONDS_BETWEEN_LOOKS)
                if received == self._received.total() and all(map(self._has_sent_its_last, senders)):
                    raise ConnectionError(f"Rank {rank} waits for {awaited}, but the sender's program has ended")

    def _has_sent_its_last(self, source: int) -> bool:
        store, key = self._place.store, _closing_key(source)
        if not store.check([key]):
            return False
        sent: dict[str, int] = json.loads(store.get(key))
        return sent.get(str(self._place.rank), 0) == self._received[source]

    def count_unread(self, source: int | None, group: str, tag: int) -> int:
        with self._arrival:
            return sum(message.is_for(source, group, tag) for message in self._unread)


def _closing_key(rank: int) -> str:
    return f"mailbox/{rank}/closed"


@functools.cache
def current() -> Mailbox:
    """The first call starts to listen."""
    return Mailbox(topology.current())


def close() -> None:
    """Tells the other ranks that no more will come from this one, even if it has never sent."""
    place = topology.current()
    if not place.is_alone:
        place.store.set(_closing_key(place.rank), json.dumps(current().sent if current.cache_info().currsize else {}))


@dataclass(frozen=True)
class Route:
    """A rank to send to or to receive from, within a group. It is a constant of the op that does so."""

    group: str
    #: None takes a message from any rank, and sends one to the rank that has claimed its tag.
    peer: int | None
    seconds_to_wait: float

    def claim(self, tag: int) -> None:
        """Makes this rank the one that gets the messages with this tag from routes with no peer."""
        place = topology.current()
        current()
        owner = int(place.store.compare_set(self._claim_key(tag), "", str(place.rank)))
        if owner != place.rank:
            raise ValueError(f"Rank {place.rank} cannot receive on channel {tag}, which leads to rank {owner}")

    def _claim_key(self, tag: int) -> str:
        return f"mailbox/claims/{self.group}/{tag}"

    def put(self, tag: int, dtype: str, data: bytes, is_junk: bool) -> None:
        target, seconds = self.peer, self.seconds_to_wait
        if target is None:
            target = int(current().look_up(self._claim_key(tag), seconds, f"a rank to receive on channel {tag}"))
        current().put(target, Message(topology.current().rank, self.group, tag, dtype, is_junk, data), seconds)

    def count_unread(self, tag: int) -> int:
        return current().count_unread(self.peer, self.group, tag)

    def take(self, tag: int, dtype: str, size: int) -> Message:
        """Waits for a message, which must have this dtype and this many bytes."""
        message = current().take(self.peer, self.group, tag, self.seconds_to_wait)
        if (message.dtype, len(message.data)) != (dtype, size):
            raise ValueError(
                f"Rank {message.source} sent {len(message.data)} bytes of {message.dtype} with tag {tag}, "
                f"but rank {topology.current().rank} receives {size} bytes of {dtype}"
            )
        return message
