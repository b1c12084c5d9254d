"""What this process owes the other ranks: its collectives, in order, and a last meeting when it ends."""

import os
import sys
import threading
import traceback
from collections.abc import Callable, Sequence
from typing import NoReturn

import jax

from lazyxla._backend import mailbox, peers, platform, topology
from lazyxla._diagnostics import events
from lazyxla._engine import deadlocks
from lazyxla._engine.node import Node
from lazyxla._engine.run_queue import RunQueue
from lazyxla._lowering import handshake


class Ranks:
    """The engine's part in a job of several processes. `compute` is `Engine.compute`."""

    def __init__(self, compute: Callable[[Sequence[Node]], None], runs: RunQueue) -> None:
        self._compute, self._runs = compute, runs
        #: Each collective takes this node and gives the next. Its value is the count of collectives so far, and
        #: holding it makes every recorded collective run, read or not.
        self.token: Node | None = None
        #: A rank that `spawn` started reaches `leave` twice, the second time at its exit.
        self._has_left = False
        self.ledger = deadlocks.Ledger()

    def watch_for_deadlocks(self) -> None:
        """Starts a thread that ends the process if the ranks are stuck in different collectives."""
        place = topology.current()

        def disagreement() -> str | None:
            return self.ledger.disagreement(place.store, place.rank, place.world_size)

        def watch() -> None:
            deadlocks.watch(self._runs.at_work, disagreement)
            end_now(1)

        threading.Thread(target=watch, name="lazyxla-deadlocks", daemon=True).start()

    def flush(self) -> int:
        """Runs the pending collectives and waits for them, since a peer may be waiting too. Returns their count."""
        if (token := self.token) is None:
            return 0
        platform.refuse_if_forked()
        with events.host_read(runs_ops=token.result is None):
            self._compute([token])
            return int(jax.device_get(token.buffer.get()))

    def connect(self, ranks: tuple[int, ...]) -> None:
        """Waits until each of these ranks has come to their first collective."""
        if not peers.is_connected(ranks):
            self.flush()
            peers.connect(platform.of_this_rank(), ranks)

    def agree(self, description: str, ranks: tuple[int, ...]) -> None:
        """Raises unless all these ranks give one description. A rank at a collective in the graph takes part too."""
        events.note(events.HOST_READ, "the ranks waited for one another", "Use collectives on the device's tensors.")
        self.connect(ranks)
        count = self.flush()
        self._runs.wait()
        ours, rank = handshake.encode(description), topology.current().rank
        self.ledger.note(ranks, description)
        for other, theirs in zip(ranks, peers.gather(platform.of_this_rank(), ours, ranks)):
            if (theirs != ours).any():
                their_description = handshake.decode(theirs)
                raise RuntimeError(handshake.disagreement(count + 1, rank, description, other, their_description))

    def leave(self) -> None:
        """Runs what is left of this rank's collectives and waits for the others to end. Raises if another goes on."""
        everyone = tuple(range(topology.current().world_size))
        if platform.is_started() and not platform.is_forked() and not self._has_left and len(everyone) > 1:
            self._has_left = True
            self.flush()
            mailbox.close()
            self.agree(handshake.END, everyone)
            jax.distributed.shutdown()

    def leave_at_exit(self) -> None:
        """Calls `leave` for a rank that `torchrun` started. After an uncaught error, ends at once instead."""
        if hasattr(sys, "last_value") and not self._has_left and not platform.is_forked():
            end_now(1)
        try:
            self.leave()
        except Exception:
            traceback.print_exc()
            end_now(1)


def end_now(code: int) -> NoReturn:
    """Skips JAX's own ending, which would wait for the other ranks."""
    for stream in (sys.stdout, sys.stderr):
        stream.flush()
    os._exit(code)
