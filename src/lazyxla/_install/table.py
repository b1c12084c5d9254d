"""Every change that lazyxla makes to PyTorch, JAX, other libraries and the process, with its reason and its test.

To add a patch, write its function in a module of this package, add a row, and run `python tests/install/page.py`, which
writes the rows into docs/process.md. No patch may change what CPU tensors compute.
"""

import atexit
import os
from functools import partial

import torch
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook

from lazyxla import _torch_private
from lazyxla._backend import allocator
from lazyxla._backend.platform import start_lock
from lazyxla._distributed import loader, process_group
from lazyxla._engine import interrupts
from lazyxla._engine.engine import engine
from lazyxla._frontend import generator, rebinding, xla_keys
from lazyxla._frontend.kernels import refusals
from lazyxla._frontend.sizes import python_numbers
from lazyxla._install import (
    autocast_regions,
    backward_passes,
    device,
    ending,
    import_hooks,
    libraries,
    loss_scaling,
    moved_modules,
    nn_modules,
    optimizer_forms,
    optimizer_hooks,
    precision_flags,
    recomputation,
    saving,
    sharing,
    signals,
    size_patches,
    storage_methods,
    tensor_methods,
    xla_key_patches,
)
from lazyxla._install.change import Change, MadeBy, Set, Wrap
from lazyxla._install.import_hooks import AfterImport
from lazyxla._staging import control_flow

#: In the order in which they are made. A comment says where the order matters.
CHANGES = (
    # The device. The backward pass must come before its registration, and its own ops before its kernels.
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
        what="The dispatcher gets the device's kernels, its autocast rules and a fallback. `pin_memory` makes a copy.",
        why="Ops are recorded, or else run on the CPU. The device has no pinned memory, and needs none.",
        test="test_an_op_without_a_lowering_runs_on_the_cpu_in_all_its_forms",
        how=[device.register_kernels],
        touches=["torch.library._impls"],
    ),
    Change(
        what="Sparse, nested and quantized tensors on the device get a kernel that refuses them.",
        why="The dispatcher would only say that some inner op has no kernel.",
        test="test_other_kinds_of_tensor_are_refused",
        how=[refusals.register_fallbacks],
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
    Change(
        what="`torch.accelerator` answers `synchronize`, `empty_cache` and `memory_stats` from `torch.xla`.",
        why="A device written in Python has no hook for them, and no allocator in C++.",
        test="test_torch_accelerator_names_the_device",
        how=[
            Wrap(device.ask_device_module, "torch.accelerator.synchronize"),
            Wrap(device.ask_device_module, "torch.accelerator.empty_cache", "torch.accelerator.memory.empty_cache"),
            Wrap(device.ask_device_module, "torch.accelerator.memory_stats", "torch.accelerator.memory.memory_stats"),
        ],
    ),
    Change(
        what="From torch 2.14, `torch.accelerator.random` answers `initial_seed` and `get_rng_state` from `torch.xla`.",
        why="The device has no generator in C++.",
        test="test_torch_accelerator_gives_the_random_state",
        how=[
            Wrap(device.ask_device_module, "torch.accelerator.random.initial_seed"),
            Wrap(device.ask_device_module, "torch.accelerator.random.get_rng_state"),
        ],
        is_needed=hasattr(torch.accelerator, "random"),
    ),
    Change(
        what="`torch.Generator` is a subclass that passes for the original, and builds the original for other devices.",
        why='PyTorch has no hook in Python for `torch.Generator("xla")`.',
        test="test_a_generator_is_a_stream_of_its_own",
        how=[Set(generator.Generator, "torch.Generator")],
    ),
    Change(
        what='Each thread, and each `torch.autocast("xla")`, starts with bfloat16 as the device\'s autocast dtype.',
        why="PyTorch keeps that dtype for each thread, and starts it at float16 for an outside device.",
        test="test_the_default_is_bfloat16_in_every_thread",
        how=[
            autocast_regions.set_default_dtype,
            Wrap(autocast_regions.start_thread, "threading.Thread._bootstrap_inner"),
            Wrap(autocast_regions.make_region, "torch.autocast.__init__"),
        ],
    ),
    Change(
        what="Setting `torch.set_float32_matmul_precision` or a TF32 flag also sets an accelerator's precision.",
        why="What is pending must first run at the earlier precision, and cuDNN's default is no request for TF32.",
        test="test_pytorchs_flags_set_the_precision",
        how=[
            precision_flags.follow,
            Wrap(precision_flags.set_flags, *_torch_private.SET_PRECISION),
            precision_flags.watch_cudnn_flag,
        ],
    ),
    # Training
    Change(
        what="`torch.utils.checkpoint` recomputes behind an optimization barrier.",
        why="XLA would merge the second forward pass with the first, and keep the activations after all.",
        test="test_a_checkpoint_recomputes_behind_a_barrier",
        how=[
            Wrap(recomputation.checkpoint, _torch_private.CHECKPOINT),
            Wrap(recomputation.reentrant_checkpoint, "torch.utils.checkpoint.CheckpointFunction.forward"),
        ],
    ),
    Change(
        what="Backward passes run on the calling thread, and raise the errors of their hooks.",
        why="Autograd's device thread would be in the device's Python guard at exit, and abort. The guard also has to "
        "take a hook's error aside.",
        test="test_errors_in_hooks_and_a_storm_of_ctrl_c_never_abort",
        how=[Wrap(backward_passes.run, *_torch_private.RUN_BACKWARD)],
    ),
    Change(
        what="Every optimizer has hooks around `step`.",
        why="A step ends the graph, and a failed step must be undone. Step counts that a checkpoint has put on the "
        "device go back to the CPU, since each would be read.",
        test="test_a_count_in_an_optimizers_group_is_put_back",
        how=[
            partial(register_optimizer_step_pre_hook, optimizer_hooks.before_step),
            partial(register_optimizer_step_post_hook, optimizer_hooks.after_step),
        ],
        touches=["torch.optim.optimizer._global_optimizer_*_hooks", "torch.utils.hooks.RemovableHandle.next_id"],
    ),
    Change(
        what="On the device, Adam and AdamW with no `foreach` or `fused` argument record one fused op.",
        why="The foreach form takes longer to record than most models do.",
        test="test_adam_records_one_fused_op_by_default",
        how=[Wrap(optimizer_forms.adam, "torch.optim.adam.adam")],
    ),
    Change(
        what="On the device, so does SGD. Where it cannot, it skips the foreach form if it has Nesterov's momentum.",
        why="Its first step then has the graph of the others. That foreach form overwrites the gradients, which the "
        "CPU's default does not.",
        test="test_nesterovs_momentum_leaves_the_gradients",
        how=[Wrap(optimizer_forms.sgd, "torch.optim.sgd.sgd")],
    ),
    Change(
        what="On the device, Adafactor keeps its norms there, and ASGD its counts, whatever `foreach` says.",
        why="PyTorch's forms read them, which would split the step at every tensor.",
        test="test_a_step_is_one_program_before_and_after_a_checkpoint",
        how=[
            Wrap(optimizer_forms.adafactor, _torch_private.ADAFACTOR),
            Wrap(optimizer_forms.asgd, "torch.optim.asgd.asgd"),
        ],
    ),
    Change(
        what="On the device, optimizers skip the foreach form for parameters that share memory, or whose "
        "gradients have another dtype.",
        why="The CPU updates one parameter after another, and the foreach form would end at other values or raise.",
        test="test_parameters_that_share_memory",
        how=[Wrap(optimizer_forms.default_form, *_torch_private.DEFAULT_OPTIMIZER_FORM)],
    ),
    Change(
        what="A `GradScaler` forgets a step that has failed.",
        why="The scaler's own read of the gradients is often what raises. It would remember that it has unscaled them, "
        "and apply the next batch's without unscaling.",
        test="test_all_that_a_skipped_step_would_update_is_as_on_the_cpu",
        how=[Wrap(loss_scaling.track, "torch.amp.GradScaler.unscale_", "torch.amp.GradScaler.step")],
    ),
    Change(
        what="A hook sees a module's buffer being replaced.",
        why="A failed step must leave the buffer as it was.",
        test="test_all_that_a_skipped_step_would_update_is_as_on_the_cpu",
        how=[rebinding.watch_buffers],
        touches=["torch.nn.modules.module._global_buffer_registration_hooks"],
    ),
    Change(
        what="On the device, `nn.SyncBatchNorm` runs lazyxla's own function.",
        why="PyTorch's function calls ops that only CUDA has, and reads sizes back.",
        test="sync_batch_norm",
        how=[Wrap(nn_modules.sync_batch_norm, _torch_private.SYNC_BATCH_NORM)],
    ),
    Change(
        what="On the device, `nn.TransformerEncoder` always checks its mask.",
        why="Without the check, the encoder would make a nested tensor.",
        test="test_an_encoder_that_was_told_not_to_check_its_mask_makes_no_nested_tensor",
        how=[Set(nn_modules.MaskCheck(), "torch.nn.TransformerEncoder.mask_check")],
    ),
    # Storages, copies and files
    Change(
        what="`UntypedStorage` has methods of lazyxla's own for storages on the device, which cannot be sliced.",
        why="PyTorch's methods allocate or touch memory in C++, where the device has none.",
        test="test_a_storages_method_does_what_it_does_on_the_cpu",
        how=[
            Wrap(storage_methods.construct, "torch.UntypedStorage.__new__"),
            Wrap(storage_methods.to, "torch.UntypedStorage.to"),
            Wrap(storage_methods.new, "torch.UntypedStorage.new"),
            Wrap(storage_methods.clone, "torch.UntypedStorage.clone"),
            Wrap(storage_methods.resize, "torch.UntypedStorage.resize_"),
            Wrap(storage_methods.resizable, "torch.UntypedStorage.resizable"),
            Wrap(storage_methods.share_memory, "torch.UntypedStorage.share_memory_"),
            Wrap(storage_methods.is_shared, "torch.UntypedStorage.is_shared"),
            Wrap(storage_methods.get_item, "torch.UntypedStorage.__getitem__"),
            Wrap(storage_methods.swap_bytes, _torch_private.SWAP_BYTES),
            Wrap(storage_methods.read_file, _torch_private.READ_STORAGE),
            Wrap(storage_methods.write_file, _torch_private.WRITE_STORAGE),
            Wrap(storage_methods.write_record, _torch_private.WRITE_RECORD),
        ],
    ),
    Change(
        what="A storage on the device refuses to swap its address, in the releases of torch that offer that.",
        why="No memory lies at the address, so the values would not follow.",
        test="test_a_storage_refuses_to_swap_its_address",
        how=[Wrap(storage_methods.swap_addresses, f"torch.UntypedStorage.{_torch_private.SWAP_ADDRESSES}")],
        is_needed=_torch_private.STORAGES_HAVE_ADDRESSES,
    ),
    Change(
        what="In torch 2.11, `data_ptr`, and a storage's `fill_` and `copy_`, are lazyxla's own on the device.",
        why="A storage has no address there. PyTorch would take it to be invalid, and safetensors would take a whole "
        "tensor for a part of its storage.",
        test="test_data_pointers_tell_storages_apart",
        how=[
            Wrap(storage_methods.storage_address, "torch.UntypedStorage.data_ptr"),
            Wrap(storage_methods.tensor_address, "torch.Tensor.data_ptr"),
            Wrap(storage_methods.fill, "torch.UntypedStorage.fill_"),
            Wrap(storage_methods.copy, "torch.UntypedStorage.copy_"),
        ],
        is_needed=not _torch_private.STORAGES_HAVE_ADDRESSES,
    ),
    Change(
        what="A device tensor is pickled and copied together with its storage.",
        why="PyTorch takes xla tensors to have no storage, so `torch.save` and `copy` would lose their aliasing.",
        test="test_copies_of_tensors_that_share_a_storage_share_a_new_one",
        how=[
            Wrap(tensor_methods.reduce, _torch_private.REDUCE_TENSOR),
            Wrap(tensor_methods.deepcopy, "torch.Tensor.__deepcopy__"),
        ],
    ),
    Change(
        what="`torch.save` and `torch.load` ask lazyxla about storages on the device, ahead of PyTorch's own entry.",
        why="That entry would allocate the storage in C++.",
        test="test_a_checkpoint_moves_between_devices_by_map_location",
        how=[partial(torch.serialization.register_package, 19, saving.tag_storage, storage_methods.restore)],  # type: ignore[arg-type]
        touches=["torch.serialization._package_registry"],
    ),
    Change(
        what="`torch.save` opens its file after it has pickled the object, and `torch.jit.save` after a check.",
        why="A late error, such as a bad index, would leave the previous checkpoint empty.",
        test="test_a_late_error_spares_the_last_checkpoint",
        how=[
            Wrap(saving.open_archive, _torch_private.OPEN_ARCHIVE),
            Wrap(saving.open_stream, _torch_private.OPEN_STREAM),
            Wrap(saving.save_script, "torch.jit.RecursiveScriptModule.save"),
        ],
    ),
    Change(
        what="DLPack exports a device tensor as a copy on the CPU.",
        why="A write to the device's own buffer would change a value that the graph takes to be fixed.",
        test="test_dlpack_exports_a_copy_and_refuses_to_pretend_otherwise",
        how=[
            Wrap(tensor_methods.dlpack, "torch.Tensor.__dlpack__"),
            Wrap(tensor_methods.dlpack_device, "torch.Tensor.__dlpack_device__"),
            Wrap(tensor_methods.to_dlpack, "torch.utils.dlpack.to_dlpack", "torch.to_dlpack"),
        ],
    ),
    Change(
        what="`multiprocessing` sends a device tensor as a copy.",
        why="Processes share no device memory.",
        test="test_tensors_arrive_on_the_device_and_views_still_share",
        how=[sharing.register],
        touches=["multiprocessing.reduction.ForkingPickler._extra_reducers"],
    ),
    Change(
        what="`sys.modules` has stand-ins for the private modules of earlier releases of lazyxla.",
        why="A pickle names a class or a function by its private module.",
        test="test_public_functions_and_classes",
        how=[moved_modules.add_forwarders],
    ),
    # Dynamic sizes
    Change(
        what="`SymInt`, `SymFloat` and `SymBool` format, divide and convert as Python's numbers do, for our sizes.",
        why="A dynamic size stands where programs expect an `int`. PyTorch makes the objects, so no subclass can.",
        test="test_numbers_format_compare_and_convert_as_pythons_do",
        how=[python_numbers.install],
        touches=["torch.SymInt.__*__", "torch.SymFloat.__*__", "torch.SymBool.__format__", "torch.SymBool.__float__"],
    ),
    Change(
        what="A comparison of dynamic sizes is read where a function takes only a `bool`.",
        why="Transformers passes such a comparison as `is_causal`.",
        test="test_a_comparison_of_dynamic_sizes_is_a_bool_to_attention",
        how=[Set(size_patches.attribute_of_condition, "torch.SymBool.__getattr__")],
    ),
    Change(
        what="`Tensor.tolist`, and batch norm's check of its batch size, take a tensor with a dynamic size.",
        why="PyTorch's own forms ask for a fixed number of elements.",
        test="test_tolist_and_batch_norm_take_a_dynamic_size",
        how=[
            Set(size_patches.ToList(), "torch.Tensor.tolist"),
            Wrap(size_patches.verify_batch_size, _torch_private.VERIFY_BATCH_SIZE),
        ],
    ),
    # Dynamo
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
    # Other libraries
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
        what="The `kernels` package accepts the device type `xla`.",
        why="Transformers calls it in `train()` and `eval()` of a pretrained model, and it refuses an unknown type.",
        test="test_a_saved_model_keeps_tied_weights_and_changes_mode_on_the_device",
        how=[
            AfterImport(libraries.accept_the_device_type, "kernels.layer.kernelize"),
            AfterImport(libraries.accept_the_device_type, "kernels._internals.layer.kernelize"),
        ],
    ),
    # The process. Exit handlers run in reverse order: a rank leaves, then errors are shown, then feeders stop.
    Change(
        what="Every signal handler is wrapped. `signal.getsignal` still gives your own.",
        why="An exception inside the device's guard aborts the process, and one inside a launch loses data.",
        test="test_handlers_that_arrive_during_a_launch_all_run_after_it",
        # `signal` looks these two up on each call, so a name that was imported from it earlier is covered too.
        how=[
            Wrap(signals.set_handler, "_signal.signal"),
            Wrap(signals.get_handler, "_signal.getsignal"),
            signals.wrap_present_handlers,
        ],
    ),
    Change(
        what="An exit handler stops the threads of each `DeviceLoader`.",
        why="A daemon thread that is inside PyTorch when the interpreter ends aborts the process.",
        test="test_a_loaders_thread_has_ended_before_the_interpreter_does",
        how=[partial(atexit.register, loader.cancel_feeders)],
    ),
    Change(
        what="An exit handler waits for the device, and may set the exit status to 1.",
        why="The last steps' errors would vanish.",
        test="test_an_error_that_nothing_raised_is_shown_at_exit",
        how=[partial(atexit.register, ending.at_exit)],
    ),
    Change(
        what="A child of `multiprocessing` waits for the device when it ends its threads.",
        why="A forked child calls no exit handlers.",
        test="test_a_forked_process_shows_its_last_error_too",
        how=[ending.watch_children],
        touches=["threading._threading_atexits"],
    ),
    Change(
        what="A fork waits while the platform starts. The child drops the parent's lock and pending work.",
        why="The child lacks the parent's threads, so it must know to refuse the device, and must not wait for them.",
        test="test_a_fork_while_another_thread_compiles_refuses_the_device_and_trains_on_the_cpu",
        how=[
            partial(
                os.register_at_fork,
                before=start_lock.acquire,
                after_in_parent=start_lock.release,
                after_in_child=start_lock.release,
            ),
            partial(os.register_at_fork, after_in_child=interrupts.release_after_fork),
            partial(os.register_at_fork, after_in_child=engine.forget_the_parent),
        ],
    ),
    Change(
        what="The debugging modes that the environment asks for are turned on.",
        why="They then see the program's first op.",
        test="test_the_environment_turns_on_explanations_and_dumps",
        how=[engine.follow_debug_settings],
    ),
    Change(
        what="If `PJRT_DEVICE` names the CPU platform, new threads share glibc's main arena.",
        why="XLA's threads would inherit other arenas, in which every large buffer is mapped and faulted in anew.",
        test="test_glibc_keeps_freed_memory",
        how=[allocator.share_one_arena],
    ),
    # At other moments
    Change(
        what="The garbage collector is paused.",
        why="It would walk all of torch several times, which slows the import.",
        test="test_the_import_leaves_the_collector_as_it_was",
        how=MadeBy("lazyxla._requirements.import_libraries", when="while lazyxla imports torch and JAX"),
    ),
    Change(
        what="`sys.meta_path` ends with a finder for the names below `torch_xla` that have no file.",
        why="A module that lazyxla leaves out then says what to use instead.",
        test="test_every_module_is_listed_as_it_is",
        how=MadeBy("torch_xla._left_out", when="at the import of `torch_xla`"),
    ),
    Change(
        what="On the CPU platform, glibc keeps freed memory, and is trimmed when the heap grows.",
        why="Every step would otherwise fault its buffers in again.",
        test="test_glibc_keeps_freed_memory",
        how=MadeBy("lazyxla._backend.allocator.keep_freed_memory", when="at the platform's start"),
    ),
    Change(
        what="On the CPU platform, JAX's `jax_platforms` is set to the CPU alone.",
        why="Another plugin would take a TPU or most of a GPU, and can crash where there is no driver.",
        test="test_the_choice_is_told_once_and_the_cpu_starts_no_other_plugin",
        how=MadeBy("lazyxla._backend.plugins.prepare", "with the first device tensor"),
    ),
    Change(
        what="On the CUDA platform, JAX's variables for preallocation and its share of memory get defaults.",
        why="JAX would take most of the GPU's memory at once, and leave too little for `torch.cuda`.",
        test="test_a_gpus_memory_is_taken_as_it_is_needed_unless_the_user_says_otherwise",
        how=MadeBy("lazyxla._backend.plugins.prepare", "with the first device tensor"),
    ),
    Change(
        what='On the CUDA platform, `torch.autocast("cuda")` also enters a region for the xla device.',
        why="Accelerate asks for mixed precision in that way, and would get float32.",
        test="test_autocast_for_cuda_covers_the_device_on_a_gpu",
        how=MadeBy("lazyxla._install.autocast_regions.enter_both_regions", "at the first such region"),
    ),
    Change(
        what="On a TPU, each rank sets libtpu's variables, `LIBTPU_INIT_ARGS` among them.",
        why="They give the rank its chip, and let it launch other programs than its peers do.",
        test="test_each_rank_gets_a_chip_and_knows_the_others",
        how=MadeBy("lazyxla._backend.tpu.take_own_chip", "when a rank's runtime starts"),
    ),
    Change(
        what="On the CUDA platform, a thread ends the process if the ranks are stuck in different collectives.",
        why="Nothing can take a GPU out of a collective.",
        test="test_ranks_that_are_stuck_find_their_disagreement",
        how=MadeBy("lazyxla._engine.ranks.Ranks.watch_for_deadlocks", "when a rank's runtime starts"),
    ),
    Change(
        what="A filter hides JAX's warning about `os.fork()`.",
        why="A `DataLoader`'s workers never use JAX, and a child that tries is refused.",
        test="test_a_fork_gives_no_warning",
        how=MadeBy("lazyxla._backend.platform.of_this_rank", when="at the platform's start"),
    ),
    Change(
        what="On the CPU platform, JAX's `jax_num_cpu_devices` is set to `CPU_NUM_DEVICES`.",
        why="A mesh needs several devices, and JAX makes them only when it starts.",
        test="specs",
        how=MadeBy("lazyxla._backend.platform.of_this_rank", when="at the platform's start, under SPMD"),
    ),
    Change(
        what="`jax.distributed` is initialized, with `jax_enable_preemption_service` off.",
        why="The ranks' devices must know of one another. That service would swallow SIGTERM.",
        test="test_every_rank_finishes_the_save_that_a_signal_asks_for",
        how=MadeBy("lazyxla._backend.platform.of_this_rank", when="at a rank's start"),
    ),
    Change(
        what="On the CPU platform, the variable `PJRT_NPROC` gets the rank's share of the cores as its default.",
        why="XLA would give each rank a thread for every core, and the threads spin while they wait.",
        test="test_ranks_share_the_cores_and_connect_in_silence",
        how=MadeBy("lazyxla._backend.platform.of_this_rank", when="at a rank's start"),
    ),
    Change(
        what="JAX's CPU backend gets a factory that gives gloo the rank's own address.",
        why="gloo would listen on the address of the host's name, even in a job on one machine.",
        test="test_ranks_listen_on_loopback_alone_and_end_with_their_parent",
        how=MadeBy("lazyxla._jax_private.listen_for_cpu_collectives_on", when="at a rank's start"),
    ),
    Change(
        what="From jaxlib 0.12.1, JAX lowers CPU collectives over the ranks' axis to lazyxla's own transport.",
        why="XLA's own would wait for ever between ranks whose programs differ.",
        test="uneven_graphs",
        how=MadeBy("lazyxla._backend.cpu_transport.start", when="at a rank's start"),
    ),
    Change(
        what="An exit handler lets a rank meet the others, or ends it at once if it has raised.",
        why="Under `torchrun`, JAX's own ending would wait for ranks that are waiting for this one.",
        test="test_a_rank_that_raises_under_torchrun_ends_both_nodes",
        how=MadeBy("lazyxla._engine.engine.Engine.start", when="at a rank's start"),
    ),
    Change(
        what="Standard output is silenced for the length of one collective.",
        why="gloo announces its connections there, in the middle of the program's own output.",
        test="test_ranks_share_the_cores_and_connect_in_silence",
        how=MadeBy("lazyxla._backend.peers.connect", when="when a group of ranks first meets"),
    ),
    Change(
        what="The young generation's threshold follows the graph's size, and a collection runs if objects are piling "
        "up. A threshold of your own turns this off.",
        why="A step's objects die by reference count, and collecting them costs up to half the host's time.",
        test="test_cycles_that_hold_tensors_are_collected_between_steps",
        how=MadeBy("lazyxla._engine.collector.Collector.after_launch", when="after each launch"),
    ),
    Change(
        what="Kernels are put in front of thousands of PyTorch's ops on the device.",
        why="The C++ of those ops cannot take a dynamic size. The kernels slow every call, so they wait until needed.",
        test="test_an_op_without_a_rule_runs_on_the_exact_shape_with_its_gradient",
        how=MadeBy("lazyxla._frontend.sizes.interception.Interception.start", when="at the first dynamic size"),
    ),
    Change(
        what="An op on a CPU tensor reads a dynamic size that is its operand, through a spare dispatch key.",
        why="The CPU's kernels would compute with the placeholder that PyTorch passes for the size.",
        test="test_a_size_as_an_operand_of_a_cpu_tensor",
        how=MadeBy("lazyxla._frontend.sizes.cpu_operands.start", when="at the first dynamic size"),
    ),
    Change(
        what="Autograd replays views instead of using `as_strided`.",
        why="After a write to a view's base, the gradient through `as_strided` would read the sizes.",
        test="test_the_gradient_of_a_view_whose_base_was_written_reads_no_size",
        how=MadeBy("lazyxla._frontend.sizes.interception.Interception.start", when="at a thread's first dynamic size"),
    ),
    Change(
        what="The variable `XLA_USE_SPMD` is set.",
        why="The processes that `spawn` starts must use SPMD too.",
        test="test_child_processes_inherit_spmd",
        how=MadeBy("lazyxla.spmd.enable", when="at `spmd.enable()`"),
    ),
    Change(
        what="`Tensor` gets `local_shards` and its kin, which only sharded tensors show.",
        why="A subclass could not share a leaf's gradient, or pass through Dynamo.",
        test="dtensor",
        how=MadeBy("lazyxla.spmd.mark_sharding", when="at the first `mark_sharding`"),
    ),
    Change(
        what="A handler holds SIGTERM back until a save has been made, or the time for a save has passed.",
        why="A job that is preempted gets a last checkpoint.",
        test="test_a_killed_save_leaves_the_last_good_one_and_sigterm_gets_a_last_one",
        how=MadeBy("lazyxla._spmd.manager.CheckpointManager", when="when a `CheckpointManager` watches for preemption"),
    ),
)


def install() -> None:
    """Makes the changes, in order. The last line of `import lazyxla` is its one call."""
    for change in CHANGES:
        if change.is_needed and not isinstance(change.how, MadeBy):
            for step in change.how:
                step()
