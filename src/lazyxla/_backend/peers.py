"""This process's first contact with the other ranks, and exchanges with them that are no part of any graph."""

import contextlib
import functools
import os
import sys
from collections.abc import Callable, Iterator
from datetime import timedelta

import jax
import numpy as np

from lazyxla._backend import cpu_transport, topology
from lazyxla._backend.devices import HostArray, Platform
from lazyxla._lowering import handshake

#: The sets of ranks that have met.
_connected: set[tuple[int, ...]] = set()


def join(target: Platform) -> None:
    """Every rank makes this call when its platform has started."""
    if cpu_transport.is_needed(target.name):
        cpu_transport.start()
    connect(target, tuple(range(topology.current().world_size)))


def is_connected(ranks: tuple[int, ...]) -> bool:
    return ranks in _connected


def connect(target: Platform, ranks: tuple[int, ...]) -> None:
    """The first collective of some ranks gives up on a late one after 30 s, so they first meet in the store."""
    if target.runs_programs:
        place = topology.current()
        keys = {rank: f"connect/{ranks}/{rank}" for rank in ranks}
        place.store.set(keys[place.rank], "")
        place.store.wait(list(keys.values()), timedelta(days=1))
        with _silenced_stdout():
            gather(target, handshake.encode("the start"), ranks)
    _connected.add(ranks)


def gather(target: Platform, words: HostArray, ranks: tuple[int, ...]) -> HostArray:
    """The words of each of these ranks, a row for each. All of them must make the call."""
    if not target.runs_programs:
        return np.tile(words, (len(ranks), 1))
    try:
        return np.asarray(_gatherer(target, ranks)(target.put(words.copy())))
    except jax.errors.JaxRuntimeError as error:
        raise RuntimeError(f"Rank {topology.current().rank} lost contact with the others: {error}") from None


@functools.lru_cache(256)
def _gatherer(target: Platform, ranks: tuple[int, ...]) -> Callable[[jax.Array], jax.Array]:
    place = topology.current()

    def gather(words: jax.Array) -> jax.Array:
        return handshake.gather_by_sum(words, place.rank, ranks, place.world_size)

    return jax.jit(target.on_each_rank(gather))


@contextlib.contextmanager
def _silenced_stdout() -> Iterator[None]:
    """gloo announces its connections there, in the middle of the program's own output."""
    sys.stdout.flush()
    saved = os.dup(1)
    with open(os.devnull, "wb") as sink:
        os.dup2(sink.fileno(), 1)
    try:
        yield
    finally:
        os.dup2(saved, 1)
        os.close(saved)
