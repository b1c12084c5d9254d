"""Takes a `GradScaler` back to the start of a step that a late error has ended."""

import weakref
from collections.abc import Callable

from torch.amp import GradScaler

from lazyxla import _torch_private
from lazyxla._engine.engine import engine
from lazyxla._frontend import storage
from lazyxla._frontend.slot import slot_of


class _ScalerState:
    def __init__(self, scaler: GradScaler) -> None:
        self._scaler = weakref.ref(scaler)
        engine.failures.track(self)

    def undo_failed_steps(self) -> None:
        if (scaler := self._scaler()) is not None:
            flags = [slot_of(flag).node for flag in _torch_private.overflow_flags(scaler) if storage.is_xla(flag)]
            if any(node and node.errors for node in flags):
                _torch_private.forget_step(scaler)


_states: weakref.WeakKeyDictionary[GradScaler, _ScalerState] = weakref.WeakKeyDictionary()


def track(original: Callable[..., object], scaler: GradScaler, *args: object, **kwargs: object) -> object:
    if scaler not in _states:
        _states[scaler] = _ScalerState(scaler)
    return original(scaler, *args, **kwargs)
