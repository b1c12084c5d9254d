"""The rows for `torch.compile`."""

from lazyxla import _torch_private
from lazyxla._install import (
    device,
    size_patches,
)
from lazyxla._install.change import Change, Wrap

CHANGES = (
    Change(
        what="Dynamo skips frames that take a bounded tensor.",
        why="It would take lazyxla's dynamic sizes for its own.",
        test="test_bounded_batches_give_the_lazy_results_without_compiling",
        how=[Wrap(size_patches.make_fake, _torch_private.MAKE_FAKE)],
    ),
    Change(
        what="Dynamo skips lazyxla's own functions.",
        why="It would trace the kernels and the engine.",
        test="test_sync_and_a_compiled_optimizer_step_work_inside_a_compiled_function",
        how=[device.hide_from_dynamo],
    ),
)
