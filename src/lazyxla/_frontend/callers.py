"""Who is calling, read from the stack. A count kept by hooks would be wrong after an exception."""

import sys
from types import FrameType

import torch

from lazyxla import _torch_private

#: The code of the function that wraps every optimizer's `step`, and calls its hooks.
OPTIMIZER_STEP = torch.optim.Optimizer.profile_hook_step(lambda: None).__code__


def is_in_module_or_optimizer() -> bool:
    """Whether a module's forward or an optimizer's step is running on this thread."""
    frame: FrameType | None = sys._getframe(1)
    while frame is not None:
        code = frame.f_code
        if code is OPTIMIZER_STEP or code is _torch_private.MODULE_CALL:
            return True
        frame = frame.f_back
    return False


def optimizer_depth() -> int:
    """How many optimizers' steps are running on this thread, one inside another."""
    frame: FrameType | None = sys._getframe(1)
    depth = 0
    while frame is not None:
        depth += frame.f_code is OPTIMIZER_STEP
        frame = frame.f_back
    return depth
