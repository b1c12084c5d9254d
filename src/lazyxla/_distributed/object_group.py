"""Moves the pickles of `all_gather_object` and its kin between hosts, over gloo.

On the device each new length would compile. And `async_save` calls them from a thread of its own, so they would enter
the chain of collectives at a different place on each rank.
"""

import threading
from collections.abc import Sequence
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from lazyxla._backend import topology
from lazyxla._containers import tensors_in
from lazyxla._distributed import chain
from lazyxla._distributed.groups import Group
from lazyxla._engine.engine import engine
from lazyxla._torch_private import distributed as private

#: The collectives that PyTorch uses for objects, and the dtypes of a pickle and of its length.
_KINDS = ("broadcast", "allgather", "all_gather_single", "gather", "scatter")
_DTYPES = (torch.uint8, torch.int64)


class ObjectGroup:
    """The part of a process group that stays on the host."""

    def __init__(self, group: Group, store: dist.Store, timeout: timedelta) -> None:
        self._group, self._store, self._timeout = group, store, timeout
        self._owner = threading.current_thread()
        #: One for the owner, and one for all other threads, whose calls have no order among the owner's.
        self._backends: dict[bool, dist.ProcessGroup] = {}

    def takes(self, kind: str, tensors: Sequence[Tensor]) -> bool:
        is_for_objects = kind in _KINDS and all(x.is_cpu and x.dtype in _DTYPES for x in tensors)
        return is_for_objects and self._group.size > 1 and not topology.current().is_alone

    def is_in_background(self) -> bool:
        """Whether this is another thread than the one that made the group."""
        return threading.current_thread() is not self._owner and not topology.current().is_alone

    def run(self, kind: str, *args: Any) -> None:
        """Calls the method of this name, and waits for it."""
        is_in_background = self.is_in_background()
        if is_in_background:
            chain.flush_own()
        else:
            # This runs the collectives that a peer may be waiting for. And gloo would abort if the sizes differed.
            part, root = tensors_in(args)[0], getattr(args[-1], "rootRank", 0)
            engine.start()
            engine.ranks.agree(f"{kind}({root}) of {part.nbytes} bytes on the CPU", self._group.callers)
        if is_in_background not in self._backends:
            store = dist.PrefixStore("background" if is_in_background else "owner", self._store)
            address, group = topology.current().own_address(), self._group
            self._backends[is_in_background] = private.gloo(store, group.position, group.size, address, self._timeout)
        backend = self._backends[is_in_background]
        if kind == "all_gather_single":
            _gather_into(backend, *args)
        else:
            getattr(backend, kind)(*args).wait()


def _gather_into(backend: dist.ProcessGroup, output: Tensor, x: Tensor, options: object = None) -> None:
    """gloo's own form wants the output in one particular shape."""
    rows = x.new_empty(backend.size(), x.numel())
    backend.allgather([list(rows)], [x.reshape(-1)]).wait()
    output.copy_(rows.view(output.shape))
