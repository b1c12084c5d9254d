"""The rows that make `xla` a device. The backward pass must precede the registration, and own ops the kernels."""

from lazyxla._distributed import process_group
from lazyxla._frontend.kernels import refusals
from lazyxla._install import (
    backward_passes,
    device,
)
from lazyxla._install.change import Change

CHANGES = (
    Change(
        what="One small backward pass runs on the CPU.",
        why="Autograd would start a thread for the device, and then refuse every backward pass in a forked process.",
        test="test_a_forked_child_runs_backward_passes",
        how=[device.require_free_slot, backward_passes.make_first_pass],
    ),
    Change(
        what="`torch.distributed` gets the backend `xla` and the init method `xla://`.",
        why="DDP and the collectives of `torch.distributed` then record into the graph.",
        test="c10d",
        how=[process_group.register],
        touches=["torch.distributed.Backend.*", "torch.distributed.rendezvous._rendezvous_handlers"],
    ),
    Change(
        what="PyTorch's one slot for an outside device, `PrivateUse1`, is named `xla`, and `torch.xla` is its module.",
        why="That slot is the only way to add a device from Python.",
        test="test_torch_accelerator_names_the_device",
        how=[device.register],
        touches=[
            "torch.xla",
            "torch.utils.backend_registration._privateuse1_backend_name",
            "torch.autograd.DeviceType.*",
            "torch.profiler.ProfilerActivity.*",
        ],
    ),
    Change(
        what="A few ops are defined in `torch.ops.lazyxla`.",
        why="A recurrent layer is then one loop in the graph, and an op on segments can be recorded without its data.",
        test="test_own_ops_keep_loops_and_segments_in_the_graph",
        how=[device.define_own_ops],
        touches=["torch.ops.lazyxla", "torch.ops._dir", "torch.library._defs"],
    ),
    Change(
        what="The dispatcher gets the device's kernels, its autocast rules and a fallback. `pin_memory` makes a copy, "
        "and `linear_backward` is decomposed under `torch.func`.",
        why="Ops are recorded, or else run on the CPU. The device has no pinned memory, and needs none.",
        test="test_an_op_without_a_lowering_runs_on_the_cpu_in_all_its_forms",
        how=[device.register_kernels],
        touches=["torch.library._impls"],
    ),
    Change(
        what="Nested and quantized tensors on the device get a kernel that refuses them.",
        why="The dispatcher would only say that some inner op has no kernel.",
        test="test_other_kinds_of_tensor_are_refused",
        how=[refusals.register_fallbacks],
    ),
)
