"""Reuses the trace of a function that the user has declared pure, until something that the function reads changes."""

import contextlib
import functools
import weakref
from collections.abc import Callable, Hashable
from typing import NamedTuple

import torch

from lazyxla import _torch_private
from lazyxla._staging.function_tracer import Signature, Traced, trace_functions
from lazyxla._staging.python_state import Snapshot, torch_modes
from lazyxla._staging.trace_cache import TraceCache

_TRACES_PER_FUNCTION = 64


class _History:
    """What earlier calls have shown about one pure function."""

    def __init__(self) -> None:
        self.traces = TraceCache(_TRACES_PER_FUNCTION, Traced.still_holds)
        #: The paths of the state that the function changes itself, such as a count of its calls. Keys leave them out.
        self.own_changes: set[str] = set()


_histories: weakref.WeakKeyDictionary[object, _History] = weakref.WeakKeyDictionary()


class PurityPromise(NamedTuple):
    """The user's promise that a function may be traced once for many calls."""

    #: The traces are kept for as long as this object lives.
    owner: object
    #: The user's function or module. A change to any Python state within its reach calls for a new trace.
    code: object
    #: Whatever else a trace depends on, beside its arguments.
    extra_key: Hashable = ()

    def trace(
        self, function: Callable[..., object], signature: Signature, clean_up: contextlib.ExitStack | None = None
    ) -> Traced:
        """`trace_functions` for a function that runs `code`, unless an earlier trace still holds."""
        history = _histories.get(self.owner) or _histories.setdefault(self.owner, _History())

        def snapshot() -> Snapshot:
            roots = {"reads": (self.code, *signature.template.constants)}
            with _torch_private.without_function_modes():
                return Snapshot(roots, ignored=history.own_changes, only_named=True)

        def key_after(traced: Traced) -> Hashable | None:
            # A tensor that reached the trace without a stand-in, as in a checkpoint's second pass, would go stale.
            if not all(node.op.spec.weak for each in traced.forwards + traced.backwards for node in each.outer_values):
                return None
            history.own_changes |= snapshot().changes_since(before)
            return call, snapshot().key()

        call, before = (self.extra_key, signature, torch_modes(), torch.get_default_device()), snapshot()
        make = functools.partial(trace_functions, [function], signature, clean_up)
        return history.traces.get((call, before.key()), make, key_after)
