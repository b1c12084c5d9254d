"""The rows for `torch.compile`, and for `flex_attention`, which is built on it."""

from lazyxla import _torch_private
from lazyxla._install import compiling, device, size_patches
from lazyxla._install.change import Change, Wrap
from lazyxla._install.import_hooks import AfterImport
from lazyxla._staging import flex_attention
from lazyxla._torch_private import dynamo

CHANGES = (
    Change(
        what="Where `torch.compile` would give Inductor a graph with device tensors, lazyxla's backend gets it.",
        why="Inductor is the default backend, and has no code generator for the device.",
        test="test_the_default_backend_is_ours_on_the_device_and_inductor_on_the_cpu",
        how=[Wrap(compiling.call_inductor, dynamo.CALL_INDUCTOR)],
    ),
    Change(
        what="Dynamo skips frames that take a bounded tensor, or a manually sharded one.",
        why="It would take lazyxla's dynamic sizes for its own, and cannot look into the shards.",
        test="test_bounded_batches_give_the_lazy_results_without_compiling",
        how=[Wrap(size_patches.make_fake, _torch_private.MAKE_FAKE)],
    ),
    Change(
        what="Dynamo skips lazyxla's own functions.",
        why="It would trace the kernels and the engine.",
        test="test_sync_and_a_compiled_optimizer_step_work_inside_a_compiled_function",
        how=[device.hide_from_dynamo, compiling.hide_state_from_dynamo],
    ),
    Change(
        what="Dynamo breaks its graph at a generator of the device, as it does at PyTorch's own.",
        why="It takes a subclass of `torch.Generator` for an opaque object, and raises at each use.",
        test="test_generators_and_copies_work_in_compiled_code",
        how=[AfterImport(compiling.take_generators_as_objects, dynamo.BUILDER)],
    ),
    Change(
        what="Higher-order ops, such as `torch.cond`, pass through the device's autocast.",
        why="PyTorch lets them through only that of the CPU and of CUDA, and raises under any other.",
        test="test_higher_order_ops_work_under_autocast",
        how=[dynamo.let_higher_order_ops_pass_autocast],
        touches=[dynamo.PASSED_KEYS],
    ),
    Change(
        what="`flex_attention` accepts the device, and gets kernels for it.",
        why="PyTorch has a fixed list of devices, and its own unfused form holds every score at once.",
        test="test_score_functions_and_masks_match_dense_attention",
        how=[
            flex_attention.take_over,
            AfterImport(compiling.let_flex_attention_take_the_device, "torch.nn.attention.flex_attention"),
        ],
    ),
)
