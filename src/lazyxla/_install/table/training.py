"""The rows for backward passes, optimizers and modules."""

from functools import partial

from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook

from lazyxla import _torch_private
from lazyxla._frontend import rebinding
from lazyxla._install import (
    backward_passes,
    loss_scaling,
    nn_modules,
    optimizer_forms,
    optimizer_hooks,
    recomputation,
)
from lazyxla._install.change import Change, Set, Wrap

CHANGES = (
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
        what="On the device, `nn.TransformerEncoder` always checks its mask.",
        why="Without the check, the encoder would make a nested tensor.",
        test="test_an_encoder_that_was_told_not_to_check_its_mask_makes_no_nested_tensor",
        how=[Set(nn_modules.MaskCheck(), "torch.nn.TransformerEncoder.mask_check")],
    ),
)
