"""The rows for ops that ATen does not have: those of other libraries, and higher-order ops."""

from lazyxla import _torch_private
from lazyxla._frontend import xla_keys
from lazyxla._install import (
    torchvision_hook,
    xla_key_patches,
)
from lazyxla._install.change import Change, Wrap
from lazyxla._install.import_hooks import AfterImport
from lazyxla._staging import control_flow

CHANGES = (
    Change(
        what="torchvision's ops get kernels for the device, once torchvision is imported.",
        why="torchvision has kernels only for the CPU and for GPUs.",
        test="test_the_ops_get_their_kernels_in_either_order_of_imports",
        how=[AfterImport(torchvision_hook.register_kernels, "torchvision.extension")],
    ),
    Change(
        what="Kernels for the `XLA` dispatch keys get forwarders, whether they come from Python or from C++.",
        why="The device's tensors carry the `PrivateUse1` keys.",
        test="test_kernels_from_before_the_import_and_the_first_dynamic_size",
        # After the device's own kernels, which a forwarder must stand in front of.
        how=[
            Wrap(xla_key_patches.register_kernel, "torch.library.Library.impl"),
            Wrap(xla_key_patches.load_library, _torch_private.LOAD_LIBRARY),
            Wrap(xla_key_patches.look_up_op, _torch_private.LOOK_UP_OVERLOADS),
            xla_keys.forward_all,
        ],
    ),
    Change(
        what="`torch.cond` and `torch.while_loop` get kernels for the device.",
        why="PyTorch's own forms read the predicate, which would run the graph.",
        test="test_cond_does_not_read_its_predicate",
        how=[control_flow.take_over_higher_order_ops],
    ),
)
