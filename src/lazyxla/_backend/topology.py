"""This process's place among the others: one process for each device."""

import functools
import ipaddress
import os
import socket
from collections.abc import Sequence
from dataclasses import dataclass
from datetime import timedelta
from pathlib import Path

import torch.distributed as dist

LOOPBACK = "127.0.0.1"
_TIME_TO_MEET = timedelta(minutes=30)
#: Beside the ports that a TPU slice's hosts use for libtpu.
_DEFAULT_PORT = 8483


@dataclass(frozen=True)
class Topology:
    """The numbers of this process, and where it meets the others."""

    rank: int = 0
    world_size: int = 1
    local_rank: int = 0
    local_world_size: int = 1
    host_index: int = 0
    master_address: str = LOOPBACK
    #: Set in the ranks that `spawn` started, which meet there. Under `torchrun` they meet in its store.
    folder: str | None = None
    #: Where the ranks of several hosts meet instead, if no launcher has a store for them.
    master_port: int | None = None
    #: The other ranks do not exist, as in a preview.
    is_alone: bool = False

    @functools.cached_property
    def store(self) -> dist.Store:
        if self.world_size == 1 or self.is_alone:
            return dist.HashStore()
        if self.master_port is not None:
            is_master = self.rank == 0
            return dist.TCPStore(self.master_address, self.master_port, None, is_master, _TIME_TO_MEET)
        if self.folder is not None:
            return dist.FileStore(str(Path(self.folder, "store")))
        store, _, _ = next(dist.rendezvous("env://", self.rank, self.world_size))
        return dist.PrefixStore(f"lazyxla/{os.environ.get('TORCHELASTIC_RESTART_COUNT', 0)}", store)

    def exchange(self, topic: str, text: str) -> list[str]:
        """What each rank says, by rank. All of them must make the call, once for each topic."""
        self.store.set(f"{topic}/{self.rank}", text)
        keys = [f"{topic}/{rank}" for rank in range(self.world_size)]
        self.store.wait(keys, _TIME_TO_MEET)
        return [self.store.get(key).decode() for key in keys]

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


def among_hosts(hosts: Sequence[str], host_index: int, local_rank: int, local_world_size: int) -> Topology:
    """The place of a process in a job that is started once on each host."""
    rank, world_size = host_index * local_world_size + local_rank, len(hosts) * local_world_size
    port = _number("MASTER_PORT", _DEFAULT_PORT)
    return Topology(rank, world_size, local_rank, local_world_size, host_index, hosts[0], master_port=port)


def _number(name: str, default: int = 0) -> int:
    text = os.environ.get(name, str(default))
    if not text.isdecimal():
        raise ValueError(f"{name}={text!r} is not valid: expected an integer that is not negative")
    return int(text)


def _from_torchrun() -> Topology:
    if not all(name in os.environ for name in ("RANK", "WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT")):
        return Topology()
    rank, world_size = _number("RANK"), _number("WORLD_SIZE")
    local = _number("LOCAL_RANK", rank), _number("LOCAL_WORLD_SIZE", 1)
    return Topology(rank, world_size, *local, _number("GROUP_RANK"), os.environ["MASTER_ADDR"])
