"""The rows for PyTorch's own ways to train on several processes."""

from lazyxla import _torch_private
from lazyxla._install import (
    nn_modules,
)
from lazyxla._install.change import Change, Wrap

CHANGES = (
    Change(
        what="On the device, `nn.SyncBatchNorm` runs lazyxla's own function.",
        why="PyTorch's function calls ops that only CUDA has, and reads sizes back.",
        test="sync_batch_norm",
        how=[Wrap(nn_modules.sync_batch_norm, _torch_private.SYNC_BATCH_NORM)],
    ),
)
