"""Ends a job on GPUs whose ranks are stuck in different collectives.

Elsewhere a collective is skipped if the handshake before it fails. A GPU would have to ask the host at each such
branch, so there the collective runs regardless. If it completes, its check raises the error. If it never does, the
ranks that are stuck compare here what they have launched.
"""

import collections
import json
import sys
import time
from collections.abc import Callable

import torch.distributed as dist

from lazyxla._lowering import handshake

#: A run must stay unfinished from one look to the next, which costs a healthy job next to nothing.
_SECONDS_BETWEEN_LOOKS = 10
#: Ranks are never more than a few steps apart.
_COLLECTIVES_KEPT = 1 << 12


class Ledger:
    """The latest collectives that this rank has launched, numbered within each set of ranks that calls them."""

    def __init__(self) -> None:
        self._counts = collections.Counter[tuple[int, ...]]()
        self._latest = collections.deque[tuple[tuple[int, ...], int, str]](maxlen=_COLLECTIVES_KEPT)

    def note(self, callers: tuple[int, ...], description: str) -> None:
        self._counts[callers] += 1
        self._latest.append((callers, self._counts[callers], description))

    def disagreement(self, store: dist.Store, rank: int, world_size: int) -> str | None:
        """Shows this ledger to the other ranks, and compares it with those that they have shown."""
        ours = {(callers, number): description for callers, number, description in self._latest.copy()}
        store.set(f"ledger/{rank}", json.dumps([[*key, description] for key, description in ours.items()]))
        for other in range(world_size):
            if other != rank and store.check([f"ledger/{other}"]):
                for callers, number, theirs in json.loads(store.get(f"ledger/{other}")):
                    if (own := ours.get((tuple(callers), number), theirs)) != theirs:
                        return handshake.disagreement(number, rank, own, other, theirs)
        return None


def watch(unfinished: Callable[[], object], disagreement: Callable[[], str | None]) -> None:
    """Returns when the job must end, and has then said why. `unfinished` gives what the device is at, or None."""
    before = None
    while True:
        time.sleep(_SECONDS_BETWEEN_LOOKS)
        now = unfinished()
        if now is not None and now is before and (message := disagreement()):
            print(
                f"RuntimeError: {message}. The GPUs cannot leave these collectives, so the job ends.", file=sys.stderr
            )
            return
        before = now
