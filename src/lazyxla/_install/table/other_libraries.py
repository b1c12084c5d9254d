"""The rows for libraries other than PyTorch."""

from lazyxla._install import (
    diffusion,
    import_hooks,
    libraries,
)
from lazyxla._install.change import Change
from lazyxla._install.import_hooks import AfterImport

CHANGES = (
    Change(
        what="`sys.meta_path` starts with a finder that sees the libraries of the next rows being imported.",
        why="lazyxla can then patch those libraries without importing them.",
        test="test_a_library_is_patched_when_it_is_imported",
        how=[import_hooks.watch_imports],
        touches=["sys.meta_path"],
    ),
    Change(
        what="Accelerate, Transformers and Ignite do not see XLA in a program for the CPU.",
        why="They would choose XLA wherever `torch_xla` can be imported, before they look at `cpu=True`.",
        test="test_a_program_for_the_cpu_runs_there_and_starts_no_platform",
        how=[
            AfterImport(libraries.hide_xla_from_cpu_programs, *libraries.ASK_FOR_XLA),
            AfterImport(libraries.honour_a_request_for_the_cpu, "accelerate.state"),
            AfterImport(libraries.leave_ignite_on_the_cpu, "ignite.distributed.launcher"),
        ],
    ),
    Change(
        what="Accelerate's loader for iterable data sets gets the attribute `rng_types`.",
        why="Accelerate's own wrapper for XLA reads that attribute.",
        test="test_accelerate_sees_every_row_and_the_true_last_batch",
        how=[AfterImport(libraries.let_the_dispatcher_be_wrapped, "accelerate.data_loader")],
    ),
    Change(
        what="Transformers takes a captured step that has read a value for the capture of a CUDA graph.",
        why="It then builds its attention masks without reading them, and the step can be replayed.",
        test="test_a_step_with_an_attention_mask_is_captured",
        how=[AfterImport(libraries.announce_captures, "transformers.utils.import_utils")],
    ),
    Change(
        what="Without gradients, each call of a diffusers model on the device is a program of its own.",
        why="The model would be compiled again with each form that a scheduler's step takes.",
        test="test_a_pipeline_compiles_its_model_once",
        how=[AfterImport(diffusion.give_each_model_a_program, "diffusers.models.modeling_utils")],
    ),
    Change(
        what="The `kernels` package accepts the device type `xla`.",
        why="Transformers calls it in `train()` and `eval()` of a pretrained model, and it refuses an unknown type.",
        test="test_a_saved_model_keeps_tied_weights_and_changes_mode_on_the_device",
        how=[
            AfterImport(libraries.accept_the_device_type, "kernels.layer.kernelize"),
            AfterImport(libraries.accept_the_device_type, "kernels._internals.layer.kernelize"),
        ],
    ),
)
