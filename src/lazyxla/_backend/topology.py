"""This process's place among the others: one process for each device."""

import functools
import ipaddress
import os
import socket
from dataclasses import dataclass
from pathlib import Path

import torch.distributed as dist

LOOPBACK = "127.0.0.1"


@dataclass(frozen=True)
class Topology:
    """The numbers of this process, and where it meets the others."""

    rank: int = 0
    world_size: int = 1
    local_rank: int = 0
    local_world_size: int = 1
    host_index: int = 0
    master_address: str = LOOPBACK
    #: Where the ranks that `spawn` started meet. Under `torchrun` they meet in its store.
    folder: str | None = None
    #: The other ranks do not exist, as in a preview.
    is_alone: bool = False

    @functools.cached_property
    def store(self) -> dist.Store:
        if self.world_size == 1 or self.is_alone:
            return dist.HashStore()
        if self.folder is not None:
            return dist.FileStore(str(Path(self.folder, "store")))
        store, _, _ = next(dist.rendezvous("env://", self.rank, self.world_size))
        return dist.PrefixStore(f"lazyxla/{os.environ.get('TORCHELASTIC_RESTART_COUNT', 0)}", store)

    def own_address(self) -> str:
        """The address to listen on: loopback on one host, and otherwise the one that reaches the master."""
        if self.local_world_size == self.world_size:
            return LOOPBACK
        master = socket.gethostbyname(self.master_address)
        if ipaddress.ip_address(master).is_loopback:
            return LOOPBACK
        with socket.socket(socket.AF_INET, socket.SOCK_DGRAM) as probe:
            probe.connect((master, 1))  # Only chooses a route. Nothing is sent.
            return str(probe.getsockname()[0])

    def coordinator(self) -> str:
        """The address of JAX's coordinator, which rank 0 chooses."""
        if self.rank == 0:
            with socket.create_server((self.own_address(), 0)) as free:
                self.store.set("coordinator", "{}:{}".format(*free.getsockname()))
        return self.store.get("coordinator").decode()


_current: Topology | None = None


def current() -> Topology:
    """The place that `spawn` gave this process, or else the one that `torchrun` put into the environment."""
    global _current
    if _current is None:
        _current = _from_torchrun()
    return _current


def assume(topology: Topology) -> None:
    """For a process that `spawn` has started, before it uses the device."""
    global _current
    _current = topology


def _from_torchrun() -> Topology:
    if not all(name in os.environ for name in ("RANK", "WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT")):
        return Topology()

    def number(name: str, default: int = 0) -> int:
        text = os.environ.get(name, str(default))
        if not text.isdecimal():
            raise ValueError(f"{name}={text!r} is not valid: expected an integer that is not negative")
        return int(text)

    rank, world_size = number("RANK"), number("WORLD_SIZE")
    local = number("LOCAL_RANK", rank), number("LOCAL_WORLD_SIZE", 1)
    return Topology(rank, world_size, *local, number("GROUP_RANK"), os.environ["MASTER_ADDR"])
