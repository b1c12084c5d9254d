"""Takes a `GradScaler` back to the start of a step that a late error has ended.

The scaler's own read of the gradients is often what raises. It would then remember that it has unscaled them, and
would apply the next batch's without unscaling.
"""

import weakref
from collections.abc import Callable
from typing import Any

from torch.amp import GradScaler

from lazyxla import _torch_private
from lazyxla._engine.engine import engine
from lazyxla._frontend import storage
from lazyxla._frontend.slot import slot_of
from lazyxla._install.patching import patch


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


def _noting_the_scaler(original: Callable[..., Any], scaler: GradScaler, *args: Any, **kwargs: Any) -> Any:
    if scaler not in _states:
        _states[scaler] = _ScalerState(scaler)
    return original(scaler, *args, **kwargs)


patch((GradScaler, "unscale_"))(_noting_the_scaler)
patch((GradScaler, "step"))(_noting_the_scaler)
