"""Takes a `GradScaler` back to the start of a step that a late error has ended.

The scaler's own read of the gradients is often what raises. It would then remember that it has unscaled them, and
would apply the next batch's without unscaling.
"""

import weakref
from collections.abc import Callable
from typing import Any

from torch.amp import GradScaler

from lazyxla import _torch_private
from lazyxla._engine import failures
from lazyxla._engine.run import errors_of
from lazyxla._frontend import storage
from lazyxla._install.patching import patch

_scalers: weakref.WeakSet[GradScaler] = weakref.WeakSet()


def _noting_the_scaler(original: Callable[..., Any], scaler: GradScaler, *args: Any, **kwargs: Any) -> Any:
    _scalers.add(scaler)
    return original(scaler, *args, **kwargs)


patch((GradScaler, "unscale_"))(_noting_the_scaler)
patch((GradScaler, "step"))(_noting_the_scaler)


def _forget_failed_steps() -> None:
    for scaler in _scalers:
        verdicts = [storage.contents(x)[0] for x in _torch_private.overflow_flags(scaler) if storage.is_xla(x)]
        if any(node and errors_of(node) for node in verdicts):
            _torch_private.forget_step(scaler)


failures.before_raising.append(_forget_failed_steps)
